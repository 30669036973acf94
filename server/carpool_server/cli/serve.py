"""`carpool serve`."""

from pathlib import Path
from typing import Annotated

import typer

from carpool_server.cli.errors import user_mistakes
from carpool_server.cli.log_options import LogFormat, LogLevel


def serve(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[NAME=]PATH...",
            help="A model file, a model folder, a repository of model folders, or a URL.",
            show_default=False,
        ),
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(envvar="CARPOOL_HOST", help="Where to listen.", show_default="127.0.0.1"),
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(envvar="CARPOOL_PORT", help="For gRPC; 0 picks one.", show_default="8500"),
    ] = None,
    http_port: Annotated[
        int | None,
        typer.Option(
            envvar="CARPOOL_HTTP_PORT", help="For HTTP; 0 picks one.", show_default="8501"
        ),
    ] = None,
    config: Annotated[
        Path | None,
        typer.Option(envvar="CARPOOL_CONFIG", help="A TOML file of server and model settings."),
    ] = None,
    max_batch_size: Annotated[
        int | None,
        typer.Option(envvar="CARPOOL_MAX_BATCH_SIZE", help="The most rows in one model run."),
    ] = None,
    batch_timeout_ms: Annotated[
        float | None,
        typer.Option(
            envvar="CARPOOL_BATCH_TIMEOUT_MS",
            help="Wait this long for a batch to fill, in place of learning when waiting pays.",
        ),
    ] = None,
    log_format: LogFormat = None,
    log_level: LogLevel = None,
) -> None:
    """Serve models over gRPC and HTTP.

    \b
    Examples:
      carpool serve model.onnx
      carpool serve minilm=hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx
      carpool serve /models --host 0.0.0.0 --config server.toml
    """
    from carpool_server.cli.running import run_until_signalled
    from carpool_server.models.sources import SourceError, parse_sources
    from carpool_server.server import Server
    from carpool_server.settings import read_model_settings, read_server_settings

    with user_mistakes():
        log = {"log_format": log_format, "log_level": log_level}
        settings = read_server_settings(
            config, {"host": host, "port": port, "http_port": http_port, **log}
        )
        flags = {
            "batching": {"max_batch_size": max_batch_size, "batch_timeout_ms": batch_timeout_ms}
        }
        read_model_settings("", settings, flags=flags)
        sources = parse_sources(paths or [], settings)
        if not sources:
            raise SourceError("there is nothing to serve; try `carpool serve model.onnx`")
        run_until_signalled(Server(sources, settings, flags, config_file=config))
