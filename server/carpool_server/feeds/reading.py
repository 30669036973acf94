"""Picks a file's reader by its suffix, and names the file in whatever goes wrong."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path

from carpool_batching import InvalidInput, SessionSpec, Tensors
from carpool_server.feeds.form import RowForm, Rows
from carpool_server.feeds.from_json import json_lines_rows, json_requests, json_rows
from carpool_server.feeds.from_numpy import numpy_request, numpy_rows

MAX_SAMPLE_BYTES = 128 * 2**20
"""Samples are held in memory."""
_ROW_READERS = {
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
        raise InvalidInput("expected a .npy, .npz, .json or .jsonl file")
    rows = read(stream, form)
    if rows.total == 0:
        raise InvalidInput("it has no rows")
    return rows


def read_requests(path: Path, spec: SessionSpec) -> list[Tensors]:
    """A .npy or .npz file is one request. A .json file is one, or a list of them."""
    form = RowForm(spec, whole=True, only_inputs=True)
    check_sample_size(path.stat().st_size)
    with path.open("rb") as stream:
        if path.suffix.lower() == ".json":
            return json_requests(stream, form)
        return [numpy_request(stream, form, check_sample_size)]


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
