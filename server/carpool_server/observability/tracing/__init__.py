"""OpenTelemetry traces, if the environment names a collector. The server never imports the SDK."""

import logging
import os
from importlib.util import find_spec

from carpool_server.observability.tracing.sampling import Sampler
from carpool_server.observability.tracing.sender import Tracing

logger = logging.getLogger(__name__)

_PACKAGES = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc",
}


def tracing_if_asked() -> Tracing | None:
    endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("EXPORTER_OTLP_ENDPOINT")
    exporters = [name.strip() for name in (_variable("TRACES_EXPORTER") or "otlp").split(",")]
    if not endpoint or "otlp" not in exporters or _variable("SDK_DISABLED") == "true":
        return None
    # A platform may set these for every container, so they never keep the server from starting.
    try:
        return Tracing(Sampler.from_environment(os.environ), _exporter_module())
    except ModuleNotFoundError:
        logger.warning("No traces are sent: that needs `pip install 'carpool-serving[otel]'`")
    except ValueError as error:
        logger.warning("No traces are sent: %s", error)
    return None


def _exporter_module() -> str:
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    if not (package := _PACKAGES.get(protocol or "http/protobuf")):
        choices = " or ".join(_PACKAGES)
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, expected {choices}")
    if not find_spec(package):
        raise ModuleNotFoundError(package)
    return f"{package}.trace_exporter"


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
