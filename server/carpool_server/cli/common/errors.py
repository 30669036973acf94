"""A user's mistake is one line, with no traceback."""

import difflib
import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

import typer
from typer.core import TyperGroup

from carpool_server.cli.common.terminal import say


class UserError(Exception):
    """The message names the cause and the fix."""


class OneLineErrors(TyperGroup):
    """Tells of an unknown flag or a bad value as of any other mistake, but with exit code 2."""

    def main(self, *arguments: Any, **options: Any) -> NoReturn:
        options["standalone_mode"] = False
        try:
            sys.exit(super().main(*arguments, **options))
        except typer.TyperException as error:
            message = error.format_message()
            if context := getattr(error, "ctx", None):
                stop = "" if message.endswith((".", "?")) else "."
                message += f"{stop} See `{context.command_path} --help`."
            say(f"error: {message}", err=True)
            sys.exit(error.exit_code)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """The end of a message, or nothing."""
    near = difflib.get_close_matches(word, choices, 1)
    return f"; did you mean {near[0]!r}?" if near else ""


def catch_typo(path: Path) -> None:
    """Raises if part of the path is missing and a name like it is there."""
    part = next(
        (part for part in (*reversed(path.parents), path) if not os.path.lexists(part)), None
    )
    with suppress(OSError):
        if part and (guess := did_you_mean(part.name, (x.name for x in part.parent.iterdir()))):
            raise UserError(f"there is no {str(part)!r}{guess}")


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
    from carpool_protos.credentials import CredentialsError
    from carpool_server.backends import LoadError
    from carpool_server.models.sources import SourceError
    from carpool_server.settings import SettingsError
    from carpool_server.transports.errors import ListenError

    return isinstance(
        error, CredentialsError | ListenError | LoadError | SettingsError | SourceError
    )
