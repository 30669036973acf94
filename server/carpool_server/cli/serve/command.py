"""`carpool serve`."""

from pathlib import Path
from typing import Annotated

from carpool_server.cli.common import options
from carpool_server.cli.common.errors import user_mistakes
from carpool_server.cli.common.options import flag
from carpool_server.cli.serve.launching import collector_paused


def serve(
    paths: options.Paths = None,
    host: Annotated[
        str | None, flag("--host", "HOST", "Where to listen.", show_default="127.0.0.1")
    ] = None,
    port: Annotated[
        int | None, flag("--port", "PORT", "For gRPC; 0 picks one.", show_default="8500")
    ] = None,
    http_port: Annotated[
        int | None, flag("--http-port", "PORT", "For HTTP; 0 picks one.", show_default="8501")
    ] = None,
    config: options.Config = None,
    name: Annotated[
        str | None,
        flag("--model-name", "NAME", "Names a PATH that is one model, not a repository."),
    ] = None,
    strict_start: Annotated[
        bool | None,
        flag("--strict-start", None, "Stay unready until every model has loaded."),
    ] = None,
    drain_delay_s: Annotated[
        float | None,
        flag("--drain-delay-s", "SECONDS", "After SIGTERM, serve this long while unready."),
    ] = None,
    max_batch_size: Annotated[
        int | None, flag("--max-batch-size", "N", "The most rows in one model run.")
    ] = None,
    batch_timeout_ms: Annotated[
        float | None,
        flag(
            "--batch-timeout-ms",
            "MS",
            "Wait this long for a batch to fill, in place of learning when waiting pays.",
        ),
    ] = None,
    tls_cert: Annotated[
        Path | None, flag("--tls-cert", "FILE", "A certificate, for TLS on both ports.")
    ] = None,
    tls_key: Annotated[Path | None, flag("--tls-key", "FILE", "Its private key.")] = None,
    tls_client_ca: Annotated[
        Path | None,
        flag("--tls-client-ca", "FILE", "Demand client certificates from these authorities."),
    ] = None,
    tokens_file: Annotated[
        Path | None, flag("--tokens-file", "FILE", "Demand one of these bearer tokens.")
    ] = None,
    management_tokens_file: Annotated[
        Path | None,
        flag("--management-tokens-file", "FILE", "The tokens that may load and unload models."),
    ] = None,
    log_format: options.LogFormat = None,
    log_level: options.LogLevel = None,
) -> None:
    """Serve models over gRPC and HTTP.

    \b
    Examples:
      carpool serve model.onnx
      carpool serve minilm=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
      carpool serve /models --host 0.0.0.0 --config server.toml
    """
    with collector_paused():
        from carpool_server.cli.common.sources import given_sources
        from carpool_server.cli.serve.running import run_until_signalled
        from carpool_server.server import Server
        from carpool_server.settings import read_model_settings, read_server_settings

    with user_mistakes():
        log = {"log_format": log_format, "log_level": log_level}
        security = {
            "tls": {"cert": tls_cert, "key": tls_key, "client_ca": tls_client_ca},
            "auth": {"tokens_file": tokens_file, "management_tokens_file": management_tokens_file},
        }
        address = {"host": host, "port": port, "http_port": http_port}
        readiness = {"strict_start": strict_start, "drain_delay_s": drain_delay_s}
        settings = read_server_settings(config, address | readiness | log | security)
        flags = {
            "batching": {"max_batch_size": max_batch_size, "batch_timeout_ms": batch_timeout_ms}
        }
        read_model_settings("", settings, flags=flags)
        sources = given_sources("serve", paths or [], settings, name)
        run_until_signalled(Server(sources, settings, flags, config_file=config))
