"""Certificate, key and token files, read alike by the server and the client.

gRPC says little of a file that it cannot use, and only once it connects. So they are checked here.
"""

import re
import ssl
from pathlib import Path
from typing import NoReturn

_MAX_FILE_BYTES = 2**20
_TOKEN = re.compile(r"[!-~]{1,4096}")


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


def read_tokens(file: Path) -> list[str]:
    """One token a line. Blank lines and those that start with `#` are skipped."""
    lines = enumerate((line.strip() for line in _read(file).splitlines()), 1)
    return [
        checked_token(line, f"{file}, line {number}")
        for number, line in lines
        if line and not line.startswith("#")
    ]


def checked_token(token: str, origin: str) -> str:
    if not _TOKEN.fullmatch(token):
        raise CredentialsError(
            f"{origin}: expected a token of 1 to 4,096 printable ASCII characters, with no spaces"
        )
    return token


def _read(file: Path) -> str:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise CredentialsError(f"{file}: is larger than 1 MiB")
        return content.decode("utf-8-sig")
    except OSError as error:
        raise CredentialsError(f"{file}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CredentialsError(f"{file}: is not UTF-8 text") from None
