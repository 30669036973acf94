"""Messages between a parent and its child, over a stream socket.

A message is a fixed prefix, a head, a layout, and each tensor's bytes. The head and the layout are
JSON that rarely changes, so their encodings are cached. A small message is one write and one read;
a large tensor goes from its own memory straight into the array that the receiver keeps.

The two sides take turns, so at most one message is ever on its way.
"""

import contextlib
import functools
import itertools
import json
import math
import os
import socket
import struct
from typing import NamedTuple

import numpy as np

from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array
from carpool_batching.core.layout import Buffer, Layout, TensorInfo, flatten
from carpool_batching.core.session import Tensors

SIDE_VARIABLE = "CARPOOL_SIDE_CHANNEL"
"""Has the descriptor of a second socket, on which either side may speak at any time."""

_PREFIX = struct.Struct("=IId")  # Bytes of head, bytes of layout, deadline.
_SMALL_BYTES = 64 << 10  # Up to here, a copy costs less than another system call.
_SOCKET_BUFFER_BYTES = 1 << 20
_NUMBER_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items() if not dtype.hasobject}


class Message(NamedTuple):
    head: bytes
    tensors: dict[str, Array]
    deadline: float | None


def encode(head: bytes, tensors: Tensors, deadline: float | None = None) -> list[Buffer]:
    """Returns a message as buffers to write. Raises `InvalidInput` for an unusable tensor."""
    layout, body = _encode_small_numbers(tensors) or _encode_any(tensors)
    prefix = _PREFIX.pack(len(head), len(layout), math.inf if deadline is None else deadline)
    if sum(map(len, body)) <= _SMALL_BYTES:
        return [b"".join([prefix, head, layout, *body])]
    return [prefix + head + layout, *body]


class Channel:
    """One end of the socket. One thread uses it at a time."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        end.settimeout(None)
        with contextlib.suppress(OSError):  # Some systems refuse what others would clamp.
            end.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SOCKET_BUFFER_BYTES)
        self._reader = end.makefile("rb", _SMALL_BYTES)

    def send(self, parts: list[Buffer]) -> None:
        for part in parts:
            self.socket.sendall(part)

    def receive(self) -> Message:
        """Blocks for the next message. Raises `EOFError` once the other end has closed."""
        head_bytes, layout_bytes, deadline = _PREFIX.unpack(self._read(_PREFIX.size))
        head = self._read(head_bytes)
        layout = _decode_layout(self._read(layout_bytes))
        tensors = {info.name: self._read_tensor(info) for info in layout}
        return Message(head, tensors, None if deadline == math.inf else deadline)

    def close(self) -> None:
        """Takes no lock, so it is safe in a fork that was made while another thread read."""
        if (descriptor := self.socket.detach()) >= 0:
            os.close(descriptor)

    def _read(self, count: int) -> bytes:
        data = self._reader.read(count)
        if len(data) < count:
            raise EOFError
        return data

    def _read_tensor(self, info: TensorInfo) -> Buffer:
        if info.dtype in STRING_DTYPES:
            return self._read_strings(info)
        array: Buffer = np.empty(info.shape, NUMPY_DTYPES[info.dtype])
        if self._reader.readinto(array) != array.nbytes:
            raise EOFError
        return array

    def _read_strings(self, info: TensorInfo) -> Array:
        byte_count, *lengths = np.frombuffer(self._read(8 * (1 + info.size)), np.int64).tolist()
        data = self._read(byte_count)
        joined = data.decode(errors="surrogatepass") if info.dtype == "string" else data
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return info.view(np.fromiter((joined[a:b] for a, b in bounds), object, info.size))


def _encode_small_numbers(tensors: Tensors) -> tuple[bytes, list[Buffer]] | None:
    """The usual case, in a fraction of the steps that `flatten` takes."""
    layout, body = [], []
    for name in sorted(tensors):
        array = tensors[name]
        dtype = _NUMBER_NAMES.get(array.dtype) if type(array) is np.ndarray else None
        if dtype is None or array.nbytes > _SMALL_BYTES:
            return None
        layout.append((name, dtype, array.shape))
        body.append(array.tobytes())
    return _encode_layout(tuple(layout)), body


def _encode_any(tensors: Tensors) -> tuple[bytes, list[Buffer]]:
    layout, buffers = flatten(tensors)
    body = []
    for info, buffer in zip(layout, buffers, strict=True):
        is_strings = info.dtype in STRING_DTYPES
        body += _encode_strings(buffer.tolist(), info.dtype) if is_strings else [buffer]
    return _encode_layout(layout), body


def _encode_strings(items: list[Buffer], dtype: str) -> list[Buffer]:
    """The count of bytes, each item's `len`, then all the items joined."""
    data = "".join(items).encode(errors="surrogatepass") if dtype == "string" else b"".join(items)
    return [np.array([len(data), *map(len, items)], np.int64).tobytes(), data]


@functools.lru_cache(maxsize=1024)
def _encode_layout(layout: Layout) -> bytes:
    return json.dumps(layout).encode()


@functools.lru_cache(maxsize=1024)
def _decode_layout(data: bytes) -> Layout:
    return tuple(TensorInfo(name, dtype, tuple(shape)) for name, dtype, shape in json.loads(data))
