"""Opening a port, with an error that says why not."""

import errno
import os
import socket

from carpool_server.transports.errors import ListenError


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
