"""Merges requests only while the evidence says that it may, and takes evidence from real ones."""

import logging
import random
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from carpool_batching.core.bundle import Bundle
from carpool_batching.core.errors import Code, SessionClosed, SessionError
from carpool_batching.core.layout import Buffer, Layout, flatten, unflatten
from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.result import Result
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Session, Tensors
from carpool_batching.core.task import Plan, Task
from carpool_batching.safety.check import check_batch_safety
from carpool_batching.safety.comparison import Comparison
from carpool_batching.safety.extremes import Extremes
from carpool_batching.safety.verdict import Finding, Verdict
from carpool_batching.scheduling.isolation import Outcomes
from carpool_batching.wrappers.batching import BatchingSession
from carpool_batching.wrappers.queued import QueuedSession
from carpool_batching.wrappers.sharing import WithShared

logger = logging.getLogger(__name__)

# A member of a batch costs no more alone than the batch did, so this is 0.5% of the compute.
RUNS_PER_SPOT_CHECK = 200
# A cheap model's check costs more to arrange than to run, so time bounds their number too.
_SECONDS_PER_SPOT_CHECK = 0.1
# The first batches of real rows are the likeliest to show something new.
_EARLY_SPOT_CHECKS = (1, 4, 16, 64)
# The evidence is this many answered requests, or as many as reach this size.
EVIDENCE_REQUESTS = 32
_EVIDENCE_BYTES = 32 * 2**20
_MOST_REQUESTS_BETWEEN_TRIES = 4096
_MEMBERS_JUDGED = 8

_Request: TypeAlias = tuple[Layout, Sequence[Buffer]]


