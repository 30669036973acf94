"""Writes answers by the output's suffix. Row n of the output always answers row n of the input."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Protocol

from carpool_batching import Tensors, TensorSpec
from carpool_server.cli.common.errors import UserError
from carpool_server.cli.run.replacing import replacing
from carpool_server.cli.run.to_json import JsonLinesWriter, JsonWriter
from carpool_server.cli.run.to_numpy import NpyWriter, NpzWriter


class Writer(Protocol):
    """Each method raises `UserError` for what the format cannot hold."""

    def add(self, outputs: Tensors) -> None: ...
    def add_failure(self, number: int, message: str) -> None: ...
    def finish(self) -> None: ...


_WRITERS: Mapping[str, type[JsonLinesWriter | NpzWriter]] = {
    ".npy": NpyWriter,
    ".npz": NpzWriter,
    ".json": JsonWriter,
    ".jsonl": JsonLinesWriter,
    ".ndjson": JsonLinesWriter,
}


@contextmanager
def open_writer(path: Path, outputs: Mapping[str, TensorSpec]) -> Iterator[Writer]:
    """`path` changes only if the block ends without an exception."""
    kind = _WRITERS.get(path.suffix.lower())
    if kind is None:
        raise UserError(f"--output is {path}; end it in .npy, .npz, .json or .jsonl")
    with replacing(path) as file, closing(kind(file, outputs)) as writer:
        yield writer
        writer.finish()
