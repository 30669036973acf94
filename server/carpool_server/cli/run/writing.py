"""Writes answers by the output's suffix. Row n of the output always answers row n of the input."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO, Protocol

from carpool_batching import SessionSpec, Tensors
from carpool_server.cli.common.errors import UserError
from carpool_server.cli.run.replacing import replacing
from carpool_server.cli.run.to_json import JsonLinesWriter, JsonWriter
from carpool_server.cli.run.to_numpy import NpyWriter, NpzWriter
from carpool_server.feeds.form import Carried
from carpool_server.feeds.reading import blaming, need_pyarrow


class Writer(Protocol):
    """Each method raises `UserError` for what the format cannot hold."""

    def add(self, outputs: Tensors, carried: Carried) -> None:
        """Each output has the rows as its first dimension."""

    def add_failure(self, number: int, message: str, carried: Carried) -> None: ...
    def finish(self) -> None: ...
    def close(self) -> None: ...


def can_carry(path: Path) -> bool:
    return path.suffix.lower() not in (".npy", ".npz")


@contextmanager
def open_writer(path: Path, spec: SessionSpec) -> Iterator[Writer]:
    """`path` changes only if the block ends without an exception."""
    kind = _kind_of(path)
    with replacing(path) as file, closing(kind(file, spec)) as writer:
        yield writer
        writer.finish()


def _kind_of(path: Path) -> Callable[[BinaryIO, SessionSpec], Writer]:
    match suffix := path.suffix.lower():
        case ".npy":
            return NpyWriter
        case ".npz":
            return NpzWriter
        case ".json":
            return JsonWriter
        case ".jsonl" | ".ndjson":
            return JsonLinesWriter
        case ".csv" | ".parquet":
            with blaming(path, UserError):
                need_pyarrow("writing it")
            from carpool_server.cli.run.to_table import CsvWriter, ParquetWriter

            return CsvWriter if suffix == ".csv" else ParquetWriter
    raise UserError(f"--output is {path}; end it in .csv, .parquet, .npy, .npz, .json or .jsonl")
