"""How a version that has never answered comes to replace one that has, at no cost to a caller.

One request at a time goes to the candidate first. If that answers, it takes over. If it fails or is
slow, the request goes to the version that works, as all the others have meanwhile.
"""

import logging
import math
import threading
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic

from carpool_batching import (
    DEFAULT_OPTIONS,
    Code,
    Result,
    RunOptions,
    ScheduledSession,
    SessionError,
)
from carpool_batching.core.errors import as_outcome, raised_type
from carpool_batching.core.layout import Layout
from carpool_batching.core.task import CallbackTask, Outcome, Plan, Task
from carpool_server.serving.served import ServedVersion

logger = logging.getLogger(__name__)

MOST_FAILURES = 5
"""After failing this many requests that the working version answered, a candidate is given up."""
# A candidate gets this many times the working version's mean run, within these bounds, and never
# more than half of the time that the caller has.
_PATIENCE_IN_RUNS = 10
_LEAST_PATIENCE_SECONDS = 2.0


class Tryout:
    """`on_settled` is called, on any thread, when the candidate has answered or been given up."""

    def __init__(self, candidate: ServedVersion, on_settled: Callable[[], object]) -> None:
        self.candidate = candidate
        self.failure = ""
        """Why it was given up."""
        self._on_settled = on_settled
        self._failures = 0
        self._trying = threading.Lock()  # Held for as long as the candidate has a request.
        candidate.meters.on_first_answer = on_settled

    def session(
        self,
        working: ServedVersion,
        signature: str,
        is_stateful: Callable[[ServedVersion, str], bool],
        on_switch: Callable[[Task], object] = lambda _: None,
    ) -> ScheduledSession:
        """For requests of one layout. `on_switch` gets each task that the candidate answers."""
        has_state = partial(is_stateful, self.candidate, signature)
        return _TryingSession(self, working, signature, has_state, on_switch)

    def claim(self) -> bool:
        """If it is true, `release` must follow."""
        return not self.failure and self._trying.acquire(blocking=False)

    def release(self) -> None:
        self._trying.release()

    def failed(self, error: SessionError) -> None:
        """Takes the candidate's error for a request that the working version answered."""
        # A version may mean to take fewer inputs than the last, and a caller may have left.
        if error.code in (Code.INVALID_ARGUMENT, Code.CANCELLED) or self.failure:
            return
        self._failures += 1
        if self._failures == 1:
            name, number = self.candidate.name, self.candidate.number
            logger.warning(
                "Model %s version %d failed a request that the one before it answered: %.500r",
                *(name, number, error.message),
                exc_info=error.__cause__,
            )
        if self._failures >= MOST_FAILURES:
            # The message may quote a caller's input, so only the log has it.
            self.failure = (
                f"it never answered, and failed {self._failures} requests that the version before "
                f"it answered, the last with {raised_type(error) or error.code.name}"
            )
            self._on_settled()


class _TryingSession(ScheduledSession):
    """A request that only one of the two versions can take goes straight to that one."""

    def __init__(
        self,
        tryout: Tryout,
        working: ServedVersion,
        signature: str,
        has_state: Callable[[], bool],
        on_switch: Callable[[Task], object],
    ) -> None:
        self.tryout = tryout
        self.has_state = has_state
        self.on_switch = on_switch
        self.working = working
        self._signature = signature
        self._old: tuple[ScheduledSession, Plan] | None = None
        self._new: tuple[ScheduledSession, Plan] | None = None
        self.scheduler = next(iter(working.signatures.values())).session.scheduler

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        def way(version: ServedVersion) -> tuple[ScheduledSession, Plan]:
            session = version.signature(self._signature).session
            return session, session.prepare(layout, fetches, targets, options)

        try:
            self._new = way(self.tryout.candidate)
        except SessionError:
            self._new = None
        try:
            self._old = way(self.working)
        except SessionError:
            if self._new is None:
                raise
            return self._new[1]
        return self._old[1]

    def enqueue(self, task: Task) -> None:
        if self._old is None:
            assert self._new is not None, "a task is prepared before it is queued"
            self.on_switch(task)
            self._new[0].enqueue(task)
        elif self._new and self.tryout.claim():
            _Try(self, task, self._old, self._new).start()
        else:
            self._old[0].enqueue(task)

    def abort(self) -> None:
        """The two versions are aborted by their owner."""


class _Try:
    """One request: on the candidate, then on the working version unless that answers in time."""

    def __init__(
        self,
        session: _TryingSession,
        task: Task,
        old: tuple[ScheduledSession, Plan],
        new: tuple[ScheduledSession, Plan],
    ) -> None:
        self._session = session
        self._tryout = session.tryout
        self._task = task
        self._old, self._new = old, new
        self._is_stateful = session.has_state()
        # A pipeline's state is that of its models, which the working version calls too.
        self._may_repeat = not (self._is_stateful and self._tryout.candidate.settings.graph)
        self._timer: threading.Timer | None = None
        self._lock = threading.Lock()  # Guards the rest.
        self._is_decided = False
        self._candidate_error: SessionError | None = None
        self._working_answered = False

    def start(self) -> None:
        if not self._is_stateful:  # Or a slow run may yet apply its state.
            self._timer = threading.Timer(self._patience(), self._fall_back)
            self._timer.daemon = True
            self._timer.start()
        self._send(self._new, self._candidate_done)

    def _patience(self) -> float:
        runs = self._session.working.meters.compute_seconds.snapshot()
        usual = _PATIENCE_IN_RUNS * runs.sum / (runs.total or math.inf)
        return min(max(_LEAST_PATIENCE_SECONDS, usual), (self._task.deadline - monotonic()) / 2)

    def _send(self, way: tuple[ScheduledSession, Plan], on_done: Callable[[Outcome], None]) -> None:
        (session, plan), task = way, self._task
        copy = CallbackTask(plan, task.buffers, on_done, task.deadline, task.priority, task)
        try:
            session.enqueue(copy)
        except SessionError as error:
            copy.complete(as_outcome(error))
        session.scheduler.wake()

    def _decide(self) -> bool:
        """True for the one caller that gets to say which version answers."""
        with self._lock:
            was_decided, self._is_decided = self._is_decided, True
        return not was_decided

    def _candidate_done(self, outcome: Outcome) -> None:
        if self._timer:
            self._timer.cancel()
        self._tryout.release()
        if isinstance(outcome, Result) or not self._may_repeat:
            if self._decide():
                self._session.on_switch(self._task)
                self._task.complete(outcome)
            if isinstance(outcome, SessionError):
                self._tryout.failed(outcome)
        else:
            self._judge(error=outcome)
            self._fall_back()

    def _fall_back(self) -> None:
        if self._decide():
            self._send(self._old, self._working_done)

    def _working_done(self, outcome: Outcome) -> None:
        self._judge(answered=isinstance(outcome, Result))
        self._task.complete(outcome)

    def _judge(self, error: SessionError | None = None, answered: bool = False) -> None:
        """Either version may end first."""
        with self._lock:
            self._candidate_error = error = error or self._candidate_error
            self._working_answered = answered = answered or self._working_answered
        if error and answered:
            self._tryout.failed(error)
