"""`carpool tf-serving`."""

from typing import Annotated

import typer

from carpool_server.cli.common import options
from carpool_server.cli.common.errors import user_mistakes
from carpool_server.cli.common.options import flag
from carpool_server.cli.common.terminal import say
from carpool_server.cli.serve.launching import collector_paused

PASS_FLAGS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True}
_TF_SERVING_FAILURE = 255


def tf_serving(
    context: typer.Context,
    host: Annotated[
        str | None, flag("--host", "HOST", "Where to listen.", show_default="0.0.0.0")
    ] = None,
    config: options.Config = None,
    reload_config_roots: Annotated[
        str,
        flag(
            "--reload_config_roots",
            "PATH,...",
            "Let clients reload the model config, with models under these folders or URLs.",
            show_default=False,
        ),
    ] = "",
    log_format: options.LogFormat = None,
    log_level: options.LogLevel = None,
) -> None:
    """Stand in for tensorflow_model_server, with its flags and files.

    \b
    Examples:
      carpool tf-serving --rest_api_port=8501 --model_name=m --model_base_path=/models/m
      carpool tf-serving --model_config_file=models.config --enable_batching --config=server.toml
    """
    with collector_paused():
        from importlib.metadata import version

        from carpool_server.cli.serve.running import run_until_signalled
        from carpool_server.dropin.tf_serving.flags import parse_flags
        from carpool_server.dropin.tf_serving.setup import work_out
        from carpool_server.dropin.tf_serving.stand_in import StandIn
        from carpool_server.server import Server

    try:
        with user_mistakes():
            flags, warnings = parse_flags(context.args)
            for warning in warnings:
                say(f"warning: {warning}", err=True)
            if flags.version:
                say(f"TensorFlow ModelServer: Carpool {version('carpool-serving')}")
                return
            own = {"host": host, "log_format": log_format, "log_level": log_level}
            stand_in = StandIn(work_out(flags, config, reload_config_roots, **own))
            run_until_signalled(Server.standing_in(stand_in))
    except typer.Exit:
        raise typer.Exit(_TF_SERVING_FAILURE) from None
