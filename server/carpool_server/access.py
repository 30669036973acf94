"""Who may call what. Every transport asks here, before it reads a request's message."""

import contextlib
import hashlib
import hmac
import logging
import threading
from pathlib import Path

from carpool_batching import Code, SessionError
from carpool_protos.credentials import CredentialsError, read_tokens
from carpool_server.settings.server import AuthSettings
from carpool_server.settings.writers import wait_if_just_emptied
from carpool_server.transports.calls import Endpoints

logger = logging.getLogger(__name__)

_REREAD_SECONDS = 1.0
_NO_TOKEN = "this call needs a token, sent as `authorization: Bearer TOKEN`"
_UNKNOWN_TOKEN = "the token is not one that this server knows"
_NOT_A_MANAGER = "loading and unloading models needs a token from `auth.management_tokens_file`"


class TokenFile:
    """Holds digests alone. They are of one length, so a comparison's time tells nothing."""

    def __init__(self, file: Path) -> None:
        self._file = file
        self._digests = self._read()
        self._complaint = ""
        if not self._digests:
            raise CredentialsError(f"{file}: has no tokens; put one on each line")

    def __contains__(self, token: str) -> bool:
        given = _digest(token)
        return sum(hmac.compare_digest(given, known) for known in self._digests) > 0

    def reread(self) -> None:
        """An emptied file revokes every token. One that cannot be used changes nothing."""
        with contextlib.suppress(OSError):  # Reading it says what is wrong.
            wait_if_just_emptied(self._file)
        try:
            digests = self._read()
        except CredentialsError as error:
            if str(error) != self._complaint:
                self._complaint = str(error)
                logger.error("The earlier tokens stay in force: %s", error)
            return
        if digests != self._digests:
            logger.info("%s has changed; tokens in force: %d", self._file, len(digests))
        self._digests, self._complaint = digests, ""

    def _read(self) -> frozenset[bytes]:
        return frozenset(map(_digest, read_tokens(self._file)))


class Access:
    def __init__(self, settings: AuthSettings) -> None:
        callers, managers = settings.tokens_file, settings.management_tokens_file
        self._callers = TokenFile(callers) if callers else None
        self._managers = TokenFile(managers) if managers else None
        self._files = [file for file in (self._callers, self._managers) if file]
        self._stopped = threading.Event()

    @property
    def has_tokens(self) -> bool:
        return bool(self._files)

    def refusal(self, endpoints: Endpoints, path: str, authorization: str) -> SessionError | None:
        """With `endpoints` bound, this is a `Guard`. A path that nobody declared needs a token."""
        manages = path in endpoints.management
        if path in endpoints.probes or not (manages or self._callers):
            return None
        scheme, _, token = authorization.partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            return SessionError(Code.UNAUTHENTICATED, _NO_TOKEN)
        if self._callers and token in self._callers:
            if manages and not (self._managers and token in self._managers):
                return SessionError(Code.PERMISSION_DENIED, _NOT_A_MANAGER)
            return None
        if self._managers and token in self._managers:
            return None
        return SessionError(Code.UNAUTHENTICATED, _UNKNOWN_TOKEN)

    def start(self) -> None:
        """Files are read on a thread of their own, since a transport must never wait for a disk."""
        if self._files:
            threading.Thread(target=self._follow_files, name="carpool-tokens", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _follow_files(self) -> None:
        while not self._stopped.wait(_REREAD_SECONDS):
            for file in self._files:
                file.reread()


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogatepass")).digest()
