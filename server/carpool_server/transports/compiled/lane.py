"""The one thread that takes in the requests of hot methods and streams, a turn at a time.

It only hands them on, and never blocks. Each event is a call of the method that has its name.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from time import monotonic
from typing import Any

from carpool_batching.core.layout import Buffer
from carpool_server.transports.admission import Admission
from carpool_server.transports.calls import BundleHandler, Endpoints, Hooks, Teach
from carpool_server.transports.compiled import _front
from carpool_server.transports.compiled.calls import CompiledCall, CompiledStream
from carpool_server.transports.errors import for_the_caller

logger = logging.getLogger(__name__)

# In a turn that is slow to decode, the work so far is started this often.
_START_WORK_EVERY_SECONDS = 20e-3


class Lane:
    def __init__(
        self,
        front: _front.Front,
        endpoints: Endpoints,
        admission: Admission,
        hooks: Hooks,
        teacher: Callable[[str], Teach],
    ) -> None:
        self._front = front
        self._endpoints = endpoints
        self._admission = admission
        self._hooks = hooks
        self._teacher = teacher
        self.thread = threading.Thread(target=self._serve, name="carpool-lane", daemon=True)
        self._copier = ThreadPoolExecutor(1, "carpool-copier")
        # Any thread adds and takes out its own calls. Only the lane writes the rest.
        self._waiting: dict[CompiledCall, Any] = {}
        self._streams: dict[int, CompiledStream] = {}
        self._turn_began = math.inf

    def stalled_seconds(self) -> float:
        """For how long the present turn has gone on; infinity if the thread has died."""
        return max(0.0, monotonic() - self._turn_began) if self.thread.is_alive() else math.inf

    def drain_streams(self) -> None:
        for stream in self._streams.copy().values():
            stream.tell(lambda listener: listener.on_drain())
        self._hooks.after_turn()

    def _serve(self) -> None:
        while self._turn():
            pass
        self._copier.shutdown(cancel_futures=True)

    def _turn(self) -> bool:
        """A function of its own, so that the last turn's requests are not kept while it waits."""
        if (events := self._front.take(False)) is None:
            return False
        self._turn_began = began = started_work = monotonic()
        for name, *arguments in events:
            try:
                _HANDLERS[name](self, *arguments)
            except Exception:
                logger.exception("A request could not be taken in")
            if (now := monotonic()) - started_work > _START_WORK_EVERY_SECONDS:
                self._hooks.after_turn()
                started_work = now
        self._hooks.after_turn()
        self._turn_began = math.inf
        self._hooks.turn_took(monotonic() - began)
        return True

    def _bundle(
        self,
        handler: BundleHandler,
        callers: _front.Callers,
        buffers: Sequence[Buffer],
        deadlines: Sequence[float] | None,
    ) -> None:
        handler(callers, buffers, deadlines)

    def _aside(self, view: memoryview, handle: Callable[[bytes], None]) -> None:
        """Even copying so large a message would hold up the other callers."""

        def copy_and_handle() -> None:
            with view:
                payload = _front.copied(view)
            handle(payload)
            self._hooks.after_turn()

        self._copier.submit(copy_and_handle)

    def _call(
        self, path: str, callers: _front.Callers, payload: bytes | memoryview, deadline: float
    ) -> None:
        if not isinstance(payload, bytes):
            self._aside(payload, lambda own: self._call(path, callers, own, deadline))
            return
        call = CompiledCall(callers, deadline, self._teacher(path), self._waiting)
        try:
            work = self._endpoints.hot[path](call, payload)
        except Exception as error:
            call.fail(for_the_caller(error))
            return
        if work is not None:
            self._waiting[call] = work
            if call.answered:
                self._waiting.pop(call, None)

    def _departures(self) -> None:
        for call, work in self._waiting.copy().items():
            if call.callers.any_gone():
                work.cancel()
        self._hooks.on_departures()

    def _open(self, key: int, path: str, opened: _front.Stream, deadline: float) -> None:
        stream, token = CompiledStream(opened, deadline), opened.header("authorization")
        stream.budgets = self._admission.budgets
        if refusal := self._admission.open_stream(stream, path, token, stream.finish):
            stream.finish(refusal)
            return
        self._streams[key] = stream
        try:
            stream.listener = self._endpoints.streams[path](stream)
        except Exception as error:
            stream.finish(for_the_caller(error))
        stream.read()

    def _message(self, key: int, payload: bytes | memoryview) -> None:
        if not isinstance(payload, bytes):
            self._aside(payload, partial(self._message, key))
        elif (stream := self._streams.get(key)) and not stream.is_finished:
            stream.tell(lambda listener: listener.on_message(payload))

    def _tell(self, key: int, method: str) -> None:
        if stream := self._streams.get(key):
            stream.tell(lambda listener: getattr(listener, method)())

    def _closed(self, key: int) -> None:
        if stream := self._streams.pop(key, None):
            self._admission.close_stream(stream)
            stream.tell(lambda listener: listener.on_closed())
            stream.listener = None


_HANDLERS: dict[str, Callable[..., None]] = {
    "bundle": Lane._bundle,
    "call": Lane._call,
    "departures": Lane._departures,
    "open": Lane._open,
    "message": Lane._message,
    "end": partial(Lane._tell, method="on_end"),
    "written": partial(Lane._tell, method="on_written"),
    "closed": Lane._closed,
}
