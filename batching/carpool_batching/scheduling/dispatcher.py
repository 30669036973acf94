"""Takes one session's tasks in, offers them to a scheduler as batches, and completes them.

It is the `Schedulable` of a session, and keeps its backlog behind the scheduler's lock.

`_unfinished` counts the callers that were accepted and whose callbacks have not yet returned, so
that `close` returns only when every caller has been answered.
"""

import logging
import math
import threading
from collections.abc import Iterable, Sequence

from carpool_batching.core.bundle import Bundle
from carpool_batching.core.errors import SessionClosed
from carpool_batching.core.observer import Drop, Observer
from carpool_batching.core.options import PoolOptions
from carpool_batching.core.result import CloseReason
from carpool_batching.core.task import Outcome, Task
from carpool_batching.policy import Batch, CostPoint, LearnedPolicy
from carpool_batching.scheduling.alarms import ALARMS
from carpool_batching.scheduling.backlog import Backlog, Dropped
from carpool_batching.scheduling.isolation import Outcomes
from carpool_batching.scheduling.runner import Runner, reason_to_drop
from carpool_batching.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)


class Dispatcher:
    def __init__(
        self,
        scheduler: Scheduler,
        backlog: Backlog,
        runner: Runner,
        observer: Observer,
        queue_timeout_ms: float | None = None,
    ) -> None:
        self._patience = (queue_timeout_ms or 0) / 1000
        self._alarm: int | None = None
        self._runner = runner
        self.instances = backlog.instances
        self._scheduler = scheduler
        self._lock = scheduler.lock
        self._backlog = backlog
        self._observer = observer
        self._unfinished = 0
        self._all_finished = threading.Condition(self._lock)
        self._aborted = False
        # The threads that are inside this session's callbacks. Each adds and removes itself.
        self._delivering: list[int] = []

    def add(self, task: Task) -> None:
        """Queues a task from outside, or raises why not. It does not wake a thread."""
        task.holder = self
        with self._lock:
            now = self._scheduler.clock()
            refusal = self._refusal(task, now)
            if refusal is None:
                self._queue(task, now)
                return
        raise self._refuse(refusal)

    def add_bundle(self, bundle: Bundle) -> None:
        """Like `add`, but members are told of their refusal. It raises only `SessionClosed`."""
        refused: Dropped = []
        with self._lock:
            if self._backlog.draining:
                raise SessionClosed
            bundle.holder, count, pool = self, bundle.count, bundle.plan.pool
            self._backlog.add_members(bundle, self._scheduler.clock(), refused)
            if accepted := count - sum([task.count for task, _ in refused]):
                self._unfinished += accepted
                self._scheduler.expect(self, pool)
                if self._patience:
                    self._look_again(self._patience)
        for members, reason in refused:
            assert isinstance(members, Bundle)
            members.holder = None
            for _ in range(members.count):
                self._observer.on_drop(reason)
            members.refuse(reason.error())

    def unbundle(self, task: Task) -> Sequence[Task]:
        with self._lock:
            return self._backlog.unbundle(task)

    def hold(self, task: Task) -> None:
        """Accepts a task that will be queued in pieces, or raises why not."""
        with self._lock:
            refusal = self._refusal(task, self._scheduler.clock())
            if refusal is None:
                self._backlog.hold(task)
                self._unfinished += 1
                return
        raise self._refuse(refusal)

    def add_piece(self, piece: Task) -> None:
        """Queues part of a held task, whatever the limits, and even while closing."""
        piece.holder = self
        with self._lock:
            if not (piece.cancelled or self._aborted):
                self._queue(piece, self._scheduler.clock())
                return
        raise (Drop.CANCELLED if piece.cancelled else Drop.ABORTED).error()

    def release(self, task: Task, outcome: Outcome) -> None:
        """Completes a held task."""
        with self._lock:
            self._backlog.release(task)
        self.deliver([(task, outcome)])

    def drop_held(self, task: Task, reason: Drop) -> None:
        self._observer.on_drop(reason)
        self.release(task, reason.error())

    def run_in_line(self, task: Task) -> None:
        """Runs a task alone on this thread, past the queue, or raises why not."""
        with self._lock:
            if self._backlog.draining:
                raise SessionClosed
            now = task.arrived = self._scheduler.clock()
            self._unfinished += 1
        if reason := reason_to_drop(task, now):
            self.fail([(task, reason)])
            return
        batch = Batch([task], task.rows, CloseReason.UNBATCHED, now, 0.0)
        self.deliver(self.execute(batch, self._scheduler.pool(task.plan.pool).options)[0])

    def withdraw(self, task: Task) -> None:
        with self._lock:
            was_waiting = self._backlog.withdraw(task)
        if was_waiting:
            # A caller that gives up at its deadline has not changed its mind.
            expired = task.deadline <= self._scheduler.clock()
            self.fail([(task, Drop.EXPIRED if expired else Drop.CANCELLED)])

    def hand_back(self) -> None:
        """Completes with `SessionClosed` the waiting tasks that can go elsewhere."""
        with self._lock:
            waiting = [task for queue in self._backlog.queues.values() for task in queue.tasks]
        movable = [task for task in waiting if task.can_move()]
        with self._lock:
            leaving = [task for task in movable if self._backlog.withdraw(task)]
        self.deliver([(task, SessionClosed()) for task in leaving])

    def fail(self, dropped: Dropped) -> None:
        for task, reason in dropped:
            for _ in range(task.count if task.counts_as_dropped() else 0):
                self._observer.on_drop(reason)
        self.deliver([(task, reason.error()) for task, reason in dropped])

    def deliver(self, outcomes: Sequence[tuple[Task, Outcome]]) -> None:
        thread = threading.get_ident()
        self._delivering.append(thread)
        callers = sum([task.count for task, _ in outcomes])
        remaining = iter(outcomes)
        if len(outcomes) > 1:
            try:
                with self._scheduler.around_callbacks():
                    _complete(remaining)
            except Exception:
                logger.exception("The scheduler's around_callbacks raised")
        _complete(remaining)
        self._delivering.remove(thread)
        with self._lock:
            self._unfinished -= callers
            if self._backlog.draining and not self._unfinished:
                self._all_finished.notify_all()

    def abort(self) -> None:
        """Takes no more tasks, and fails those that are waiting."""
        with self._lock:
            self._backlog.draining = self._aborted = True
            waiting = self._backlog.withdraw_all()
        self.fail([(task, Drop.ABORTED) for task in waiting])

    def close(self) -> None:
        """Takes no more tasks, runs those that are waiting without delay, and waits for them."""
        if threading.get_ident() in self._delivering:
            raise RuntimeError("close waits for the session's callbacks, so they cannot call it")
        with self._lock:
            self._backlog.draining = True
        self._scheduler.hurry(self)
        with self._lock:
            self._all_finished.wait_for(lambda: not self._unfinished)
            if self._alarm is not None:
                ALARMS.clear(self._alarm)
        self._scheduler.leave(self)

    def queued_rows(self) -> int:
        with self._lock:
            return sum(state.load.queued_rows for state in self._backlog.signatures.values())

    def cost_curves(self) -> dict[str, list[CostPoint]]:
        with self._lock:
            return {
                signature: state.policy.costs.points()
                for signature, state in self._backlog.signatures.items()
                if isinstance(state.policy, LearnedPolicy)
            }

    def execute(self, batch: Batch, pool: PoolOptions) -> tuple[Outcomes, bool]:
        return self._runner.execute(batch, pool)

    def take(self, pool: str, now: float, dropped: Dropped) -> Batch | float:
        try:
            return self._backlog.take(pool, now, dropped)
        except Exception:
            # A faulty policy must cost neither the pool its thread nor the callers an answer.
            logger.exception("The batching policy raised")
            dropped.extend((task, Drop.POLICY_FAILED) for task in self._backlog.withdraw_all())
            return math.inf

    def has_work_for(self, pool: str) -> bool:
        return bool(self._backlog.queues) and self._backlog.has_work_for(pool)

    def finish(self, batch: Batch, seconds: float | None, now: float) -> None:
        try:
            self._backlog.finish(batch, seconds, now)
        except Exception:
            logger.exception("The batching policy raised")

    def _refusal(self, task: Task, now: float) -> Drop | None:
        if self._backlog.draining:
            raise SessionClosed
        # `cancel` sets its flag before it looks for the task in the queue, so one of us sees it.
        if task.cancelled:
            return Drop.CANCELLED
        try:
            return self._backlog.refusal(task, now)
        except Exception:
            logger.exception("The batching policy raised")
            return Drop.POLICY_FAILED

    def _refuse(self, reason: Drop) -> Exception:
        self._observer.on_drop(reason)
        return reason.error()

    def _queue(self, task: Task, now: float) -> None:
        self._backlog.add(task, now)
        self._unfinished += 1
        self._scheduler.expect(self, task.plan.pool)
        if self._patience:
            self._look_again(self._patience)

    def _look_again(self, seconds: float) -> None:
        """One alarm serves all that is waiting, since the oldest task is always the first due."""
        if self._alarm is None:
            self._alarm = ALARMS.set(seconds, self._refuse_stale)

    def _refuse_stale(self) -> None:
        with self._lock:
            self._alarm, arrived_by = None, self._scheduler.clock() - self._patience
            stale, oldest = self._backlog.withdraw_stale(arrived_by)
            if oldest < math.inf:
                self._look_again(oldest - arrived_by)
        self.fail([(task, Drop.QUEUE_TIMEOUT) for task in stale])


def _complete(outcomes: Iterable[tuple[Task, Outcome]]) -> None:
    for task, outcome in outcomes:
        task.holder = None  # A token that the caller keeps must not keep the model loaded.
        try:
            task.complete(outcome)
        except BaseException:  # Even one that calls sys.exit must leave the others answered.
            logger.exception("A completion callback raised")
