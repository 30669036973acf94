"""A file of rows that the user has named."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

from carpool_batching import InvalidInput, Tensors
from carpool_server.cli.common.errors import UserError, catch_typo
from carpool_server.feeds.form import Row, RowForm, Rows
from carpool_server.feeds.reading import MAX_SAMPLE_BYTES, blaming, read_rows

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
    sample, size = [], 0
    with open_rows(path, form) as rows:
        for number, row in enumerate(islice(rows.each, MAX_SAMPLE_ROWS)):
            if isinstance(row.feeds, InvalidInput):
                raise UserError(f"{path}: {place(number, row.line)}: {row.feeds}")
            sample.append(row.feeds)
            size += request_bytes(row.feeds)
            if size > MAX_SAMPLE_BYTES:
                break
    if not sample:
        raise UserError(f"{path}: it has no rows")
    return sample


def request_bytes(feeds: Tensors) -> int:
    return sum(sum(map(len, x.flat)) if x.dtype.kind == "O" else x.nbytes for x in feeds.values())


def place(number: int, line: int | None) -> str:
    return f"row {number}" + (f" (line {line})" if line else "")


def _blamed(path: Path, rows: Iterator[Row]) -> Iterator[Row]:
    with blaming(path, UserError):
        yield from rows
