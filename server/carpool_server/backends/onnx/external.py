"""Finds the files in which an ONNX model keeps its weights.

It seeks past inline weights: reading them costs gigabytes, and a map of a file that is being
overwritten kills the process.
"""

from collections.abc import Iterator
from typing import BinaryIO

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
    return _external_data(stream, "model", size)


def _external_data(stream: BinaryIO, message: str, end: int) -> Iterator[str]:
    start = stream.tell()
    if end - start <= _SMALL_MESSAGE_BYTES:
        if _LOCATION_KEY not in stream.read(end - start):
            return
        stream.seek(start)
    texts = {}
    for number, size in _sized_fields(stream, end):
        if message == "entry":
            texts[number] = stream.read(min(size, 4096))
        elif inner := _ONNX_FIELDS[message].get(number):
            yield from _external_data(stream, inner, stream.tell() + size)
    if texts.get(1) == b"location":
        yield texts.get(2, b"").decode()


def _sized_fields(stream: BinaryIO, end: int) -> Iterator[tuple[int, int]]:
    """Yields the number and size of each length-delimited field, with `stream` at its start."""
    while stream.tell() < end:
        number, kind = divmod(_varint(stream), 8)
        if not number or kind not in (0, 1, 2, 5):
            raise ValueError("not a protobuf message")
        size = {1: 8, 5: 4}.get(kind) or _varint(stream)
        after = stream.tell() + (size if kind else 0)
        if after > end:
            raise ValueError("cut short")
        if kind == 2:
            yield number, size
        stream.seek(after)


def _varint(stream: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        if not (byte := stream.read(1)):
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise ValueError("cut short")
