"""The way in for the steps of sequences: whose each is, its order, and the version that it keeps.

A first step is an ordinary request to the gateway, so it finds its version as any other does, a
candidate on trial included. The later ones go straight to the sequence that it started.
"""

import hashlib
import threading
from collections import OrderedDict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from time import monotonic
from typing import TypeAlias

from carpool_batching import (
    CancellationToken,
    CloseReason,
    Code,
    InvalidInput,
    Result,
    RunMetadata,
    SessionError,
)
from carpool_batching.core.errors import as_outcome
from carpool_batching.core.layout import Buffer
from carpool_batching.core.observer import Drop
from carpool_batching.core.replies import Opening
from carpool_batching.core.session import Step
from carpool_batching.core.task import Outcome
from carpool_batching.wrappers.sequences import ENDED, NOT_LIVE, LiveSequence, Started, is_over
from carpool_server.serving.following import HeaderOf, as_caller, the_caller
from carpool_server.serving.gateway import Gateway, Header, Request, Route
from carpool_server.serving.request_ids import RequestId
from carpool_server.serving.served import ServedVersion

MAX_ID_LENGTH = 128
# Of the steps that wait behind another of their own sequence, over all models.
_MAX_WAITING_STEPS = 2**16
_MAX_WAITING_BYTES = 512 * 2**20
_FATES_KEPT = 4096
_NO_RUN = RunMetadata(0.0, 0.0, 0.0, 0, 0, 0, CloseReason.UNBATCHED)

_Key: TypeAlias = tuple[str, int | str]


class StepRequest(CancellationToken):
    """Subclasses say what becomes of its outcome."""

    caller_header: HeaderOf
    only_closes = False
    """Whether it ends its sequence without a run."""

    def __init__(
        self, header: Header, buffers: Sequence[Buffer], deadline: float, request_id: RequestId
    ) -> None:
        super().__init__()
        assert header.step is not None
        self.header, self.step, self.buffers = header, header.step, buffers
        self.deadline, self.id = deadline, request_id
        self.nbytes = 0
        self._work: list[CancellationToken] | None = []

    def follow(self, work: CancellationToken) -> None:
        if (following := self._work) is not None:
            following.append(work)
            if self.cancelled:
                work.cancel()

    def unfollow(self) -> None:
        """The work's callback holds this request, so this breaks a cycle."""
        self._work = None

    def cancel(self) -> None:
        super().cancel()
        for work in self._work or ():
            work.cancel()

    def answer(self, outcome: Outcome, version: ServedVersion | None) -> None:
        """Called once, on any thread. There is no version if nothing ran."""
        raise NotImplementedError


@dataclass(slots=True, eq=False)
class _Line:
    """The steps under one id. Only whoever has set `is_busy` takes one, or starts it."""

    key: _Key
    owner: bytes
    waiting: deque[StepRequest] = field(default_factory=deque)
    is_busy: bool = True
    is_starting_step: bool = False
    live: LiveSequence | None = None
    version: ServedVersion | None = None
    route: Route | None = None
    is_evidence: bool = False
    """For a rollout: it was shared out, and has yet to fail, since one caller is one incident."""


