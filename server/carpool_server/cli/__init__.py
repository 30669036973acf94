"""The `carpool` command. Each subcommand imports what it needs, so that `--help` is quick."""

import os
import sys
from typing import Annotated

import typer

from carpool_server.cli.bench.command import bench
from carpool_server.cli.common.errors import OneLineErrors
from carpool_server.cli.common.terminal import say
from carpool_server.cli.inspect.command import inspect
from carpool_server.cli.run.command import run
from carpool_server.cli.serve.command import serve
from carpool_server.cli.serve.tf_serving import PASS_FLAGS_THROUGH, tf_serving
from carpool_server.observability.relay import relay_output

app = typer.Typer(
    cls=OneLineErrors,
    add_completion=False,
    invoke_without_command=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 100},
)


def _show_version(is_asked: bool) -> None:
    if is_asked:
        from importlib.metadata import version

        say(f"carpool {version('carpool-serving')}")
        raise typer.Exit


@app.callback()
def _carpool(
    context: typer.Context,
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """A model server that merges concurrent requests into batches.

    \b
    Examples:
      carpool inspect digits.onnx
      carpool serve digits.onnx
      carpool run digits images.npy --output answers.jsonl
      carpool bench digits
    """
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
    _forget_service_links()


def _forget_service_links() -> None:
    """Kubernetes sets `CARPOOL_PORT=tcp://...` in every pod beside a Service named `carpool`.

    That is the Service's address, and says nothing of where this server should listen.
    """
    for name in ("CARPOOL_PORT", "CARPOOL_HTTP_PORT"):
        if "://" in os.environ.get(name, ""):
            del os.environ[name]


for command in (serve, inspect, run, bench):
    app.command()(command)
app.command(context_settings=PASS_FLAGS_THROUGH)(tf_serving)


def main() -> None:
    # Here, and not in the commands, which a program may call in a process of its own.
    if sys.argv[1:2] in (["serve"], ["tf-serving"]):
        relay_output()
    app(prog_name="carpool")
