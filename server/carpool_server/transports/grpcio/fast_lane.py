"""Serves the hot gRPC methods from a completion queue of their own, drained by one thread.

An ordinary handler costs a thread switch, a context object and several locks for each call, which
is most of the time of a small request. This is the only module that uses grpcio's private API.
The rules here each come from an experiment:

- A call gets one reply and at most one close-watch. A second is refused with a return code, not an
  exception, and leaks the call.
- Replying after a cancel, an expiry or `stop` is safe. Replying after the queue has shut down
  aborts the process, so `close` comes after everything that can reply has ended.
- Every call into grpcio releases the GIL, and a busy Python thread is slow to give it back. So
  the switch interval is short, and the lane thread never blocks.
- A poll that finds nothing waits on a timer, even if its deadline has passed. With Linux's usual
  timer slack that is a sleep of 85 microseconds, several times for each lone request.
- An operation object is used in one batch only.
- grpcio's code and ours push each other out of the processor's caches. So events are taken in
  bursts before any is handled, and a batch's replies are all encoded before any is sent.
"""

import logging
import math
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import takewhile
from typing import Any

import grpc
from grpc._cython import cygrpc  # type: ignore[attr-defined]

from carpool_batching import CancellationToken, Code, SessionError
from carpool_server.common.text import bounded_text
from carpool_server.transports.admission import NO_MESSAGE, Admission
from carpool_server.transports.calls import (
    FOREVER_SECONDS,
    Call,
    Endpoints,
    Stream,
    StreamHandler,
    StreamListener,
    UnaryHandler,
)
from carpool_server.transports.errors import for_the_caller, trailers
from carpool_server.transports.grpcio.timer_slack import remove_timer_slack

logger = logging.getLogger(__name__)

_SWITCH_INTERVAL_SECONDS = 50e-6
# Calls that the core can hand over for each method before the lane asks for more.
_ACCEPTS_AHEAD = 128
# A turn takes in what is ready, for at most this long, and then starts the work once.
_TURN_SECONDS = 1e-3
_EVENTS_PER_BURST = 256
# In a burst that is slow to decode, the work so far is started this often.
_BURST_SECONDS = 20e-3
# Watching a call for cancellation costs a sixth of a small request, so only slow ones are watched.
_WATCH_AFTER_SECONDS = 50e-3


class _Outbox(threading.local):
    replies: "list[tuple[_LaneCall, bytes]] | None" = None


_outbox = _Outbox()


@contextmanager
def replies_together() -> Iterator[None]:
    """Holds back the unary replies that this thread makes, and sends them as it leaves."""
    outer, _outbox.replies = _outbox.replies, []
    try:
        yield
    finally:
        held, _outbox.replies = _outbox.replies, outer
        for call, payload in held:
            try:
                call.send(payload)
            except Exception as error:
                call.fail(for_the_caller(error))


def is_supported(server: grpc.Server) -> bool:
    """Whether this grpcio has the private calls that the lane needs."""
    core = getattr(getattr(server, "_state", None), "server", None)
    needs = ("register_completion_queue", "register_method", "request_registered_call")
    operations = ("SendInitialMetadata", "SendMessage", "SendStatusFromServer", "ReceiveMessage")
    classes = ["CompletionQueue", *(f"{o}Operation" for o in (*operations, "ReceiveCloseOnServer"))]
    return all(hasattr(core, name) for name in needs) and all(hasattr(cygrpc, c) for c in classes)