class Sequences:
    def __init__(self, gateway: Gateway, has_tokens: bool = False) -> None:
        self._gateway = gateway
        self._has_tokens = has_tokens
        self._lock = threading.Lock()  # Guards the rest, and is never held while calling out.
        self._lines: dict[_Key, _Line] = {}
        self._fates: OrderedDict[_Key, str] = OrderedDict()
        self._waiting_steps = self._waiting_bytes = 0

    def submit(self, request: StepRequest, caller_header: HeaderOf = lambda _: "") -> None:
        """Sees to it that the request is answered. It never blocks."""
        key, owner = (request.header.model, request.step.id), request.step.owner
        if self._has_tokens and not owner:
            owner = _owner(caller_header)
            request.header = request.header._replace(step=request.step._replace(owner=owner))
        refusal, request.caller_header = None, caller_header
        with self._lock:
            line = self._lines.get(key)
            if line is None:
                line = self._lines[key] = _Line(key, owner)
            elif line.owner != owner:
                message = f"sequence {key[1]!r} was started with another token"
                refusal = SessionError(Code.PERMISSION_DENIED, message)
            elif line.is_busy:
                if not (refusal := self._wait(line, request)):
                    return
            else:
                line.is_busy = True
        if refusal:
            self._refuse(request, refusal)
        else:
            self._work_through(line, request)

    def _wait(self, line: _Line, request: StepRequest) -> SessionError | None:
        request.nbytes = sum(map(_size, request.buffers))
        is_full = self._waiting_bytes and self._waiting_bytes + request.nbytes > _MAX_WAITING_BYTES
        if is_full or self._waiting_steps >= _MAX_WAITING_STEPS:
            return Drop.QUEUE_FULL.error()
        self._waiting_steps += 1
        self._waiting_bytes += request.nbytes
        line.waiting.append(request)
        return None

    def _work_through(self, line: _Line, request: StepRequest | None) -> None:
        """A loop, since any number of steps in a row may be answered as soon as they start."""
        while request is not None:
            line.is_starting_step = True
            as_caller(request.caller_header, self._start, line, request)
            with self._lock:
                if line.is_starting_step:
                    line.is_starting_step = False
                    return
                request = self._next(line)

    def _next(self, line: _Line) -> StepRequest | None:
        if line.waiting:
            request = line.waiting.popleft()
            self._waiting_steps -= 1
            self._waiting_bytes -= request.nbytes
            return request
        line.is_busy = False
        if line.live is None:
            del self._lines[line.key]
        return None

    def _start(self, line: _Line, request: StepRequest) -> None:
        done, header = partial(self._done, line, request), request.header
        live, version = line.live, line.version
        try:
            if request.only_closes:
                if live:
                    live.end(ENDED)
                if not version:
                    raise is_over(request.step.id, self._fates.get(line.key, NOT_LIVE))
                done(Result((), (), (), _NO_RUN), version)
                return
            if request.cancelled:
                raise Drop.CANCELLED.error()
            if request.step.start:
                if live:
                    live.end(ENDED)
            elif live and version and header.version in (None, version.number):
                request.follow(self._later_step(line, live, version, request))
                return
            elif not live and (fate := self._fates.get(line.key)):
                raise self._counted(request, is_over(request.step.id, fate))
            # A model without sequences takes it as any request, and one with them needs `start`.
            submit = self._gateway.submit
            request.follow(submit(header, request.buffers, request.deadline, done, request.id))
        except SessionError as error:
            done(as_outcome(error), None)

    def _later_step(
        self, line: _Line, live: LiveSequence, version: ServedVersion, request: StepRequest
    ) -> Request:
        header, route = request.header, line.route
        try:
            if route is None or route.header != header:
                route = line.route = self._gateway.route_to(version, None, header)
            if route.session is not live.session:
                raise InvalidInput(f"sequence {live.id!r} was started on another signature")
            work = Request(route.plan, request.buffers, request.deadline, header.priority)
            work.route, work.started, work.id = route, monotonic(), request.id
            work.on_done = partial(self._done, line, request)
            if line.is_evidence and (share := self._gateway.registry.share_of(version)):
                work.route = route._replace(share=share)
            if self._gateway.followers:
                work.caller = the_caller(request.id)
            live.enqueue(work)
        except SessionError as error:
            version.meter(header.api, header.signature).failed(error.code)
            raise
        return work

    def _done(
        self, line: _Line, request: StepRequest, outcome: Outcome, version: ServedVersion | None
    ) -> None:
        if isinstance(outcome, Started):
            live, outcome = outcome.sequence, outcome.first
            line.live, line.version, line.route = live, version, None
            line.is_evidence = request.header.is_shared_out
            with self._lock:
                self._fates.pop(line.key, None)
            live.on_end = partial(self._ended, line, live)
            if live.fate:
                self._ended(line, live, live.fate)
        elif isinstance(outcome, SessionError) and outcome.code is not Code.INVALID_ARGUMENT:
            line.is_evidence = False
        request.unfollow()
        try:
            request.answer(outcome, version)
        finally:
            if isinstance(outcome, Opening):
                outcome.settled.add_done_callback(lambda _: self._move_on(line))
            else:
                self._move_on(line)

    def _move_on(self, line: _Line) -> None:
        with self._lock:
            was_starting, line.is_starting_step = line.is_starting_step, False
            following = None if was_starting else self._next(line)
        if following:
            self._work_through(line, following)
            self._gateway.wake()

    def _ended(self, line: _Line, live: LiveSequence, fate: str) -> None:
        with self._lock:
            if line.live is not live:
                return
            line.live = line.version = line.route = None
            self._fates[line.key] = fate
            self._fates.move_to_end(line.key)
            if len(self._fates) > _FATES_KEPT:
                self._fates.popitem(last=False)
            if not line.is_busy:
                del self._lines[line.key]

    def _refuse(self, request: StepRequest, error: SessionError) -> None:
        request.answer(self._counted(request, error), None)

    def _counted(self, request: StepRequest, error: SessionError) -> SessionError:
        header = request.header
        to = header.model, header.version, header.label, header.signature
        self._gateway.count_refusal(header.api, error, *to, request_id=request.id)
        return error


def checked_step(sequence_id: object, start: object, end: object) -> Step | None:
    """As in Triton, an id of 0 or an empty one means that there is no sequence."""
    is_number = type(sequence_id) is int and 0 <= sequence_id < 2**64
    if not (is_number or (isinstance(sequence_id, str) and len(sequence_id) <= MAX_ID_LENGTH)):
        raise InvalidInput(
            "sequence_id must be a whole number that is not negative, or text of at most "
            f"{MAX_ID_LENGTH} characters"
        )
    if not (isinstance(start, bool) and isinstance(end, bool)):
        raise InvalidInput("sequence_start and sequence_end must be true or false")
    assert isinstance(sequence_id, int | str)
    return Step(sequence_id, start, end) if sequence_id else None


def _owner(caller_header: HeaderOf) -> bytes:
    token = caller_header("authorization").partition(" ")[2].strip()
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _size(buffer: Buffer) -> int:
    return len(buffer) if isinstance(buffer, bytes | memoryview) else sum(map(len, buffer))
