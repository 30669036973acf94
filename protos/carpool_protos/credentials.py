"""Certificate, key and token files, read alike by the server and the client.

gRPC says little of a file that it cannot use, and only once it connects. So they are checked here.
"""

import re
import ssl
from pathlib import Path
from typing import NamedTuple, NoReturn

_MAX_FILE_BYTES = 2**20
_TOKEN = re.compile(r"[!-~]{1,4096}")
MIN_TOKEN_CHARACTERS = 16
# Such as `[production]`, `production:` and a row of dashes.
_HEADING = re.compile(r"\[.*\]|.*:|[\W_]+")
_MOST_SKIPPED_LINES_TOLD = 10


class CredentialsError(ValueError):
    """The message names the file and the cause, and never quotes a secret."""


def read_certificates(file: Path) -> bytes:
    text = _read(file)
    # Bundles often have comments, in any language, which `ssl` would refuse.
    pem = text.encode("ascii", errors="ignore")
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cadata=pem.decode())
    except (ssl.SSLError, ValueError):
        raise CredentialsError(f"{file}: expected certificates in PEM form") from None
    return pem


def read_key_pair(cert: Path, key: Path) -> tuple[bytes, bytes]:
    """Returns the certificate chain and its private key."""

    def refuse_passphrase() -> NoReturn:
        raise CredentialsError(f"{key}: the key has a passphrase; save it without one")

    cert_pem, key_pem = read_certificates(cert), _read(key).encode()
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_passphrase)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise CredentialsError(f"{key}: is not the key of the certificate {cert}") from None
        if error.reason and "TOO_" in error.reason:
            raise CredentialsError(f"{cert}: its key or its signature is too weak") from None
        raise CredentialsError(f"{key}: expected a private key in PEM form") from None
    return cert_pem, key_pem


class Tokens(NamedTuple):
    found: list[str]
    skipped: str
    """Which lines are not tokens, and why. It quotes none, since each may be a mistyped secret."""


def read_tokens(file: Path) -> Tokens:
    """Raises unless the file has a token."""
    tokens = parse_tokens(read_bytes(file))
    if not tokens.found:
        raise CredentialsError(f"{file}: has no tokens; {tokens.skipped or 'put one on each line'}")
    return tokens


def parse_tokens(content: bytes) -> Tokens:
    """One token a line, with blank lines and `#` comments. No line affects another."""
    found, skipped = [], []
    for number, raw in enumerate(content.splitlines(), 1):
        line = raw.decode("utf-8-sig", errors="replace").strip()
        if not line or line.startswith("#"):
            continue
        if fault := _why_no_token(line):
            skipped.append(f"line {number} {fault}")
        else:
            found.append(line)
    if (untold := len(skipped) - _MOST_SKIPPED_LINES_TOLD) > 0:
        skipped[_MOST_SKIPPED_LINES_TOLD:] = [f"and {untold} more"]
    return Tokens(found, "; ".join(skipped))


def _why_no_token(line: str) -> str:
    if "\ufffd" in line or "\0" in line:
        return "is not UTF-8 text"
    if len(line.split()) > 1:
        return "has a space in it"
    if not _TOKEN.fullmatch(line):
        return "is not printable ASCII of up to 4,096 characters"
    if len(line) < MIN_TOKEN_CHARACTERS:
        return f"is too short, at under {MIN_TOKEN_CHARACTERS} characters"
    return "is a heading" if _HEADING.fullmatch(line) else ""


def checked_token(token: str, origin: str) -> str:
    if not _TOKEN.fullmatch(token):
        raise CredentialsError(
            f"{origin}: expected a token of 1 to 4,096 printable ASCII characters, with no spaces"
        )
    return token


def read_bytes(file: Path) -> bytes:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise CredentialsError(f"{file}: cannot be read: {error.strerror}") from None
    if len(content) > _MAX_FILE_BYTES:
        raise CredentialsError(f"{file}: is larger than 1 MiB")
    return content


def _read(file: Path) -> str:
    try:
        return read_bytes(file).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise CredentialsError(f"{file}: is not UTF-8 text") from None