class FastLane:
    """Make it before the server starts. Every event's tag is the function that handles it."""

    def __init__(
        self,
        server: grpc.Server,
        endpoints: Endpoints,
        admission: Admission,
        after_turn: Callable[[], None],
        turn_took: Callable[[float], None],
    ) -> None:
        self._core = server._state.server  # type: ignore[attr-defined]
        self._queue = cygrpc.CompletionQueue()
        self._core.register_completion_queue(self._queue)
        self._admission = admission
        self._after_turn = after_turn
        self._turn_took = turn_took
        self._thread = threading.Thread(target=self._serve, name="carpool-lane", daemon=True)
        self._streams: set[_LaneStream] = set()
        # Held through each turn, so that the queue never shuts down under a handler.
        self._turn_lock = threading.Lock()
        self._closed = False
        # The rest is written by the lane thread alone.
        self._unwatched: deque[tuple[float, _LaneCall, CancellationToken]] = deque()
        self._unheard: dict[_LaneCall, float] = {}  # When each began, oldest first.
        self._turn_began = math.inf
        self._monotonic_minus_wall = 0.0
        self._acceptors = [self._unary_acceptor(*item) for item in endpoints.hot.items()]
        self._acceptors += [self._stream_acceptor(*item) for item in endpoints.streams.items()]

    def start(self) -> None:
        """Call it once the server has started."""
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        for accept_one in self._acceptors * _ACCEPTS_AHEAD:
            accept_one()
        self._thread.start()

    def stalled_seconds(self) -> float:
        """For how long the present turn has gone on; infinity if the thread has died."""
        if not self._thread.is_alive():
            return math.inf
        return max(0.0, time.monotonic() - self._turn_began)

    def drain_streams(self) -> None:
        for stream in self._streams.copy():
            stream.drain()

    def close(self) -> None:
        """Call it after the server has stopped, when no other thread can reply any more."""
        with self._turn_lock:
            self._closed = True
            self._queue.shutdown()
        self._thread.join()

    def _serve(self) -> None:
        remove_timer_slack()
        ended = False
        while not ended:
            ended = self._turn()

    def _turn(self) -> bool:
        """Sleeps until something happens, handles it, and says whether the queue has shut down."""
        poll, monotonic = self._queue.poll, time.monotonic
        completed = cygrpc.CompletionType.operation_complete
        event = poll(
            time.time() + _WATCH_AFTER_SECONDS if self._unwatched or self._unheard else None
        )
        with self._turn_lock:
            if self._closed:
                return bool(event.completion_type == cygrpc.CompletionType.queue_shutdown)
            self._turn_began = began = monotonic()
            self._monotonic_minus_wall = began - time.time()
            while event.completion_type == completed:
                burst = [event]
                while len(burst) < _EVENTS_PER_BURST:
                    if (event := poll(0.0)).completion_type != completed:
                        break
                    burst.append(event)
                self._handle(burst)
                if monotonic() - began > _TURN_SECONDS:
                    break
                event = poll(0.0)
            self._after_turn()
            if self._unwatched:
                self._watch_slow_calls(began - _WATCH_AFTER_SECONDS)
            if self._unheard:
                self._end_silent_calls(began)
            self._turn_began = math.inf
        self._turn_took(monotonic() - began)
        return False

    def _handle(self, burst: list[Any]) -> None:
        monotonic = time.monotonic
        start_work_at = monotonic() + _BURST_SECONDS
        for event in burst:
            event.tag(event)
            if monotonic() > start_work_at:
                self._after_turn()
                start_work_at = monotonic() + _BURST_SECONDS

    def _watch_slow_calls(self, arrived_before: float) -> None:
        calls = self._unwatched
        while calls:
            arrived, call, work = calls[0]
            if not call.answered:
                if arrived >= arrived_before:
                    return
                call.watch(work)
            calls.popleft()

    def _end_silent_calls(self, now: float) -> None:
        seconds = self._admission.read_timeout_s
        late = list(takewhile(lambda item: item[1] < now - seconds, self._unheard.items()))
        for call, _ in late:
            del self._unheard[call]
            text = f"the message did not arrive within the server's read_timeout_s of {seconds:g}"
            call.fail(SessionError(Code.DEADLINE_EXCEEDED, text))

    def _deadline(self, event: Any) -> float:
        deadline: float = event.call_details.deadline + self._monotonic_minus_wall
        return deadline if deadline < self._turn_began + FOREVER_SECONDS else math.inf

    def _acceptor(self, method: str, begin: Callable[[Any], None]) -> Callable[[], None]:
        """Returns the function that asks the core for one more call of `method`."""
        core, queue = self._core, self._queue
        core.register_method(method)
        if self._admission.guard is not None:
            begin = partial(self._begin_if_allowed, method, begin)

        def accept_one() -> None:
            try:
                code = core.request_registered_call(queue, queue, method, on_call)
            except ValueError:
                return  # The server is stopping.
            if code:
                logger.error("grpcio would not take calls of %s: code %d", method, code)

        def on_call(event: Any) -> None:
            if event.success:
                accept_one()
                begin(event)

        return accept_one

    def _begin_if_allowed(self, method: str, begin: Callable[[Any], None], event: Any) -> None:
        if refusal := self._admission.refusal(method, event.invocation_metadata):
            _refuse(event.call, refusal)
        else:
            begin(event)

    def _unary_acceptor(self, method: str, handler: UnaryHandler) -> Callable[[], None]:
        unheard = self._unheard

        def begin(event: Any) -> None:
            call = _LaneCall(event.call, self._deadline(event))
            unheard[call] = self._turn_began
            _start(event.call, (cygrpc.ReceiveMessageOperation(0),), partial(on_message, call))

        def on_message(call: _LaneCall, event: Any) -> None:
            if unheard.pop(call, None) is None:
                return  # It came too late, and has been answered.
            payload = event.batch_operations[0].message()
            if payload is None:
                # If it was cancelled or too large, the core has already given it a status.
                call.fail(NO_MESSAGE)
                return
            try:
                work = handler(call, payload)
            except Exception as error:
                call.fail(for_the_caller(error))
                return
            if work is not None:
                self._unwatched.append((self._turn_began, call, work))

        return self._acceptor(method, begin)

    def _stream_acceptor(self, method: str, handler: StreamHandler) -> Callable[[], None]:
        def begin(event: Any) -> None:
            stream = _LaneStream(event.call, self._deadline(event), forget)
            metadata = event.invocation_metadata
            if refusal := self._admission.open_stream(stream, method, metadata, stream.finish):
                _refuse(event.call, refusal)
                return
            self._streams.add(stream)
            stream.open(handler)

        def forget(stream: _LaneStream) -> None:
            self._streams.discard(stream)
            self._admission.close_stream(stream)

        return self._acceptor(method, begin)


