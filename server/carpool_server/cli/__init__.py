"""The `carpool` command. Each subcommand imports what it needs, so that `--help` is quick."""

import typer

from carpool_server.cli.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def _carpool() -> None:
    """A model server that merges concurrent requests into batches."""


app.command()(serve)


def main() -> None:
    app(prog_name="carpool")
