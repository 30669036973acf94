"""Runs one request as many pieces, a few at a time, and joins what they give.

The request completes once, after its last started piece has ended, with the first real error if
there was one. Each piece is its own cancellation token: cancelling the request cancels them all,
while a failure only keeps the pieces that have not started from starting.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence

from carpool_batching.core.errors import Code, SessionError, as_outcome
from carpool_batching.core.layout import Buffer, Layout
from carpool_batching.core.observer import Drop
from carpool_batching.core.result import Result, RunMetadata
from carpool_batching.core.task import Outcome, Plan, Task, settle_strings
from carpool_batching.scheduling.dispatcher import Dispatcher
from carpool_batching.scheduling.merging import join
from carpool_batching.scheduling.scheduler import Scheduler


class FanOut(ABC):
    def __init__(
        self, request: Task, count: int, dispatcher: Dispatcher, scheduler: Scheduler
    ) -> None:
        self.request = request
        self._count = count
        self._dispatcher = dispatcher
        self._scheduler = scheduler
        # Guards the fields below it. It is never held while calling out.
        self._lock = threading.Lock()
        self._started = 0
        self._live: dict[int, Task] = {}
        self._results: dict[int, Result] = {}
        self._error: SessionError | None = None
        self._ended = False
        self._drop_counted = False

    @abstractmethod
    def piece(self, index: int) -> tuple[Plan, list[Buffer]]:
        """The plan and the input of one piece."""

    @abstractmethod
    def joined_layout(self, layouts: Sequence[Layout]) -> Layout:
        """The layout of all the pieces' outputs end to end. Raises if they do not agree."""

    def blame(self, index: int, error: SessionError) -> SessionError:
        """The request's error, given that of one piece."""
        return error

    def start(self, in_flight: int) -> None:
        """Raises if the request is refused."""
        self._dispatcher.hold(self.request)
        self.launch(in_flight)

    def launch(self, in_flight: int) -> None:
        """`start`, for a request that is already held."""
        self.request.on_cancel(self._cancel)
        for _ in range(min(in_flight, self._count)):
            self._advance()

    def _advance(self) -> None:
        """Starts the next piece if there should be one; completes the request if all have ended."""
        request = self.request
        with self._lock:
            piece = self._next_piece()
            if piece is None:
                if self._live or self._ended:
                    return
                self._ended = True
        if piece is None:
            request.forget(self._cancel)
            self._dispatcher.release(request, self._error or self.join())
            return
        try:
            settle_strings(piece)
            self._dispatcher.add_piece(piece)
        except (SessionError, MemoryError) as error:
            piece.complete(_told(error))

    def _next_piece(self) -> Task | None:
        index = self._started
        if self._error is not None or index == self._count:
            return None
        try:
            piece = self._live[index] = _Piece(self, index)
        except MemoryError as error:
            self._error = _told(error)
            return None
        self._started += 1
        return piece

    def counts_as_dropped(self) -> bool:
        """A request is dropped once at most, and not at all if a piece of it failed first."""
        with self._lock:
            first, self._drop_counted = not self._drop_counted, True
            return first and (self._error is None or self.request.cancelled)

    def piece_done(self, index: int, outcome: Outcome) -> None:
        needless = []
        with self._lock:
            del self._live[index]
            if isinstance(outcome, Result):
                self._results[index] = outcome
            elif self._error is None:
                self._error = self.blame(index, outcome)
                needless = list(self._live.values())
        for piece in needless:
            piece.withdraw()
        self._advance()
        self._scheduler.wake()

    def _cancel(self) -> None:
        with self._lock:
            self._error = self._error or Drop.CANCELLED.error()
            live = list(self._live.values())
        for piece in live:
            piece.cancel()

    def join(self) -> Outcome:
        results = [self._results[index] for index in range(self._count)]
        try:
            layout = self.joined_layout([result.layout for result in results])
            buffers = [join(t, [r.buffers[i] for r in results]) for i, t in enumerate(layout)]
        except (SessionError, MemoryError) as error:
            return _told(error)
        metadata = RunMetadata.combine([result.metadata for result in results])
        return Result(layout, buffers, self.request.plan.fetches, metadata)


class _Piece(Task):
    __slots__ = ("_fan_out", "_index")

    def __init__(self, fan_out: FanOut, index: int) -> None:
        super().__init__(*fan_out.piece(index), fan_out.request.deadline, fan_out.request.priority)
        self._fan_out = fan_out
        self._index = index

    def complete(self, outcome: Outcome) -> None:
        self._fan_out.piece_done(self._index, outcome)

    def counts_as_dropped(self) -> bool:
        return self._fan_out.counts_as_dropped()


def _told(error: SessionError | MemoryError) -> SessionError:
    if isinstance(error, MemoryError):
        return SessionError(Code.RESOURCE_EXHAUSTED, "there is not enough memory for this request")
    return as_outcome(error)


def check_agreement(layouts: Sequence[Layout], piece_name: str) -> None:
    for index, layout in enumerate(layouts):
        if layout != layouts[0]:
            raise SessionError(
                Code.FAILED_PRECONDITION,
                f"{piece_name} {index} gave {_described(layout)} but {piece_name} 0 gave "
                f"{_described(layouts[0])}, so they cannot be joined",
            )


def _described(layout: Layout) -> str:
    return ", ".join(f"{name!r} {dtype}{list(shape)}" for name, dtype, shape in layout)
