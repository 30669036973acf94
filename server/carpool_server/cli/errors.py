"""A user's mistake is one line, with no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager

import typer

from carpool_server.cli.terminal import say


class UserError(Exception):
    """The message names the cause and the fix."""


@contextmanager
def user_mistakes() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not (isinstance(error, UserError) or _is_the_servers(error)):
            raise
        say(f"error: {error}", err=True)
        raise typer.Exit(1) from None


def _is_the_servers(error: Exception) -> bool:
    """These are imported late, since a command that only calls a server has no use for them."""
    from carpool_server.backends import LoadError
    from carpool_server.models.sources import SourceError
    from carpool_server.settings import SettingsError
    from carpool_server.transports.errors import ListenError

    return isinstance(error, ListenError | LoadError | SettingsError | SourceError)
