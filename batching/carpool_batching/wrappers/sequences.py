"""Keeps the state of sequences between their steps.

A step goes to the wrapped queue as an ordinary request, with the state among its inputs. So the
steps of different sequences are merged, and a failed batch is split, like any others. The state is
stored only when a step has succeeded.

A sequence's first step is enqueued here, and is answered with `Started`. Later ones are given to
the `LiveSequence` in that, one at a time.
"""

import itertools
import math
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from typing import NamedTuple

from carpool_batching.core.errors import Code, InvalidInput, SessionClosed, SessionError, as_outcome
from carpool_batching.core.layout import Layout
from carpool_batching.core.observer import Drop
from carpool_batching.core.replies import Opening
from carpool_batching.core.result import Result
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Step
from carpool_batching.core.spec import SessionSpec
from carpool_batching.core.task import CallbackTask, Outcome, Plan, Task
from carpool_batching.scheduling.alarms import ALARMS
from carpool_batching.scheduling.runner import reason_to_drop
from carpool_batching.scheduling.scheduled import ScheduledSession
from carpool_batching.wrappers.queued import checked_plan
from carpool_batching.wrappers.sequence_state import Fed, Feeding, SequenceOptions, size_of

ENDED, LOST = "has ended", "lost its worker process, and its state with it"
NOT_LIVE = "is not live: it was never started, has ended or expired, or is on another server"


class Home(NamedTuple):
    """A queue on which a sequence stays."""

    queue: ScheduledSession
    losses: Callable[[], int] = lambda: 0
    """How many times the state that the model itself keeps has been lost."""
    forget: Callable[[int | str], object] = lambda _: None
    """Tells the model that a sequence is over. It must not block."""


class Started(Result):
    """Whoever is completed with it must set `sequence.on_end` before returning, or that ends."""

    __slots__ = ("first", "sequence")

    def __init__(self, first: Result, sequence: "LiveSequence") -> None:
        super().__init__(first.layout, first.buffers, first.names, first.metadata)
        self.first, self.sequence = first, sequence


