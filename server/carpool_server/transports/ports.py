"""Opening a port, with an error that says why not."""

import errno
import os
import socket
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from carpool_server.settings import ServerSettings
from carpool_server.transports.errors import ListenError

BACKLOG = 1024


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
    http_tls: Tls | None = None
    grpc_options: Mapping[str, int | str] = field(default_factory=dict)
    """Channel arguments, which override ours where grpcio serves."""


def address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """`flag` is the one that the user can pick another port with."""
    server = partial(socket.create_server, backlog=BACKLOG)
    try:
        # As in gRPC, either wildcard means every address of each kind that the machine has.
        if host in ("0.0.0.0", "::"):
            if socket.has_dualstack_ipv6():
                return server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
            return server(("", port))
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, place = min(found, key=lambda each: each[0] != socket.AF_INET)
        return server(place, family=family)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            reason = f"port {port} is already in use; pick another with {flag}"
        elif error.errno and error.errno > 0:
            reason = f"{os.strerror(error.errno).lower()}; check --host and {flag}"
        else:
            reason = "there is no such host; check --host"
        raise ListenError(f"cannot listen on {address(host, port)}: {reason}") from None


def listen_for_http(settings: ServerSettings, flag: str) -> socket.socket:
    port = listen(settings.host, settings.http_port, flag)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Connections inherit it. It ends one whose client has stopped reading its reply.
        patience_ms = round(settings.read_timeout_s * 1e3)
        port.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
    return port


def listen_on_path(path: str) -> socket.socket:
    """As gRPC does, it replaces a socket that an earlier server has left there."""
    try:
        if Path(path).is_socket():
            Path(path).unlink()
        return socket.create_server(path, family=socket.AF_UNIX, backlog=BACKLOG)
    except OSError as error:
        raise ListenError(f"cannot listen on unix:{path}: {error.strerror or error}") from None
