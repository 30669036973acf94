"""Serves a stream of requests with the handler of the unary method, as a parallel map.

A request holds its place from when it starts until its answer is handed to the transport, and the
next message is read only when all of the last one have started. So a caller that sends too fast,
or reads too slowly, is held back by gRPC's flow control.

Requests start only inside the transport's callbacks or on its detour, after which the transport
wakes the scheduler. A pool thread only records an answer and writes it, which always leads to
`on_written`.
"""

import math
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeAlias

from carpool_batching import CancellationToken, Code, SessionError, Window
from carpool_batching.core.replies import Replies
from carpool_batching.core.task import Outcome
from carpool_batching.scheduling.alarms import ALARMS
from carpool_server.serving.answer_sizes import GUESSED_BYTES
from carpool_server.serving.gateway import Request, Route
from carpool_server.transports.calls import Call, Stream, StreamListener, UnaryHandler
from carpool_server.transports.detour import Detour, LeaveLane, leave_lane
from carpool_server.transports.errors import NO_MESSAGE, SHUTTING_DOWN, for_the_caller

MAX_PARALLEL_CALLS = 1024
# No more requests start while those running, the answers expected of them and the answers not yet
# written come to this much.
MAX_HELD_BYTES = 64 * 2**20
# What a stream may hold even while all together hold too much. Less than this is not counted.
OWN_BYTES = 2**19
# Clients pack messages up to half of this, so theirs are never refused for others' sake.
UNCOUNTED_MESSAGE_BYTES = 2**21
# Answers are packed up to this size, which is well within gRPC's default limit of 4 MiB.
MAX_PACKED_BYTES = 2**20
# A thousand requests that are each quick enough for the lane may be too slow together.
_SLICE_SECONDS = 0.05

# From what `Replies` gives to a whole message of the stream, or to nothing for an end.
EncodeReply: TypeAlias = Callable[[Outcome | None, bool], bytes]


class Unpacked(NamedTuple):
    """What one message holds. The last two count in a stream's first message only."""

    requests: Sequence[bytes]
    timeout_seconds: float = math.inf
    num_parallel_calls: int = MAX_PARALLEL_CALLS
    ordered: bool = True


@dataclass(frozen=True, kw_only=True)
class StreamFormat:
    """How a protocol wraps its unary messages for a stream. An index counts requests from 0."""

    unpack: Callable[[bytes], Unpacked]
    """If it raises `SessionError`, the stream ends with that once earlier requests are answered."""
    success: Callable[[int, bytes], bytes]
    """The message for an index and the handler's reply."""
    failure: Callable[[int, bytes, SessionError], bytes]
    """The message for an index, the request and its error. It must not raise."""
    packs: bool = False
    """Whether such messages, joined, are one message that holds them all."""
    single: bool = False
    """Whether a stream has one request, whose error is the stream's status."""
    strict_header: str = ""
    """A caller that sends this as `true` has any error end the stream, as its status."""


class _Ending(bytes):
    """Waits its turn as a message does, and then ends the stream with an error."""

    error: SessionError

    @classmethod
    def of(cls, error: SessionError) -> "_Ending":
        ending = cls(b"-")
        ending.error = error
        return ending


