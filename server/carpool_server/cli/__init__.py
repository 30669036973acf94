"""The `carpool` command. Each subcommand imports what it needs, so that `--help` is quick."""

from typing import Annotated

import typer

from carpool_server.cli.bench import bench
from carpool_server.cli.inspect import inspect
from carpool_server.cli.run import run
from carpool_server.cli.serve import serve
from carpool_server.cli.terminal import say
from carpool_server.cli.tf_serving import PASS_FLAGS_THROUGH, tf_serving

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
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


for command in (serve, inspect, run, bench):
    app.command()(command)
app.command(context_settings=PASS_FLAGS_THROUGH)(tf_serving)


def main() -> None:
    app(prog_name="carpool")
