"""Closed-loop gRPC load in which requests differ, which h2load cannot send.

A gRPC library costs more for a call than the server does. This speaks just enough HTTP/2 to keep
small requests in flight, and decodes no headers: a call that ends without a body has failed.
"""

import itertools
import selectors
import socket
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack

from benchmarks.harness import BenchmarkError
from benchmarks.harness.h2load import CONNECTIONS
from benchmarks.harness.protocols import Protocol
from benchmarks.harness.rounds import Sample
from benchmarks.harness.servers import Server

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _GO_AWAY, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 7, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
# A frame starts with its length and type in one word, then its flags and its stream.
_FRAME_START = struct.Struct(">IBI")
_MAX_FRAME_BYTES = 16_384
_FIRST_WINDOW_BYTES = 65_535
_WINDOW_STEP_BYTES = 1 << 24
_POST_OVER_HTTP = b"\x83\x86"
_SILENCE_SECONDS = 30


class Sender:
    """A contender that sends `messages` in turn. A reply must fit in 64 KiB."""

    def __init__(
        self, server: Server, protocol: Protocol, messages: Sequence[bytes], callers: int = 64
    ) -> None:
        bodies = [protocol.body(message) for message in messages]
        if max(map(len, bodies)) > _MAX_FRAME_BYTES:
            raise ValueError(f"a request must fit in one frame of {_MAX_FRAME_BYTES} bytes")
        self._server = server
        self._path = protocol.path
        self._bodies = itertools.cycle(bodies)
        self._streams = callers // CONNECTIONS
        self.busiest = 0.0
        """The largest share of a core that sending took. Near 1, it was the limit."""

    def __call__(self, seconds: float) -> Sample:
        host, port = self._server.address.split(":")
        with ExitStack() as stack, selectors.DefaultSelector() as selector:
            for _ in range(CONNECTIONS):
                peer = stack.enter_context(socket.create_connection((host, port), _SILENCE_SECONDS))
                connection = _Connection(peer, self._path, self._server.address)
                selector.register(peer, selectors.EVENT_READ, connection)
            began, cpu_before = time.perf_counter(), time.thread_time()
            replies = self._exchange(selector, began + seconds)
            elapsed = time.perf_counter() - began
        self.busiest = max(self.busiest, (time.thread_time() - cpu_before) / elapsed)
        return Sample(replies / elapsed)

    def _exchange(self, selector: selectors.BaseSelector, stop_at: float) -> int:
        connections = [key.data for key in selector.get_map().values()]
        for connection in connections:
            connection.send(self._bodies, self._streams)
        while (sending := time.perf_counter() < stop_at) or any(c.in_flight for c in connections):
            if not (ready := selector.select(_SILENCE_SECONDS)):
                raise BenchmarkError("the server does not answer")
            for key, _ in ready:
                key.data.receive()
                key.data.send(self._bodies, self._streams if sending else 0)
        return sum(connection.replies for connection in connections)


class _Connection:
    def __init__(self, peer: socket.socket, path: str, authority: str) -> None:
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.in_flight = self.replies = 0
        self._socket = peer
        self._unread = b""
        self._unsent = [_PREFACE, _frame(_SETTINGS, 0, 0, b"")]
        self._stream_ids = itertools.count(1, 2)
        self._with_body: set[int] = set()
        self._send_window = self._receive_window = _FIRST_WINDOW_BYTES
        self._header_blocks = _header_blocks(path, authority)

    def send(self, bodies: Iterator[bytes], streams: int) -> None:
        while self.in_flight < streams and self._send_window >= _MAX_FRAME_BYTES:
            stream, body = next(self._stream_ids), next(bodies)
            self._unsent += (
                _frame(_HEADERS, _END_HEADERS, stream, next(self._header_blocks)),
                _frame(_DATA, _END_STREAM, stream, body),
            )
            self._send_window -= len(body)
            self.in_flight += 1
        if self._receive_window < _WINDOW_STEP_BYTES:
            self._unsent.append(_frame(_WINDOW_UPDATE, 0, 0, _WINDOW_STEP_BYTES.to_bytes(4)))
            self._receive_window += _WINDOW_STEP_BYTES
        if self._unsent:
            self._socket.sendall(b"".join(self._unsent))
            self._unsent.clear()

    def receive(self) -> None:
        if not (received := self._socket.recv(1 << 16)):
            raise BenchmarkError("the server closed the connection")
        data, position = self._unread + received, 0
        while (start := position + _FRAME_START.size) <= len(data):
            length_and_type, flags, stream = _FRAME_START.unpack_from(data, position)
            if (end := start + (length_and_type >> 8)) > len(data):
                break
            self._take(length_and_type & 0xFF, flags, stream, data[start:end])
            position = end
        self._unread = data[position:]

    def _take(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _DATA:
            self._with_body.add(stream)
            self._receive_window -= len(payload)
        elif kind == _HEADERS and flags & _END_STREAM:
            if stream not in self._with_body:
                raise BenchmarkError(f"a call failed, with the trailers {payload!r}")
            self._with_body.remove(stream)
            self.in_flight -= 1
            self.replies += 1
        elif kind == _WINDOW_UPDATE and not stream:
            self._send_window += int.from_bytes(payload)
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self._unsent.append(_frame(kind, _ACK, 0, payload if kind == _PING else b""))
        elif kind == _GO_AWAY or (kind == _RESET and any(payload)):
            raise BenchmarkError(f"the server ended a call or the connection: {payload!r}")


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME_START.pack(len(payload) << 8 | kind, flags, stream) + payload


def _header_blocks(path: str, authority: str) -> Iterator[bytes]:
    """The first puts four headers in HPACK's table, and the rest name their places, 65 to 62."""
    headers = {
        ":path": path,
        ":authority": authority,
        "content-type": "application/grpc",
        "te": "trailers",
    }
    literals = (f"\x40{len(name):c}{name}{len(value):c}{value}" for name, value in headers.items())
    first = _POST_OVER_HTTP + "".join(literals).encode()
    return itertools.chain([first], itertools.repeat(_POST_OVER_HTTP + b"\xc1\xc0\xbf\xbe"))
