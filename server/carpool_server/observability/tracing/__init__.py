"""OpenTelemetry traces. The SDK is imported only if the environment names a collector."""

import logging
import os
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from carpool_server.observability.tracing.exporting import Tracing

logger = logging.getLogger(__name__)


def tracing_if_asked() -> "Tracing | None":
    endpoint = _variable("EXPORTER_OTLP_TRACES_ENDPOINT") or _variable("EXPORTER_OTLP_ENDPOINT")
    exporters = [name.strip() for name in (_variable("TRACES_EXPORTER") or "otlp").split(",")]
    if not endpoint or "otlp" not in exporters or _variable("SDK_DISABLED") == "true":
        return None
    protocol = _variable("EXPORTER_OTLP_TRACES_PROTOCOL") or _variable("EXPORTER_OTLP_PROTOCOL")
    # A platform may set these for every container, so they never keep the server from starting.
    try:
        from carpool_server.observability.tracing.exporting import Tracing

        return Tracing(protocol or "http/protobuf")
    except ImportError:
        logger.warning("No traces are sent: that needs `pip install 'carpool-serving[otel]'`")
    except (ValueError, OSError) as error:
        logger.warning("No traces are sent: %s", error)
    return None


def _variable(name: str) -> str:
    return os.environ.get(f"OTEL_{name}", "").strip().lower()
