"""The flags for the log, which every command that serves has."""

from typing import Annotated

import typer

LogFormat = Annotated[
    str | None,
    typer.Option(
        envvar="CARPOOL_LOG_FORMAT",
        metavar="FORMAT",
        help="plain, or json for an object a line.",
        show_default="plain",
    ),
]
LogLevel = Annotated[
    str | None,
    typer.Option(
        envvar="CARPOOL_LOG_LEVEL",
        metavar="LEVEL",
        help="debug, info, warning or error. debug logs every failed request.",
        show_default="info",
    ),
]
