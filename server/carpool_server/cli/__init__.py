"""The `carpool` command. Each subcommand imports what it needs, so that `--help` is quick."""

import typer

from carpool_server.cli.serve import serve
from carpool_server.cli.tf_serving import PASS_FLAGS_THROUGH, tf_serving

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _carpool() -> None:
    """A model server that merges concurrent requests into batches."""


app.command()(serve)
app.command(context_settings=PASS_FLAGS_THROUGH)(tf_serving)


def main() -> None:
    app(prog_name="carpool")
