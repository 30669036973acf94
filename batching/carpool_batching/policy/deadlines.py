"""Keeps the model working only for callers who will get their answer in time.

An estimate alone never turns away a request that finds an instance idle. Such a request runs, and
its run corrects the estimate.
"""

from collections.abc import Sequence

from carpool_batching.policy.base import Load, Run, Shed, Waiting
from carpool_batching.policy.cost import CostModel
from carpool_batching.policy.sizing import Sizer
from carpool_batching.result import CloseReason
from carpool_batching.task import Task

# Runs vary, and the answer still has to travel.
_RUN_MARGIN = 1.15
# A queue filled to the brim reaches the model with no time left for batches of a good size.
_QUEUE_MARGIN = 1.3
# Overload is taken to last for this many runs after a request was turned away.
_OVERLOAD_RUNS = 4


class DeadlineKeeper:
    def __init__(self, costs: CostModel, sizer: Sizer) -> None:
        self._costs = costs
        self._sizer = sizer
        self._overloaded_until_run = 0
        self._best_size: tuple[tuple[int, int, int], int] = ((0, 0, 0), 1)

    def admit(self, task: Task, elements_ahead: int, load: Load, now: float) -> bool:
        instances = load.instances
        if instances.any_free and not load.queued_rows:
            return True
        width = task.plan.width
        rows = elements_ahead // width + task.rows
        size = min(rows, self._size_under_load(task))
        run_seconds = self._costs.estimate(size, width)
        runs_before = max(0.0, rows / size / instances.limit - 1)
        starts = now
        if not instances.any_free:
            starts = max(now, min(run.started + run.expected_seconds for run in instances.running))
        if starts + run_seconds * (1 + _QUEUE_MARGIN * runs_before) <= task.deadline:
            return True
        self._note_overload()
        return False

    def fit(self, run: Run, waiting: Waiting, load: Load, now: float) -> Run | Shed:
        """Returns `run` if it meets its deadlines; else a smaller run, or tasks to give up."""
        ends = now + _RUN_MARGIN * run.expected_seconds
        if ends <= waiting.earliest_deadline:
            return run
        tight = [task for task in run.tasks if task.deadline < ends]
        if not tight:
            return run
        had_to_wait = [task for task in tight if task.arrived < load.instances.free_since]
        if lost := self._lost(had_to_wait, run, waiting, ends, now):
            self._note_overload()
            return Shed(lost)
        return self._shrink(run, now)

    def _lost(
        self, tight: Sequence[Task], run: Run, waiting: Waiting, ends: float, now: float
    ) -> Sequence[Task]:
        # Under overload, a small batch that saves these would cost more callers than it saves.
        if self._costs.runs < self._overloaded_until_run:
            others = sum(task.rows for task in waiting.tasks if task.deadline >= ends)
            if 2 * others >= sum(task.rows for task in run.tasks):
                return tight
        estimate = self._costs.estimate
        return [
            task for task in tight if task.deadline < now + estimate(task.rows, task.plan.width)
        ]

    def _shrink(self, run: Run, now: float) -> Run:
        first, *others = sorted(run.tasks, key=lambda task: task.deadline)
        tasks, rows, width = [first], first.rows, first.plan.width
        seconds = self._costs.estimate(rows, width)
        for task in others:
            rows, width = rows + task.rows, max(width, task.plan.width)
            longer = self._costs.estimate(rows, width)
            if now + _RUN_MARGIN * longer > first.deadline:
                break
            tasks.append(task)
            seconds = longer
        return Run(tasks, CloseReason.DEADLINE if others else run.reason, seconds)

    def _size_under_load(self, task: Task) -> int:
        """Worked out once between runs, since every arrival with a deadline needs it."""
        plan = task.plan
        if not plan.merges:
            return task.rows
        key = (self._costs.runs, plan.width.bit_length(), plan.max_rows)
        if key != self._best_size[0]:
            self._best_size = (key, self._sizer.best(plan.max_rows, 1, plan.width))
        return max(self._best_size[1], min(task.rows, plan.max_rows))

    def _note_overload(self) -> None:
        self._overloaded_until_run = self._costs.runs + _OVERLOAD_RUNS