class SequenceSession(ScheduledSession):
    spec: SessionSpec

    def __init__(self, homes: Sequence[Home], options: SequenceOptions) -> None:
        inner = homes[0].queue
        assert inner.spec is not None, "state is fed by the spec"
        self.options = options
        self.feeding = Feeding(inner.spec, options)
        self.spec = self.feeding.outer_spec
        self.scheduler = inner.scheduler
        self.homes = homes
        self.inner_plan = lru_cache(maxsize=1024)(self._inner_plan)
        # Guards the rest, and each sequence's own fields. It is never held while calling out.
        self.changed = threading.Condition(threading.Lock())
        self.state_bytes = 0
        self._live: set[LiveSequence] = set()
        self._slots: list[set[int]] = [set() for _ in homes]
        self._waiting: dict[LiveSequence, Task] = {}
        self._closing = False

    def inner(self) -> Sequence[ScheduledSession]:
        return [home.queue for home in self.homes]

    def live_sequences(self) -> int:
        """With those that wait for a slot."""
        return len(self._live)

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        if options.step is None:
            raise no_step()
        plan = checked_plan(self.spec, layout, fetches, targets, options)
        for name, _, shape in plan.layout if self.feeding.one_row else ():
            if self.spec.inputs[name].has_rows and shape[:1] != (1,):
                raise InvalidInput(
                    f"input {name!r} has shape {list(shape)}, but a step of a sequence must "
                    "specify batch-size 1"
                )
        return replace(plan, asked=options)

    def enqueue(self, task: Task) -> None:
        """Starts a sequence."""
        if not (step := _step(task)).start:
            raise is_over(step.id, NOT_LIVE)
        sequence = LiveSequence(self, step.id)
        with self.changed:
            if self._closing:
                raise SessionClosed
            if len(self._live) >= self.options.max_sequences:
                raise _full(f"{len(self._live)} sequences", "max_sequences")
            self.resize(sequence, self.feeding.first_state)
            self._live.add(sequence)
            if not (is_placed := self._place(sequence)):
                self._waiting[sequence] = task
        if is_placed:
            sequence.begin(task)
            return
        task.on_cancel(partial(self._give_up, sequence, Drop.CANCELLED))
        if task.deadline < math.inf:
            left = task.deadline - self.scheduler.clock()
            sequence.alarm = ALARMS.set(left, partial(self._give_up, sequence, Drop.EXPIRED))

    def abort(self) -> None:
        with self.changed:
            self._closing, live = True, list(self._live)
        for sequence in live:
            self._give_up(sequence, Drop.ABORTED)
        for sequence in live:
            sequence.end("was ended, because its model was stopped")
        for home in self.homes:
            home.queue.abort()

    def close(self) -> None:
        """Starts no more sequences, and waits for the live ones to end or expire."""
        with self.changed:
            self._closing = True
            self.changed.wait_for(lambda: not self._live)
        for home in self.homes:
            home.queue.close()
        self.inner_plan.cache_clear()

    def resize(self, sequence: "LiveSequence", state: Fed) -> None:
        """Gives it a new state, with the lock held, or raises why not."""
        growth = size_of(state) - sequence.nbytes
        if growth > 0 and self.state_bytes + growth > self.options.max_state_bytes:
            raise _full(f"{self.state_bytes} bytes of state", "max_state_bytes")
        self.state_bytes += growth
        sequence.state, sequence.nbytes = state, sequence.nbytes + growth

    def remove(self, sequence: "LiveSequence") -> None:
        """Frees what an ended sequence had, and gives its slot to the one that waited longest."""
        with self.changed:
            self.resize(sequence, [])
            self._live.discard(sequence)
            self._slots[sequence.place].discard(sequence.slot)
            heir = next(iter(self._waiting), None)
            task = self._waiting.pop(heir) if heir and self._place(heir) else None
            self.changed.notify_all()
        if heir and task:
            try:
                heir.begin(task)
            except SessionError as error:
                task.complete(as_outcome(error))
            self.scheduler.wake()

    def _place(self, sequence: "LiveSequence") -> bool:
        taken = min(self._slots, key=len)
        if len(taken) >= (self.options.slots or math.inf):
            return False
        numbers = itertools.count() if self.options.slots else [id(sequence)]
        sequence.place = next(place for place, each in enumerate(self._slots) if each is taken)
        sequence.slot = next(slot for slot in numbers if slot not in taken)
        taken.add(sequence.slot)
        return True

    def _give_up(self, sequence: "LiveSequence", reason: Drop) -> None:
        with self.changed:
            task = self._waiting.pop(sequence, None)
        if task:
            sequence.end(ENDED)
            task.complete(reason.error())

    def _inner_plan(
        self, place: int, layout: Layout, fetches: tuple[str, ...], parameters: str, streamed: bool
    ) -> Plan:
        options = RunOptions(caller_parameters=parameters, streamed=streamed)
        return self.homes[place].queue.prepare(layout, self.feeding.fetches(fetches), (), options)


