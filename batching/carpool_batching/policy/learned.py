"""The default policy, which needs no settings. It only puts its parts in order."""

import math
from collections.abc import Sequence

from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.result import CloseReason
from carpool_batching.core.task import Task
from carpool_batching.policy.base import (
    Batch,
    Decision,
    Load,
    Policy,
    Run,
    Wait,
    Waiting,
    first_rows,
    rows_each,
)
from carpool_batching.policy.cost import CostModel
from carpool_batching.policy.deadlines import DeadlineKeeper
from carpool_batching.policy.demand import Demand
from carpool_batching.policy.grouping import Grouper
from carpool_batching.policy.pacing import Pacer
from carpool_batching.policy.sizing import Sizer

# What a batch costs beside its run: waking a thread, and deciding. It is added to each sample, so
# that for a very cheap model the noise of measuring cannot make small batches look good.
_DISPATCH_SECONDS = 30e-6
# If all that is waiting runs in less, weighing the choices would cost more than any could save.
_TOO_SHORT_TO_WEIGH_SECONDS = 400e-6
# A lone caller's run that takes about as long as expected teaches little, and nobody shares the
# cost of learning from it. Only one in this many is recorded.
_LONE_RUNS_PER_SAMPLE = 8
_AS_EXPECTED = 1.4


class LearnedPolicy(Policy):
    def __init__(self, options: BatchingOptions) -> None:
        self.costs = CostModel(options)
        self._demand = Demand()
        self._sizer = Sizer(options, self.costs)
        self._padding_cost = options.padding_cost
        self._grouper = Grouper(options) if options.pad or options.group_by_length else None
        self._pacer = Pacer(self.costs, self._demand)
        self._deadlines = DeadlineKeeper(self.costs, self._sizer)
        self._first_ended = math.inf
        self._lone_runs = 0

    def admit(self, task: Task, elements_ahead: int, load: Load, now: float) -> bool:
        return self._deadlines.admit(task, elements_ahead, load, now)

    def decide(self, waiting: Waiting, load: Load, now: float) -> Decision:
        first = waiting.tasks[0]
        rows, width = rows_each(first), first.plan.width
        alone = waiting.rows == rows and self._demand.peak_rows <= rows
        if alone or rows >= waiting.max_rows:
            reason = CloseReason.FULL if rows >= waiting.max_rows else CloseReason.IDLE
            run = Run([first], reason, self.costs.estimate(rows, width), rows)
            return self._deadlines.fit(run, waiting, load, now)

        if (
            waiting.rows <= min(waiting.max_rows, self.costs.largest_rows)
            and not first.plan.padding
        ):
            seconds = self.costs.estimate(waiting.rows, width)
            if seconds < _TOO_SHORT_TO_WEIGH_SECONDS:
                run = Run(waiting.tasks[:], CloseReason.IDLE, seconds)
                return self._deadlines.fit(run, waiting, load, now)

        limit = max(rows, min(waiting.max_rows, self._pacer.share(load)))
        reason = CloseReason.IDLE
        if waiting.rows < limit:
            target = self._sizer.best(limit, rows, width)
            until = self._pacer.wait_until(waiting, target, load, now)
            if now < until:
                return Wait(until)
            if until > first.arrived:
                reason = CloseReason.TIMEOUT
        run = self._select(waiting, min(limit, waiting.rows), reason)
        return self._deadlines.fit(run, waiting, load, now)

    def record(self, batch: Batch, seconds: float | None, load: Load, now: float) -> None:
        self._demand.record(batch, load.queued_rows + load.running_rows, now)
        # An instance's first run pays for allocation and compilation.
        if batch.started < self._first_ended:
            self._first_ended = min(self._first_ended, now)
            return
        if seconds is None:
            return
        seconds += _DISPATCH_SECONDS
        lone = rows_each(batch.tasks[0]) == batch.rows and self._demand.peak_rows == batch.rows
        if lone and 1 / _AS_EXPECTED < batch.expected_seconds / seconds < _AS_EXPECTED:
            self._lone_runs += 1
            if self._lone_runs % _LONE_RUNS_PER_SAMPLE:
                return
        width = self._rows_and_width(batch.tasks)[1]
        self.costs.record(batch.rows, width, seconds)
        if self._grouper:
            self._grouper.record(batch.rows, width, seconds)

    def _select(self, waiting: Waiting, limit: int, reason: CloseReason) -> Run:
        """Picks the tasks to run. `reason` stands if that is all of them."""
        first = waiting.tasks[0]
        tasks, probe, ample, width = waiting.tasks, False, True, first.plan.width
        size, why_fewer = limit, CloseReason.BEST_RATE
        if self._grouper and any(task.plan.width != width for task in tasks):
            tasks, probe, ample = self._grouper.choose(tasks, limit)
            rows, width = self._rows_and_width(tasks)
            size = rows_each(first) if probe else min(rows, limit)
            if size < limit:
                why_fewer = CloseReason.LENGTH
        if ample:
            size, probe = self._sizer.choose(size, rows_each(first), width)
            tasks = first_rows(tasks, size)
        if probe:
            reason = CloseReason.PROBE
        elif size == waiting.max_rows:
            reason = CloseReason.FULL
        elif size < waiting.rows:
            reason = why_fewer
        rows, width = self._rows_and_width(tasks)
        return Run(tasks, reason, self.costs.estimate(min(rows, size), width), size)

    def _rows_and_width(self, tasks: Sequence[Task]) -> tuple[int, int]:
        """The width is that of even rows that would cost as much."""
        rows, width = sum([task.rows for task in tasks]), max([task.plan.width for task in tasks])
        if self._padding_cost < 1:
            mean = sum([task.rows * task.plan.width for task in tasks]) / rows
            width = round(mean + self._padding_cost * (width - mean))
        return rows, width
