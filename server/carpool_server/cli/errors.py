"""A user's mistake is one line, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer


@contextmanager
def user_mistakes() -> Iterator[None]:
    from carpool_server.backends import LoadError
    from carpool_server.models.sources import SourceError
    from carpool_server.settings import SettingsError
    from carpool_server.transports.errors import ListenError

    try:
        yield
    except (ListenError, LoadError, SettingsError, SourceError) as error:
        typer.echo(f"error: {error}", err=True)
        raise typer.Exit(1) from None
