"""The tokens in force, as their file changes.

A save passes through states that nobody chose: no file, an empty one, half a line. So each token
comes or goes only once many reads in a row agree on it, whatever the rest of the file does. A file
that cannot be read has no tokens.
"""

import hashlib
import hmac
import logging
import stat
from pathlib import Path

from carpool_protos.credentials import CredentialsError, parse_tokens, read_bytes, read_tokens

logger = logging.getLogger(__name__)

REREAD_SECONDS = 0.25
READS_TO_ADMIT = 4
# Two seconds, since `command > FILE` empties the file before the command has even started.
READS_TO_REVOKE = 9


class TokenFile:
    """Holds digests alone. They are of one length, so a comparison's time tells nothing.

    Any thread may look a token up. The rest belongs to the one that rereads.
    """

    def __init__(self, file: Path) -> None:
        self._file = file
        self._stamp = _stamp(file)
        self._is_pipe = self._stamp is None
        tokens = read_tokens(file)
        self._in_force = self._listed = frozenset(map(_digest, tokens.found))
        self._content_digest = b""
        self._reads_in_dispute: dict[bytes, int] = {}
        self._complaint, self._told = self._skipping(tokens.skipped), ""
        self._reads_of_complaint = READS_TO_REVOKE

    def __contains__(self, token: str) -> bool:
        given = _digest(token)
        return sum(hmac.compare_digest(given, known) for known in self._in_force) > 0

    def reread(self) -> bool:
        """Call it every `REREAD_SECONDS`. Says whether a token has been revoked."""
        complaint = self._complaint
        if not self._is_pipe:  # That gives its content only once.
            self._read()
        self._reads_of_complaint = 1 + self._reads_of_complaint * (complaint == self._complaint)
        self.complain()
        before, reads = self._in_force, self._reads_in_dispute
        reads = {digest: reads.get(digest, 0) + 1 for digest in before ^ self._listed}
        settled = {
            digest
            for digest, count in reads.items()
            if count >= (READS_TO_REVOKE if digest in before else READS_TO_ADMIT)
        }
        self._reads_in_dispute = {digest: reads[digest] for digest in reads.keys() - settled}
        if settled:
            self._in_force = before ^ settled
            level = logging.INFO if self._in_force else logging.ERROR
            logger.log(level, "%s: tokens now in force: %d", self._file, len(self._in_force))
        return bool(before & settled)

    def complain(self) -> None:
        """Logs what is wrong with the file, once, unless a save in progress may explain it."""
        if self._reads_of_complaint >= READS_TO_REVOKE and self._complaint != self._told:
            self._told = self._complaint
            if self._told:
                logger.warning("%s", self._told)

    def _read(self) -> None:
        stamp = _stamp(self._file)
        try:
            if stamp is None:
                raise CredentialsError(f"{self._file}: is missing, or is not a file within reach")
            content = read_bytes(self._file)
        except CredentialsError as error:
            # If the file is as it was, the fault is ours, as when callers hold every descriptor.
            if stamp != self._stamp:
                self._listed, self._complaint = frozenset(), str(error)
                self._content_digest, self._stamp = b"", stamp
            return
        self._stamp = stamp
        if (digest := hashlib.sha256(content).digest()) != self._content_digest:
            tokens = parse_tokens(content)
            self._content_digest, self._listed = digest, frozenset(map(_digest, tokens.found))
            self._complaint = self._skipping(tokens.skipped)

    def _skipping(self, lines: str) -> str:
        return lines and f"{self._file}: skipped what is not a token: {lines}"


def _stamp(file: Path) -> tuple[int, ...] | None:
    """Changes with a regular file's content or permissions. Anything else has none."""
    try:
        info = file.stat()
    except OSError:
        return None
    is_regular = stat.S_ISREG(info.st_mode)
    return (info.st_ino, info.st_mode, info.st_size, info.st_ctime_ns) if is_regular else None


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()