class RequestStream(StreamListener):
    """`partial(RequestStream, handler, format)` is a `StreamHandler`."""

    def __init__(self, handler: UnaryHandler, form: StreamFormat, stream: Stream) -> None:
        self._handler = handler
        self._format = form
        self._stream = stream
        header = form.strict_header and stream.header(form.strict_header)
        self._is_strict = form.single or header.lower() == "true"
        # Guards the rest. It is never held while the handler or the transport is called.
        self._lock = threading.Lock()
        self._window: Window[StreamedCall, bytes] = Window(0)
        self._first_message = True
        self._waiting: deque[bytes] = deque()  # What has not started of the latest message.
        self._deadline = math.inf  # Of that message's requests.
        self._running = self._held_bytes = 0
        self._expected_bytes = 0  # Of each answer. It rises at once, and falls slowly.
        self._guessed_for: set[str] = set()
        self._counted_work = self._counted_message = 0  # Its part of the budgets of all streams.
        self._queue_fits = MAX_PARALLEL_CALLS
        self._reading = True
        self._writing = False
        self._on_detour = False  # While it is set, the lane leaves the starting to the detour.
        self._ending = False
        self._status: SessionError | None = None
        self._next_answer: bytes | None = None  # Taken, but too large for the last message.
        self._followed: set[Replies] = set()
        # Their replies, at most one from each, with what asks for the next.
        self._replies: deque[tuple[bytes, Callable[[], object] | None]] = deque()

    def on_message(self, payload: bytes) -> None:
        if self._ending:
            return
        try:
            message = self._format.unpack(payload)
        except LeaveLane as leave:
            leave.detour.run(partial(self.on_message, payload), self._stream.finish, len(payload))
            return
        except SessionError as error:
            self._end(error)
            return
        with self._lock:
            if self._ending:
                return
            if self._first_message:
                self._first_message = False
                size = min(message.num_parallel_calls, MAX_PARALLEL_CALLS)
                self._window = Window(size, ordered=message.ordered)
            self._reading = False
            if len(payload) <= UNCOUNTED_MESSAGE_BYTES or self._has_room_for(len(payload)):
                self._waiting.extend(message.requests)
            self._ending |= self._format.single
            self._deadline = min(self._stream.deadline, time.monotonic() + message.timeout_seconds)
        self._start_waiting()

    def on_end(self) -> None:
        self._end(NO_MESSAGE if self._format.single else None)

    def on_written(self) -> None:
        with self._lock:
            self._writing = False
        self._write_ready()
        self._start_waiting()

    def on_drain(self) -> None:
        self._end(SHUTTING_DOWN)

    def on_closed(self) -> None:
        with self._lock:
            self._ending = True
            self._waiting.clear()
            running, followed = self._window.close(), list(self._followed)
            self._followed.clear()
            self._replies.clear()
            self._count()
        for replies in followed:
            replies.close()
        for call in running:
            if (work := call.work) is not None:
                work.cancel()

    def _end(self, status: SessionError | None) -> None:
        """Takes no more messages. The stream finishes when those that it has are answered."""
        with self._lock:
            if self._ending:
                return
            self._ending, self._status = True, status
        self._start_waiting()

    def _start_waiting(self) -> None:
        until = time.monotonic() + _SLICE_SECONDS
        while not self._on_detour and (call := self._admit()):
            try:
                if time.monotonic() > until:
                    leave_lane()
                self._start(call)
            except LeaveLane as leave:
                self._start_on_detour(leave.detour, call)
        with self._lock:
            wants_more = not (self._waiting or self._reading or self._ending)
            self._reading |= wants_more
            if self._ending and not self._waiting:
                self._window.end()
        if wants_more:
            self._stream.read()
        elif self._ending:
            self._write_ready()

    def _start_on_detour(self, detour: Detour, first: "StreamedCall") -> None:
        """After each slice of time it joins the detour's queue again, behind other callers."""

        def start_some() -> None:
            if self._window.closed:
                return
            until = time.monotonic() + _SLICE_SECONDS
            self._start(first)
            while call := self._admit():
                if time.monotonic() > until:
                    self._start_on_detour(detour, call)
                    return
                self._start(call)
            self._on_detour = False
            self._start_waiting()

        self._on_detour = True
        detour.run(start_some, self._stream.finish, len(first.request))

    def _start(self, call: "StreamedCall") -> None:
        try:
            call.work = work = self._handler(call, call.request)
        except LeaveLane:
            raise
        except Exception as error:
            call.fail(for_the_caller(error))
            return
        if isinstance(work, Request):
            self._expect(work.route)
            # Or a stream of requests with many rows would overflow the queue by itself.
            self._queue_fits = work.plan.options.max_queued_rows // work.rows or 1
        if work is not None and self._window.closed:
            work.cancel()

    def _expect(self, route: Route) -> None:
        size = route.answer_bytes
        if size is None and route.version.name not in self._guessed_for:
            self._guessed_for.add(route.version.name)
            size = GUESSED_BYTES
        if size and size > self._expected_bytes:
            with self._lock:
                self._expected_bytes = max(size, self._expected_bytes)

    def _has_room_for(self, message_bytes: int) -> bool:
        """Under the lock. If there is none, the stream ends after the answers to earlier ones."""
        budget = self._stream.budgets.messages
        budget.add(message_bytes)
        self._counted_message += message_bytes
        if budget.is_exceeded:
            text = f"streams hold {budget.most} bytes of messages, the server's max_bytes_in_flight"
            self._ending, self._status = True, SessionError(Code.UNAVAILABLE, text)
        return not self._ending

    def _count(self) -> int:
        """Under the lock. Brings the budgets up to date, and returns the bytes of its work."""
        if self._counted_message and not self._waiting:
            self._stream.budgets.messages.add(-self._counted_message)
            self._counted_message = 0
        size = self._held_bytes + self._running * self._expected_bytes
        counted = size if size >= OWN_BYTES and not self._window.closed else 0
        if counted != self._counted_work:
            self._stream.budgets.work.add(counted - self._counted_work)
            self._counted_work = counted
        return size

    def _admit(self) -> "StreamedCall | None":
        with self._lock:
            size = self._count()
            full = size >= MAX_HELD_BYTES or self._running >= self._queue_fits
            if full or not (self._waiting and self._window.room):
                return None
            if size >= OWN_BYTES and self._stream.budgets.work.is_exceeded:
                return None
            call = StreamedCall(self, self._waiting.popleft(), self._deadline)
            call.index = self._window.add(call)
            self._running += 1
            self._held_bytes += len(call.request)
            return call

    def _answer(self, call: "StreamedCall", answer: bytes) -> None:
        # The task's callback holds the call, so this breaks a cycle.
        call.work = None
        with self._lock:
            self._window.complete(call.index, answer)
            self._running -= 1
            expected = self._expected_bytes
            self._expected_bytes = max(len(answer), expected - expected // 8)
            self._held_bytes += len(answer) - len(call.request)
            if self._writing:
                return
        self._write_ready()

    def _write_ready(self) -> None:
        with self._lock:
            if self._writing or self._window.closed:
                return
            answers, ask_again = self._take_message(), None
            if self._replies and not answers:
                reply, ask_again = self._replies.popleft()
                answers = [reply]
            self._writing = bool(answers)
            finished = self._window.finished and not self._followed
        if answers and isinstance(answers[0], _Ending):
            self._stream.finish(answers[0].error)
            self.on_closed()
        elif answers:
            self._stream.write(b"".join(answers))
            if ask_again:
                ask_again()
        elif finished:
            self._stream.finish(self._status)

    def _take_message(self) -> list[bytes]:
        window, answers, size = self._window, list[bytes](), 0
        while self._next_answer is not None or window.ready:
            answer = window.take() if self._next_answer is None else self._next_answer
            if answers and not (self._format.packs and size + len(answer) <= MAX_PACKED_BYTES):
                self._next_answer = answer
                break
            self._next_answer = None
            answers.append(answer)
            size += len(answer)
            if not size:  # The place of a request that has replies of its own.
                answers.clear()
        self._held_bytes -= size
        return answers

    def _follow(
        self, call: "StreamedCall", replies: Replies, encode: EncodeReply, wake: Callable[[], None]
    ) -> None:
        """The request gives up its place, so that its replies interleave with all others."""
        with self._lock:
            if is_open := not self._window.closed:
                self._followed.add(replies)
        self._answer(call, b"")
        if is_open:
            self._ask(replies, encode)
            # No write need follow, so nothing else would start what waits for its place.
            if self._waiting:
                ALARMS.set(0, partial(self._start_and_wake, wake))
        else:
            replies.close()

    def _start_and_wake(self, wake: Callable[[], None]) -> None:
        self._start_waiting()
        wake()

    def _ask(self, replies: Replies, encode: EncodeReply) -> None:
        replies.next(partial(self._on_reply, replies, encode))

    def _on_reply(
        self, replies: Replies, encode: EncodeReply, outcome: Outcome | None, is_last: bool
    ) -> None:
        try:
            message = encode(outcome, is_last)
        except Exception as error:
            replies.close()
            outcome, is_last = for_the_caller(error), True
            message = encode(outcome, is_last)
        if self._is_strict and isinstance(outcome, SessionError):
            message = _Ending.of(outcome)
        with self._lock:
            if message and not self._window.closed:
                again = None if is_last else partial(self._ask, replies, encode)
                self._replies.append((message, again))
            if is_last:
                self._followed.discard(replies)
        self._write_ready()


class StreamedCall(Call):
    """One request of a stream, which its handler takes for a call of its own."""

    __slots__ = ("_owner", "deadline", "index", "request", "work")

    index: int

    def __init__(self, owner: RequestStream, request: bytes, deadline: float) -> None:
        self._owner = owner
        self.request = request
        self.deadline = deadline
        self.work: CancellationToken | None = None

    def header(self, name: str) -> str:
        return self._owner._stream.header(name)

    def reply(self, payload: bytes) -> None:
        self._owner._answer(self, self._owner._format.success(self.index, payload))

    def follow(self, replies: Replies, encode: EncodeReply, wake: Callable[[], None]) -> None:
        """Answers with any number of messages."""
        self._owner._follow(self, replies, encode, wake)

    def fail(self, error: SessionError) -> None:
        owner = self._owner
        if owner._is_strict:
            owner._answer(self, _Ending.of(error))
            return
        if owner._window.closed:
            owner._answer(self, b"")  # Nobody will read it.
            return
        try:
            answer = owner._format.failure(self.index, self.request, error)
        except LeaveLane as leave:  # It reads the request again, for its id.
            leave.detour.run(partial(self.fail, error), owner._stream.finish, len(self.request))
        else:
            owner._answer(self, answer)
