"""Keeps long work off the lane's thread, which every other gRPC caller is waiting for.

Only a decoder can tell what a request will cost: fifty bytes may stand for two million strings, and
a large image for one slice. So it calls `leave_lane` when it sees long work ahead, before it has
changed anything. On the lane that raises, and the handler starts again on a thread of the detour.
There, and on any other thread, it does nothing.

That frees the lane only if the work lets go of the GIL, so each call into C must be short.
"""

import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import partial

from carpool_batching import CancellationToken, Code, SessionError
from carpool_server.transports.calls import (
    Call,
    Endpoints,
    Stream,
    StreamHandler,
    StreamListener,
    UnaryHandler,
)
from carpool_server.transports.errors import for_the_caller

# Two, so that no one request holds up the rest. More would only take the GIL from the lane.
_THREADS = 2
MAX_WAITING_CALLS = 1024
MAX_WAITING_BYTES = 512 * 2**20

# It has `detour` on the lane's thread alone.
_here = threading.local()


class LeaveLane(Exception):
    """Whoever catches it hands the same work to `detour.run`."""

    def __init__(self, detour: "Detour") -> None:
        self.detour = detour


def leave_lane() -> None:
    if detour := getattr(_here, "detour", None):
        raise LeaveLane(detour)


class Detour:
    """`after_work` starts what has been submitted, as the lane does after each turn."""

    def __init__(self, after_work: Callable[[], None], on_full: Callable[[], None]) -> None:
        self._after_work = after_work
        self._on_full = on_full
        self._threads = ThreadPoolExecutor(_THREADS, "carpool-detour")
        self._lock = threading.Lock()
        self._waiting: dict[object, int] = {}  # The bytes that each place in the queue holds.
        self._waiting_bytes = 0

    def for_the_lane(self, endpoints: Endpoints) -> Endpoints:
        """The same methods, which may now leave the thread that calls them."""
        return replace(
            endpoints,
            hot={path: self._unary(handler) for path, handler in endpoints.hot.items()},
            streams={path: partial(self._open, h) for path, h in endpoints.streams.items()},
        )

    def run(
        self, work: Callable[[], None], fail: Callable[[SessionError], None], nbytes: int
    ) -> None:
        """`work` holds `nbytes` while it waits. `fail` is given its error, or why it cannot run."""
        place = object()

        def job() -> None:
            if self._leave_queue(place):
                try:
                    work()
                except Exception as error:
                    fail(for_the_caller(error))
                self._after_work()

        if not self._join_queue(place, nbytes):
            self._on_full()
            fail(SessionError(Code.UNAVAILABLE, "too many large requests wait to be decoded"))
            return
        try:
            self._threads.submit(copy_context().run, job)
        except RuntimeError as error:
            # An executor that cannot start a thread keeps the job, and may yet run it.
            if self._leave_queue(place):
                fail(SessionError(Code.UNAVAILABLE, f"no thread can decode the request: {error}"))

    def close(self) -> None:
        """Once it returns, no thread of the detour can answer a call."""
        self._threads.shutdown(cancel_futures=True)

    def _open(self, handler: StreamHandler, stream: Stream) -> StreamListener:
        _here.detour = self
        return handler(stream)

    def _unary(self, handler: UnaryHandler) -> UnaryHandler:
        def handle(call: Call, payload: bytes) -> CancellationToken | None:
            _here.detour = self
            try:
                return handler(call, payload)
            except LeaveLane:
                token = CancellationToken()
            self.run(partial(_start_again, handler, call, payload, token), call.fail, len(payload))
            return token

        return handle

    def _join_queue(self, place: object, nbytes: int) -> bool:
        with self._lock:
            if len(self._waiting) >= MAX_WAITING_CALLS or self._waiting_bytes >= MAX_WAITING_BYTES:
                return False
            self._waiting[place] = nbytes
            self._waiting_bytes += nbytes
            return True

    def _leave_queue(self, place: object) -> bool:
        """True only once for each place."""
        with self._lock:
            if place not in self._waiting:
                return False
            self._waiting_bytes -= self._waiting.pop(place)
            return True


def _start_again(
    handler: UnaryHandler, call: Call, payload: bytes, token: CancellationToken
) -> None:
    if token.cancelled:
        raise SessionError(Code.CANCELLED, "the caller has gone")
    if (work := handler(call, payload)) is not None:
        token.on_cancel(work.cancel)
