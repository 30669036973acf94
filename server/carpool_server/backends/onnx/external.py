"""Finds the files in which an ONNX model keeps its weights.

It seeks past inline weights: reading them costs gigabytes, and a map of a file that is being
overwritten kills the process.
"""

from collections.abc import Iterator
from typing import BinaryIO

from carpool_protos.wire import delimited_fields

# The fields of onnx.proto that lead to a tensor's external data, as message -> number -> message.
_ONNX_FIELDS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor", 15: "sparse"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph", 22: "sparse", 23: "sparse"},
    "sparse": {1: "tensor", 2: "tensor"},
    "tensor": {13: "entry"},
}
_LOCATION_KEY = b"\x0a\x08location"
_SMALL_MESSAGE_BYTES = 2**16


def external_files(stream: BinaryIO, size: int) -> Iterator[str]:
    """Yields paths relative to the model. For damage, it raises ValueError or RecursionError."""
    return _external_data(_File(stream), "model", 0, size)


class _File:
    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream

    def __getitem__(self, position: int) -> int:
        return self.read(position, 1)[0]

    def read(self, start: int, size: int) -> bytes:
        self._stream.seek(start)
        return self._stream.read(size)


def _external_data(file: _File, message: str, start: int, end: int) -> Iterator[str]:
    if end - start <= _SMALL_MESSAGE_BYTES and _LOCATION_KEY not in file.read(start, end - start):
        return
    texts = {}
    for number, first, last in delimited_fields(file, start, end):
        if message == "entry":
            texts[number] = file.read(first, min(last - first, 4096))
        elif inner := _ONNX_FIELDS[message].get(number):
            yield from _external_data(file, inner, first, last)
    if texts.get(1) == b"location":
        yield texts.get(2, b"").decode()
