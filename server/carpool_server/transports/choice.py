"""Which transport serves the ports."""

import importlib.util
import logging

from carpool_server.settings import ServerSettings
from carpool_server.transports.calls import Endpoints, Hooks, Ports
from carpool_server.transports.errors import ListenError
from carpool_server.transports.ports import Listening

logger = logging.getLogger(__name__)

_HOW_TO_GET_IT = (
    "install Carpool from a wheel, or install it again where Rust's cargo (rustup.rs) can fetch "
    "crates"
)


def has_compiled_transport() -> bool:
    return importlib.util.find_spec(f"{__package__}.compiled._front") is not None


def transport_name(settings: ServerSettings) -> str:
    if settings.transport == "auto":
        return "compiled" if has_compiled_transport() else "python"
    return settings.transport


def open_ports(
    settings: ServerSettings, endpoints: Endpoints, hooks: Hooks, listening: Listening
) -> Ports:
    """Imports only the transport that it takes. Raises `ListenError`."""
    if transport_name(settings) == "python":
        from carpool_server.transports.portable import PortablePorts

        if settings.transport == "auto":
            logger.warning(
                "The transport is python, which is many times slower for small requests, because "
                "the compiled one was not built; to get that, %s",
                _HOW_TO_GET_IT,
            )
        return PortablePorts(settings, endpoints, hooks, listening)
    if not has_compiled_transport():
        raise ListenError(f'transport is "compiled", which was not built; {_HOW_TO_GET_IT}')
    from carpool_server.transports.compiled.ports import CompiledPorts

    return CompiledPorts(settings, endpoints, hooks, listening)