class _LaneCall(Call):
    __slots__ = ("_call", "answered", "deadline")

    def __init__(self, call: Any, deadline: float) -> None:
        self._call = call
        self.deadline = deadline
        self.answered = False

    def reply(self, payload: bytes) -> None:
        self.answered = True
        if (held := _outbox.replies) is None:
            self.send(payload)
        else:
            held.append((self, payload))

    def send(self, payload: bytes) -> None:
        operations = (
            cygrpc.SendInitialMetadataOperation(None, 0),
            cygrpc.SendMessageOperation(payload, 0),
            cygrpc.SendStatusFromServerOperation(None, 0, b"", 0),
        )
        _start(self._call, operations, _ignore)

    def fail(self, error: SessionError) -> None:
        self.answered = True
        _refuse(self._call, error)

    def watch(self, work: CancellationToken) -> None:
        def on_close(event: Any) -> None:
            if not self.answered:
                work.cancel()

        _start(self._call, (cygrpc.ReceiveCloseOnServerOperation(0),), on_close)


class _LaneStream(Stream):
    def __init__(self, call: Any, deadline: float, forget: "Callable[[_LaneStream], None]") -> None:
        self._call = call
        self.deadline = deadline
        self._forget = forget
        self._listener: StreamListener | None = None
        # Guards the next three, and the order in which a write and the status are started.
        self._lock = threading.Lock()
        self._writing = False
        self._finished = False
        self._status_after_write: Any = None

    def open(self, handler: StreamHandler) -> None:
        _start(self._call, (cygrpc.SendInitialMetadataOperation(None, 0),), _ignore)
        try:
            self._listener = handler(self)
        except Exception as error:
            self.finish(for_the_caller(error))
        _start(self._call, (cygrpc.ReceiveCloseOnServerOperation(0),), self._on_close)
        self.read()

    def read(self) -> None:
        with self._lock:
            if not self._finished:
                _start(self._call, (cygrpc.ReceiveMessageOperation(0),), self._on_read)

    def write(self, payload: bytes) -> None:
        with self._lock:
            if not self._finished:
                self._writing = True
                _start(self._call, (cygrpc.SendMessageOperation(payload, 0),), self._on_written)

    def finish(self, error: SessionError | None = None) -> None:
        with self._lock:
            if self._finished:
                return
            self._finished = True
            if self._writing:
                self._status_after_write = _status(error)
            else:
                _start(self._call, (_status(error),), _ignore)

    def drain(self) -> None:
        self._tell(lambda listener: listener.on_drain())

    def _on_read(self, event: Any) -> None:
        payload = event.batch_operations[0].message()
        if payload is None:
            self._tell(lambda listener: listener.on_end())
        elif not self._finished:
            self._tell(lambda listener: listener.on_message(payload))

    def _on_written(self, event: Any) -> None:
        with self._lock:
            self._writing = False
            if self._status_after_write is not None:
                _start(self._call, (self._status_after_write,), _ignore)
        if event.success:
            self._tell(lambda listener: listener.on_written())

    def _on_close(self, event: Any) -> None:
        with self._lock:
            self._finished = True
        self._forget(self)
        self._tell(lambda listener: listener.on_closed())
        self._listener = None

    def _tell(self, tell: Callable[[StreamListener], None]) -> None:
        try:
            if (listener := self._listener) is not None:
                tell(listener)
        except Exception as error:
            self.finish(for_the_caller(error))


def _start(call: Any, operations: tuple[Any, ...], on_done: Callable[[Any], None]) -> None:
    if code := call.start_server_batch(operations, on_done):
        names = [type(operation).__name__ for operation in operations]
        logger.error("grpcio refused %s on a call: code %d", names, code)


def _refuse(call: Any, error: SessionError) -> None:
    _start(call, (cygrpc.SendInitialMetadataOperation(None, 0), _status(error)), _ignore)


def _status(error: SessionError | None) -> Any:
    code, text = (error.code.value, bounded_text(error.message)) if error else (0, "")
    return cygrpc.SendStatusFromServerOperation(trailers(error), code, text.encode(), 0)


def _ignore(event: Any) -> None:
    pass
