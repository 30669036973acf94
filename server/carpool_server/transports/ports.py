"""Opening a port, with an error that says why not."""

import errno
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field

from carpool_server.transports.errors import ListenError


@dataclass(frozen=True)
class Tls:
    cert_pem: bytes
    key_pem: bytes = field(repr=False)
    client_ca_pem: bytes | None = None
    """If given, a client needs a certificate that one of these authorities has signed."""


@dataclass(frozen=True, kw_only=True)
class Listening:
    """How the server is reached, beyond the host and the ports in its settings."""

    grpc_port: bool = True
    http_port: bool = True
    http_port_flag: str = "--http-port"
    """What an error tells the user to change."""
    grpc_socket: str = ""
    """The path of a Unix socket that serves the same as the gRPC port."""
    grpc_tls: Tls | None = None
    grpc_options: Mapping[str, int | str] = field(default_factory=dict)
    """Channel arguments, which override ours."""


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is the one that the user can pick another port with."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            reason = f"port {port} is already in use; pick another with {flag}"
        elif error.errno and error.errno > 0:
            reason = f"{os.strerror(error.errno).lower()}; check --host and {flag}"
        else:
            reason = "there is no such host; check --host"
        raise ListenError(f"cannot listen on {address(host, port)}: {reason}") from None
