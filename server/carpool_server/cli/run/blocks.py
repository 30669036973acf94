"""Cuts and joins rows into requests of a size that suits the model."""

import threading
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from typing import Any

import numpy as np

from carpool_batching import InvalidInput
from carpool_server.cli.common.connecting import Target
from carpool_server.feeds.form import Block
from carpool_server.feeds.reading import request_bytes

ROWS_IN_FLIGHT = 128
_BLOCKS_IN_FLIGHT = 4
_MOST_BYTES = 2**20
# A default queue holds as many of these as are ever in flight.
_MOST_ROWS, _MOST_ROWS_OF_A_TABLE = 512, 8192
# Blocks grow while a run takes less than this, so a slow model's other callers wait no longer.
_QUICK_SECONDS = 0.1


class Pace:
    """How many rows a request has, and how many are in flight. Two threads share it."""

    def __init__(self, target: Target, are_independent: bool, in_flight: int | None) -> None:
        most = _MOST_ROWS_OF_A_TABLE if target.spec.is_table else _MOST_ROWS
        if in_flight:
            most = min(most, max(1, in_flight // _BLOCKS_IN_FLIGHT))
        self.calls = in_flight or ROWS_IN_FLIGHT
        self.most_bytes = min(_MOST_BYTES, target.max_request_bytes // 4)
        self._most = most if are_independent else 1
        self.rows = min(self._most, ROWS_IN_FLIGHT // _BLOCKS_IN_FLIGHT)
        self._in_flight = 0
        self._closed = False
        self._changed = threading.Condition()

    def send(self, rows: int) -> None:
        """Waits for room."""

        def has_room() -> bool:
            room = max(self.calls, self.rows * _BLOCKS_IN_FLIGHT, rows)
            return self._closed or self._in_flight + rows <= room

        with self._changed:
            self._changed.wait_for(has_room)
            self._in_flight += rows

    def settle(self, rows: int, compute_seconds: float | None) -> None:
        with self._changed:
            self._in_flight -= rows
            if compute_seconds is not None and compute_seconds < _QUICK_SECONDS:
                self.rows = min(self._most, max(self.rows, 4 * rows))
            self._changed.notify()

    def slow_down(self, rows: int) -> None:
        """For good, since so many rows were too many for the queue or the time allowed."""
        self.rows = self._most = max(1, min(self._most, rows // 2))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify()


def are_independent(target: Target) -> bool:
    """Whether the server merges rows itself, and a row may be sent again if its block fails."""
    spec = target.spec
    has_rows = all(x.has_rows for x in (*spec.inputs.values(), *spec.outputs.values()))
    may_repeat = not spec.stateful and target.connection.retries > 0
    return target.mode == "batch" and has_rows and may_repeat


def resized(blocks: Iterable[Block], pace: Pace) -> Iterator[Block]:
    """The same rows in the same order. Only neighbours of one layout are joined."""
    waiting: list[Block] = []
    rows = size = 0
    kind: object = None
    for block in blocks:
        if isinstance(block.feeds, InvalidInput) or (pace.rows == 1 == block.rows):
            own, row_bytes = None, 0
        else:
            own = [(n, x.shape[1:]) for n, x in block.feeds.items()], list(block.carried)
            row_bytes = request_bytes(block.feeds) // block.rows
        if waiting and own != kind:
            yield _joined(waiting)
            waiting, rows, size = [], 0, 0
        if (kind := own) is None:
            yield block
            continue
        start = 0
        while start < block.rows:
            room = max(1, min(pace.rows - rows, (pace.most_bytes - size) // (row_bytes or 1)))
            waiting.append(part := block.part(start, start + room))
            start, rows, size = start + part.rows, rows + part.rows, size + part.rows * row_bytes
            if rows >= pace.rows or size + row_bytes > pace.most_bytes:
                yield _joined(waiting)
                waiting, rows, size = [], 0, 0
    if waiting:
        yield _joined(waiting)


def _joined(blocks: Sequence[Block]) -> Block:
    if len(blocks) == 1:
        return blocks[0]
    feeds = [block.feeds for block in blocks if not isinstance(block.feeds, InvalidInput)]
    return Block(
        {name: np.concatenate([each[name] for each in feeds]) for name in feeds[0]},
        [line for block in blocks for line in block.lines],
        {name: _column([block.carried[name] for block in blocks]) for name in blocks[0].carried},
    )


def _column(parts: list[Any]) -> Any:
    if isinstance(parts[0], list):
        return list(chain.from_iterable(parts))
    import pyarrow

    return pyarrow.concat_arrays(parts)
