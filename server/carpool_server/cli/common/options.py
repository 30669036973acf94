"""Arguments and flags that several commands have."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer

from carpool_server.cli.common.errors import UserError

Number = TypeVar("Number", int, float)

DEFAULT_SERVER = "localhost:8500"
MAX_SECONDS = 3600
MAX_LENGTH = 2**24


def flag(name: str, metavar: str | None, text: str, **more: Any) -> Any:
    """An option, with its `CARPOOL_*` variable."""
    variable = "CARPOOL_" + name.removeprefix("--").replace("-", "_").upper()
    return typer.Option(name, envvar=variable, metavar=metavar, help=text, **more)


def within(name: str, value: Number, least: float, most: float) -> Number:
    """Unlike the range of an option, it refuses NaN."""
    if not least <= value <= most:
        raise UserError(f"{name} is {value}; give a number from {least:,} to {most:,}")
    return value


def numbers(name: str, text: str, kind: Callable[[str], Number], most: int) -> list[Number]:
    """Reads a flag such as `--concurrency 1,8,64`."""
    try:
        return [within(name, kind(each), 1, most) for each in text.split(",")]
    except ValueError:
        raise UserError(f"{name} is {text!r}; give a list such as 1,8,64") from None


Paths = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[NAME=]PATH",
        help="A model file, a model folder, a repository of model folders, or a URL.",
        show_default=False,
    ),
]
Config = Annotated[
    Path | None, flag("--config", "FILE", "A TOML file of server and model settings.")
]
LogFormat = Annotated[
    str | None,
    flag("--log-format", "FORMAT", "plain, or json for an object a line.", show_default="plain"),
]
LogLevel = Annotated[
    str | None,
    flag(
        "--log-level",
        "LEVEL",
        "debug, info, warning or error. debug logs every failed request.",
        show_default="info",
    ),
]
Json = Annotated[bool, flag("--json", None, "Print the result as JSON.")]
SampleFile = Annotated[
    Path | None,
    flag("--input", "FILE", "Rows to use in place of made-up ones, in a format that `run` reads."),
]
WholeRequests = Annotated[
    bool,
    flag(
        "--whole-requests",
        None,
        "Each row of the file is a request, with all the dimensions that the model declares.",
    ),
]

Model = Annotated[str, typer.Argument(metavar="MODEL", help="The name of a served model.")]
ServerAddress = Annotated[
    str, flag("--server", "ADDRESS", "The server's gRPC HOST:PORT, or several with commas between.")
]
UseTls = Annotated[
    bool, flag("--tls", None, "Connect with TLS, as each of the next four flags also does.")
]
ServerCa = Annotated[
    Path | None, flag("--server-ca", "FILE", "Trust these authorities, not the public ones.")
]
ServerName = Annotated[
    str | None, flag("--server-name", "NAME", "The name in its certificate, if not its host's.")
]
ClientCert = Annotated[Path | None, flag("--client-cert", "FILE", "A certificate, for mutual TLS.")]
ClientKey = Annotated[Path | None, flag("--client-key", "FILE", "That certificate's private key.")]
TokenFile = Annotated[Path | None, flag("--token-file", "FILE", "Send this file's first token.")]
ModelVersion = Annotated[
    str | None, flag("--model-version", "VERSION", "A number or a label, if not the newest.")
]
Signature = Annotated[
    str | None, flag("--signature", "NAME", "One of the model's signatures, if not the default.")
]
Fetches = Annotated[
    list[str] | None, flag("--fetch", "NAME", "Ask only for this output. It may be repeated.")
]
