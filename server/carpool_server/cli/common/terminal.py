"""Everything that a command prints goes through here.

Names and error messages come from models, files and servers, so none may move the cursor, set a
colour or start a line of its own.
"""

import json
from collections.abc import Iterable, Sequence
from typing import Any

import typer

from carpool_server.observability.logs import as_one_entry


def plain(text: str) -> str:
    """One line, with whatever a terminal would act on spelled out."""
    return as_one_entry(" ".join(text.splitlines()))


def say(*lines: str, err: bool = False) -> None:
    typer.echo("\n".join(map(plain, lines)), err=err)


def say_json(value: Any) -> None:
    typer.echo(json.dumps(value, indent=2, allow_nan=False))


def table(rows: Sequence[Sequence[str]], *, right: bool = False) -> list[str]:
    rows = [[plain(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    align = str.rjust if right else str.ljust
    return ["  ".join(map(align, row, widths)).rstrip() for row in rows]


def indented(lines: Iterable[str]) -> list[str]:
    return [line and f"  {line}" for line in lines]


def figure(value: float) -> str:
    """About three digits, and never an exponent."""
    return f"{value:,.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
