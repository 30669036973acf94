"""Keeps the model working only for callers who will get their answer in time.

An estimate alone never turns away a request that finds an instance idle. Such a request runs, and
its run corrects the estimate.
"""

import math
from bisect import bisect_right
from functools import partial

from carpool_batching.core.result import CloseReason
from carpool_batching.core.task import Task
from carpool_batching.policy.base import Decision, Load, Run, Shed, Unbundle, Waiting
from carpool_batching.policy.cost import CostModel
from carpool_batching.policy.sizing import Sizer

# Runs vary, and the answer still has to travel.
_RUN_MARGIN = 1.15
# A queue filled to the brim reaches the model with no time left for batches of a good size.
_QUEUE_MARGIN = 1.3
# Overload is taken to last for this many runs after a request was turned away.
_OVERLOAD_RUNS = 4
# Under overload, a batch shrinks for a deadline only if it keeps this share of its rate.
_GOOD_RATE = 0.95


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
        starts = now
        if not instances.any_free:
            starts = max(now, min(run.started + run.expected_seconds for run in instances.running))
        size = self._size_under_load(task)
        if self._overloaded and elements_ahead:
            # Later arrivals will fill its batch, so it must have time for a whole one.
            size = self._size_in_turn(task, size, task.deadline - now)
            runs_before = (math.ceil(rows / size) - 1) / instances.limit
            seconds = self._costs.estimate(size, width) * _RUN_MARGIN * (1 + runs_before)
        else:
            size = min(rows, size)
            runs_before = max(0.0, rows / size / instances.limit - 1)
            seconds = self._costs.estimate(size, width) * (1 + _QUEUE_MARGIN * runs_before)
        if starts + seconds <= task.deadline:
            return True
        self._note_overload()
        return False

    def fit(self, run: Run, waiting: Waiting, load: Load, now: float) -> Decision:
        """Returns `run` if it meets its deadlines; else a smaller run, or tasks to give up."""
        ends = now + _RUN_MARGIN * run.expected_seconds
        if ends <= waiting.earliest_deadline:
            return run
        tight = [task for task in run.tasks if task.deadline < ends]
        if not tight:
            return run
        if any(task.count > 1 for task in waiting.tasks):
            return Unbundle()
        had_to_wait = [task for task in tight if task.arrived < load.instances.free_since]
        estimate = self._costs.estimate
        lost = [t for t in had_to_wait if t.deadline < now + estimate(t.rows, t.plan.width)]
        smaller = self._shrink(run, now)
        if self._overloaded and not lost:
            # A small batch that saves the most urgent can cost more callers than it saves.
            rows, seconds = self._largest_in_time(run, waiting, now)
            saved = sum(task.rows for task in smaller.tasks)
            if saved * seconds < _GOOD_RATE * rows * smaller.expected_seconds:
                lost = [task for task in had_to_wait if task.deadline < now + _RUN_MARGIN * seconds]
        if lost:
            self._note_overload()
            return Shed(lost)
        return smaller

    @property
    def _overloaded(self) -> bool:
        return self._costs.runs < self._overloaded_until_run

    def _largest_in_time(self, run: Run, waiting: Waiting, now: float) -> tuple[int, float]:
        """The rows and seconds of the largest batch, up to `run`, that the least urgent allow."""
        most, width = sum(t.rows for t in run.tasks), max(t.plan.width for t in run.tasks)
        rows, seconds = 0, 0.0
        for task in sorted(waiting.tasks, key=lambda task: -task.deadline):
            longer = self._costs.estimate(rows + task.rows, width)
            if rows + task.rows > most or now + _RUN_MARGIN * longer > task.deadline:
                break
            rows, seconds = rows + task.rows, longer
        return rows, seconds

    def _size_in_turn(self, task: Task, size: int, allowed_seconds: float) -> int:
        """The most rows, up to `size`, that let a request wait out one run and be in the next."""
        longest = allowed_seconds / (2 * _RUN_MARGIN)
        cost = partial(self._costs.estimate, width=task.plan.width)
        if cost(size) <= longest:
            return size
        return max(task.rows, bisect_right(range(1, size), longest, key=cost))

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
