"""Picks a file's reader by its suffix, and names the file in whatever goes wrong."""

import importlib.util
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from io import BufferedReader
from itertools import islice
from pathlib import Path
from typing import IO

from carpool_batching import InvalidInput, SessionSpec, Tensors
from carpool_server.feeds.form import RowForm, Rows
from carpool_server.feeds.from_json import json_lines_rows, json_requests, json_rows
from carpool_server.feeds.from_numpy import numpy_request, numpy_rows

MAX_SAMPLE_BYTES = 128 * 2**20
"""Samples are held in memory."""
_SAMPLE_ROWS = 64
_Reader = Callable[[BufferedReader, RowForm], Rows]


def need_pyarrow(what: str) -> None:
    if importlib.util.find_spec("pyarrow") is None:
        raise InvalidInput(
            f"{what} needs pyarrow, which is not installed: pip install 'carpool-serving[tabular]'"
        )


def csv_rows(stream: IO[bytes], form: RowForm) -> Rows:
    need_pyarrow("CSV")
    from carpool_server.feeds import from_csv

    return from_csv.csv_rows(stream, form)


def _parquet_rows(stream: BufferedReader, form: RowForm) -> Rows:
    need_pyarrow("Parquet")
    from carpool_server.feeds import from_table

    return from_table.parquet_rows(stream, form)


_ROW_READERS: Mapping[str, _Reader] = {
    ".csv": csv_rows,
    ".tsv": csv_rows,
    ".parquet": _parquet_rows,
    ".npy": numpy_rows,
    ".npz": numpy_rows,
    ".json": json_rows,
    ".jsonl": json_lines_rows,
    ".ndjson": json_lines_rows,
}


def read_rows(path: Path, stream: BufferedReader, form: RowForm) -> Rows:
    """The rows are read from `stream` as they are taken."""
    read = _ROW_READERS.get(path.suffix.lower())
    if read is None:
        raise InvalidInput("expected a .csv, .parquet, .npy, .npz, .json or .jsonl file")
    rows = read(stream, form)
    if rows.total == 0:
        raise InvalidInput("it has no rows")
    return rows


def read_requests(path: Path, spec: SessionSpec) -> list[Tensors]:
    """A .npy or .npz file is one request. A .json file is one, or a list of them.

    In the other formats, each of the first rows is one.
    """
    form = RowForm(spec, whole=True, only_inputs=True)
    check_sample_size(path.stat().st_size)
    with path.open("rb") as stream:
        if path.suffix.lower() == ".json":
            return json_requests(stream, form)
        if path.suffix.lower() in (".npy", ".npz"):
            return [numpy_request(stream, form, check_sample_size)]
        return first_rows(read_rows(path, stream, RowForm(spec)), _SAMPLE_ROWS)


def first_rows(rows: Rows, most: int) -> list[Tensors]:
    """A request for each. They must all be sound."""
    sample, size = [], 0
    each = (row for block in rows.each for row in block.parts(1))
    for number, row in enumerate(islice(each, most)):
        if isinstance(row.feeds, InvalidInput):
            raise InvalidInput(f"{place(number, row.lines[0])}: {row.feeds}")
        sample.append(row.feeds)
        size += request_bytes(row.feeds)
        if size > MAX_SAMPLE_BYTES:
            break
    if not sample:
        raise InvalidInput("it has no rows")
    return sample


def request_bytes(feeds: Tensors) -> int:
    return sum(sum(map(len, x.flat)) if x.dtype.kind == "O" else x.nbytes for x in feeds.values())


def place(number: int, line: int | None) -> str:
    return f"row {number}" + (f" (line {line})" if line else "")


def check_sample_size(size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise InvalidInput(f"a sample holds at most {MAX_SAMPLE_BYTES // 2**20} MiB")


@contextmanager
def blaming(path: Path, fault: Callable[[str], Exception]) -> Iterator[None]:
    """Raises what goes wrong with the file as a `fault`."""
    try:
        yield
    except OSError as error:
        raise fault(f"cannot read {path}: {error.strerror or error}; check the path") from None
    except UnicodeDecodeError:
        raise fault(f"{path}: it is not UTF-8 text; save it as UTF-8") from None
    except InvalidInput as error:
        raise fault(f"{path}: {error}") from None
