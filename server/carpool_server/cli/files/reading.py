"""Opens a file of rows by its suffix."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path

from carpool_batching import InvalidInput, Tensors
from carpool_server.cli.errors import UserError, catch_typo
from carpool_server.feeds.form import Row, RowForm, Rows
from carpool_server.feeds.from_json import json_lines_rows, json_rows
from carpool_server.feeds.from_numpy import numpy_rows

MAX_SAMPLE_ROWS = 1000
MAX_SAMPLE_BYTES = 128 * 2**20
_READERS = {
    ".npy": numpy_rows,
    ".npz": numpy_rows,
    ".json": json_rows,
    ".jsonl": json_lines_rows,
    ".ndjson": json_lines_rows,
}


@contextmanager
def open_rows(path: Path, form: RowForm) -> Iterator[Rows]:
    """A fault of the whole file is a `UserError`, whether it shows now or part of the way in."""
    catch_typo(path)
    with ExitStack() as open_files:
        with _blaming(path):
            stream = open_files.enter_context(path.open("rb"))
            read = _READERS.get(path.suffix.lower())
            if read is None:
                raise InvalidInput("expected a .npy, .npz, .json or .jsonl file")
            rows = read(stream, form)
            if rows.total == 0:
                raise InvalidInput("it has no rows")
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
    with _blaming(path):
        yield from rows


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror or error}; check the path") from None
    except UnicodeDecodeError:
        raise UserError(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except InvalidInput as error:
        raise UserError(f"{path}: {error}") from None
