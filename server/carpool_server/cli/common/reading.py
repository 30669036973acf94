"""A file of rows that the user has named."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from carpool_batching import Tensors
from carpool_server.cli.common.errors import UserError, catch_typo
from carpool_server.feeds.form import Block, RowForm, Rows
from carpool_server.feeds.reading import blaming, first_rows, read_rows

MAX_SAMPLE_ROWS = 1000


@contextmanager
def open_rows(path: Path, form: RowForm) -> Iterator[Rows]:
    """A fault of the whole file is a `UserError`, whether it shows now or part of the way in."""
    catch_typo(path)
    with ExitStack() as open_files:
        with blaming(path, UserError):
            rows = read_rows(path, open_files.enter_context(path.open("rb")), form)
        yield Rows(_blamed(path, rows.each), rows.total)


def read_sample(path: Path, form: RowForm) -> list[Tensors]:
    """The first rows of a file, which must all be sound."""
    with open_rows(path, form) as rows, blaming(path, UserError):
        return first_rows(rows, MAX_SAMPLE_ROWS)


def _blamed(path: Path, rows: Iterator[Block]) -> Iterator[Block]:
    with blaming(path, UserError):
        yield from rows