class LiveSequence:
    def __init__(self, session: SequenceSession, sequence_id: int | str) -> None:
        self.session = session
        self.id = sequence_id
        self.on_end: Callable[[str], object] | None = None
        self.fate = ""
        """Why it is over, in words that follow its name."""
        self.state: Fed = []
        self.nbytes, self.place, self.slot, self.alarm = 0, 0, -1, -1
        self._losses: int | None = None  # Of its home, once its first step has been answered.
        self._idle_since = math.inf

    def begin(self, task: Task) -> None:
        ALARMS.clear(self.alarm)
        try:
            self.enqueue(task)
        except SessionError:
            self.end(ENDED)
            raise

    def enqueue(self, task: Task) -> None:
        """As a session's. The last step must have been completed, and an `Opening` settled."""
        session, home, step = self.session, self.session.homes[self.place], _step(task)
        if self._losses not in (None, home.losses()):
            self.end(LOST)
        with session.changed:
            if self.fate:
                raise is_over(self.id, self.fate)
            self._idle_since, state = math.inf, self.state
        try:
            home.queue.enqueue(self._inner_task(task, step, state))
        except SessionError:
            self._idle_since = session.scheduler.clock()
            raise

    def end(self, fate: str) -> None:
        """Repeating it is harmless."""
        with self.session.changed:
            if self.fate:
                return
            self.fate, on_end, self.on_end = fate, self.on_end, None
        ALARMS.clear(self.alarm)
        if self._losses is not None:
            with suppress(SessionError):
                self.session.homes[self.place].forget(self.id)
        self.session.remove(self)
        if on_end:
            on_end(fate)

    def _inner_task(self, task: Task, step: Step, state: Fed) -> Task:
        session, outer = self.session, task.plan
        given = zip(outer.layout, task.buffers, strict=True)
        fed = sorted([*given, *state, *session.feeding.controls(step)], key=_name)
        layout, buffers = zip(*fed, strict=True) if fed else ((), ())
        asked = outer.asked or DEFAULT_OPTIONS
        plan = session.inner_plan(
            self.place, layout, outer.fetches, asked.caller_parameters, asked.streamed
        )
        if session.spec.takes_sequence_id:
            told = {"sequence_id": step.id, "sequence_start": step.start, "sequence_end": step.end}
            slot = {"sequence_slot": self.slot} if session.options.slots else {}
            plan = replace(plan, parameters={**plan.parameters, **told, **slot})
        done = partial(self._step_done, task, step)
        return CallbackTask(plan, buffers, done, task.deadline, task.priority, task)

    def _step_done(self, task: Task, step: Step, outcome: Outcome) -> None:
        losses, is_first = self.session.homes[self.place].losses(), self._losses is None
        if isinstance(outcome, Result) and is_first:
            self._losses = losses
        elif self._losses not in (None, losses):
            self.end(LOST)
            lost = is_over(self.id, LOST)
            if isinstance(outcome, SessionError) and "worker process" in outcome.message:
                lost = SessionError(outcome.code, f"{outcome.message}; {lost.message}")
            outcome = lost
        if isinstance(outcome, Result) and self.state:
            outcome = self._stored(task, outcome)
        is_last = step.end or (is_first and not isinstance(outcome, Result))
        if isinstance(outcome, Opening):  # The step lasts while the model is making its replies.
            replied, outcome.settled = outcome.settled, Future()
            replied.add_done_callback(partial(self._step_settled, is_last, outcome.settled))
        else:
            self._rest(is_last)
        if is_last or not is_first:
            task.complete(outcome)
            return
        assert isinstance(outcome, Result)
        self._expire_if_idle()
        task.complete(Started(outcome, self))
        if self.on_end is None:
            self.end(ENDED)

    def _step_settled(self, is_last: bool, settled: Future[None], _: object) -> None:
        self._rest(is_last)
        settled.set_result(None)

    def _rest(self, is_last: bool) -> None:
        self._idle_since = self.session.scheduler.clock()
        if is_last:
            self.end(ENDED)

    def _stored(self, task: Task, result: Result) -> Outcome:
        """A caller that has given up is told of a failure, so its step must leave no trace."""
        session = self.session
        if isinstance(result, Opening):
            return SessionError(Code.INTERNAL, "a model that streams cannot be fed state")
        if reason := reason_to_drop(task, session.scheduler.clock()):
            return reason.error()
        try:
            state = session.feeding.next_state(result)
            with session.changed:
                if not self.fate:
                    session.resize(self, state)
        except SessionError as error:
            return as_outcome(error)
        return result.only(task.plan.fetches).annotated(result.parameters)

    def _expire_if_idle(self) -> None:
        patience = self.session.options.idle_timeout_s
        left = self._idle_since + patience - self.session.scheduler.clock()
        if left <= 0:
            self.end(f"expired after {patience:g} s without a step")
        elif not self.fate:
            self.alarm = ALARMS.set(min(left, patience), self._expire_if_idle)


def no_step() -> SessionError:
    return InvalidInput(
        "this model keeps state between the steps of a sequence, so a request must specify a "
        "non-zero or non-empty correlation ID: use `client.sequence`, or the parameter sequence_id"
    )


def is_over(sequence_id: int | str, fate: str) -> SessionError:
    return InvalidInput(
        f"sequence {sequence_id!r} {fate}; to begin anew, a request must specify the START flag "
        "on the first request of the sequence"
    )


def _full(holding: str, limit: str) -> SessionError:
    message = f"the model holds {holding}, and sequence.{limit} allows no more"
    return SessionError(Code.UNAVAILABLE, message)


def _step(task: Task) -> Step:
    step = (task.plan.asked or DEFAULT_OPTIONS).step
    assert step, "a step is prepared before it is queued"
    return step


def _name(fed: tuple[Sequence[object], object]) -> str:
    return str(fed[0][0])