class CheckedSession(BatchingSession):
    """For a session whose runs have no effects, and which can take one more of them at any time.

    `verdict` is what is known so far. While it is unverified, each request runs alone and whole
    unless the session is `trusted`, and the first that are answered are checked as samples. While
    requests are merged, one of them is now and then run again alone. A fault ends merging for good.

    The checks run one at a time on a thread of their own, after the callers have their answers, so
    neither a request's buffers nor its result's may ever change.
    """

    def __init__(
        self,
        session: Session,
        options: BatchingOptions,
        *,
        verdict: Verdict,
        trusted: bool = False,
        precision: str = "float64",
        extremes: Extremes = Extremes.ALL,
        **queueing: Any,
    ) -> None:
        super().__init__(session, options, **queueing)
        self.verdict = verdict
        self.on_verdict: Callable[[Verdict], object] = _ignore
        """Gets each new verdict, on the thread that reached it."""
        self.spot_checks = 0
        self._trusted = trusted
        self.merging = self._may_merge()
        # A request whose inputs disagree on rows must not be served at first and refused later,
        # nor refused if the model itself gives their rows different names.
        inputs = session.spec.inputs.values() if session.spec else ()
        row_names = {x.dim_names[0] for x in inputs if x.has_rows} - {None}
        self._refuses_misfits = self.merging and len(row_names) < 2
        self._options = options
        self._precision = precision
        self._extremes = extremes
        self._until_closed = _UntilClosed(session)
        self._random = random.Random(0)
        # Held from when a run is looked at until the check that it starts has ended. A run that
        # finds it held is passed over. It guards the rest.
        self._busy = threading.Lock()
        self._evidence: list[Tensors] = []
        self._evidence_bytes = self._to_pass_over = self._patience = 0
        self._merged_runs = 0
        self._next_run, self._next_time = RUNS_PER_SPOT_CHECK, 0.0
        self._runner.after_answers = self._look_at

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        try:
            return super().prepare(layout, fetches, targets, options)
        except SessionError:
            if self._refuses_misfits and self.merging:
                raise
        return QueuedSession.prepare(self, layout, fetches, targets, options)

    def enqueue(self, task: Task) -> None:
        if not self.merging and (alone := task.plan.alone):
            task.replan(alone)
        super().enqueue(task)

    def enqueue_bundle(self, bundle: Bundle) -> None:
        if not self.merging and (alone := bundle.member_plan.alone):
            bundle.replan(alone)
        super().enqueue_bundle(bundle)

    def close(self) -> None:
        self._until_closed.closed = True
        self._dispatcher.close()
        with self._busy:
            self._runner.after_answers, self.on_verdict, self._evidence = None, _ignore, []
        super().close()

    def wait_for_check(self) -> None:
        """Returns when no check is under way."""
        with self._busy:
            return

    def _may_merge(self) -> bool:
        has_evidence = self.verdict.finding is not Finding.UNVERIFIED
        return not self.verdict.unsafe and (has_evidence or self._trusted)

    def _look_at(self, answered: Outcomes) -> None:
        """Called on a pool thread, before the callers have their answers."""
        if self.verdict.unsafe or not self._busy.acquire(blocking=False):
            return
        check = self._spot_check_due(answered)
        if check is None and self.verdict.finding is Finding.UNVERIFIED:
            check = self._first_check_due(answered)
        if check is None:
            self._busy.release()
            return
        thread = threading.Thread(
            target=self._work, args=(check,), name="carpool-check", daemon=True
        )
        try:
            thread.start()
        except RuntimeError:  # The system has no thread to spare. A later run is checked instead.
            self._busy.release()

    def _work(self, check: Callable[[], Verdict | None]) -> None:
        try:
            if (verdict := check()) and not self._until_closed.closed:
                self.verdict = verdict
                self.merging = self._may_merge()
                self.on_verdict(verdict)
        except Exception:
            logger.exception("The batch-safety check raised")
        finally:
            self._busy.release()

    def _first_check_due(self, answered: Outcomes) -> Callable[[], Verdict | None] | None:
        if self._to_pass_over > 0:
            self._to_pass_over -= len(answered)
            return None
        for task, _ in answered[:EVIDENCE_REQUESTS]:
            self._evidence.append({**unflatten(task.plan.layout, task.buffers), **task.plan.shared})
            self._evidence_bytes += task.nbytes
        count = len(self._evidence)
        if count < EVIDENCE_REQUESTS and (count < 2 or self._evidence_bytes < _EVIDENCE_BYTES):
            return None
        evidence, self._evidence, self._evidence_bytes = self._evidence, [], 0
        # Should these settle nothing, as when they are all alike, the next try comes later.
        self._to_pass_over = self._patience
        self._patience = min(2 * self._patience + count, _MOST_REQUESTS_BETWEEN_TRIES)
        return partial(self._first_check, evidence)

    def _first_check(self, evidence: Sequence[Tensors]) -> Verdict | None:
        samples = [request for request in evidence if self._could_merge(flatten(request)[0])]
        verdict = check_batch_safety(
            self._until_closed,
            self._options,
            samples=samples,
            precision=self._precision,
            extremes=self._extremes,
        )
        # The reason why it is unverified may quote a caller's input, so nobody else is shown it.
        if verdict.finding is Finding.UNVERIFIED:
            return None
        return replace(verdict, reason=verdict.reason.replace("samples get", "real requests get"))

    def _could_merge(self, layout: Layout) -> bool:
        try:
            return super().prepare(layout).alone is not None
        except SessionError:
            return False

    def _spot_check_due(self, answered: Outcomes) -> Callable[[], Verdict | None] | None:
        first = answered[0][0].plan
        if not first.merges or (len(answered) == 1 and first.rows < 2) or not first.rows:
            return None
        self._merged_runs = runs = self._merged_runs + 1
        if runs not in _EARLY_SPOT_CHECKS:
            if runs < self._next_run or (now := self.scheduler.clock()) < self._next_time:
                return None
            self._next_run, self._next_time = runs, now + _SECONDS_PER_SPOT_CHECK
        place = self._random.randrange(len(answered))
        answer = answered[place][1]
        assert isinstance(answer, Result)
        batch = [(task.plan.layout, task.buffers) for task, _ in answered]
        return partial(self._spot_check, batch, place, answer, first.shared)

    def _spot_check(
        self, batch: Sequence[_Request], place: int, answer: Result, shared: Tensors
    ) -> Verdict | None:
        steady = [name for name in answer if name not in self.verdict.unsteady]
        if not steady:
            self._next_run = self._merged_runs + RUNS_PER_SPOT_CHECK
            return None
        session = WithShared(self._until_closed, shared) if shared else self._until_closed
        comparison = Comparison(
            session, self._options, self._precision, fetches=steady, recurring=True
        )
        try:
            return self._fault(comparison, batch, place, answer)
        except SessionError as error:
            if error.code not in (Code.INVALID_ARGUMENT, Code.FAILED_PRECONDITION):
                return None
            return Verdict(Finding.LEAKS, "a row that was answered in a batch is refused alone")
        finally:
            self.spot_checks += 1
            if self._merged_runs >= RUNS_PER_SPOT_CHECK or comparison.runs > 1:
                self._next_run = self._merged_runs + RUNS_PER_SPOT_CHECK * comparison.runs

    def _fault(
        self, comparison: Comparison, batch: Sequence[_Request], place: int, answer: Result
    ) -> Verdict | None:
        own: Tensors = unflatten(*batch[place])
        if len(batch) == 1:  # One request's rows, or a piece's, say as much about each other.
            rest = {name: x[:-1] for name, x in own.items()}
            own = {name: x[-1:] for name, x in own.items()}
            last = flatten({name: x[-1:] for name, x in answer.items()})
            answer = Result(*last, answer.names, answer.metadata)
        if not comparison.differing(own, answer):
            return None
        requests: list[Tensors] = [unflatten(*request) for request in batch]
        if len(batch) == 1:
            requests, place = [rest, own], 1
        requests[place] = own
        others = self._random.sample(range(len(requests)), min(len(requests), _MEMBERS_JUDGED))
        return comparison.fault(requests, list(dict.fromkeys([place, *others])))


def _ignore(verdict: Verdict) -> None:
    pass


class _UntilClosed(Session):
    """Cuts a check short, so that closing waits for one run at most."""

    def __init__(self, session: Session) -> None:
        self.spec = session.spec
        self.shares_memory = session.shares_memory
        self.closed = False
        self._session = session

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        if self.closed:
            raise SessionClosed
        return self._session.run(feeds, fetches, targets, options)
