"""The text-proto files that the flags name."""

import re
from pathlib import Path

from carpool_batching import InvalidInput
from carpool_server.dropin.text_proto import File, read_text_proto
from carpool_server.dropin.tf_serving.model_config import configured_models
from carpool_server.models.remote.single_file import RemoteFile
from carpool_server.models.sources import Source
from carpool_server.protocols.tf_serving import messages
from carpool_server.settings import ConfiguredModel, SettingsError
from carpool_server.transports.ports import Tls

DEFAULT_METRICS_PATH = "/monitoring/prometheus/metrics"


def file_at(location: str) -> File:
    return RemoteFile(location) if Source(location).is_remote else Path(location)


def read_model_config(file: File) -> dict[str, ConfiguredModel]:
    try:
        return configured_models(read_text_proto(file, messages.ModelServerConfig))
    except InvalidInput as error:
        raise SettingsError(f"{file}: {error}") from None


def read_metrics_path(file: File) -> str | None:
    """Where the Prometheus page is served, if it is enabled."""
    config = read_text_proto(file, messages.MonitoringConfig).prometheus_config
    path: str = config.path or DEFAULT_METRICS_PATH
    if not re.fullmatch(r"/[^\s{}?#]*", path):
        raise SettingsError(f"{file}: expected a path such as {DEFAULT_METRICS_PATH}, got {path!r}")
    return path if config.enable else None


def read_tls(file: File) -> Tls:
    config = read_text_proto(file, messages.SSLConfig, is_secret=True)
    for field in ("server_key", "server_cert", *["custom_ca"] * config.client_verify):
        if not re.search(r"-----BEGIN [A-Z ]+-----\r?\n", getattr(config, field)):
            raise SettingsError(
                f"{file}: {field} must be the text of a PEM file, with \\n for each line break"
            )
    client_ca = config.custom_ca.encode() if config.client_verify else None
    return Tls(config.server_cert.encode(), config.server_key.encode(), client_ca)
