"""The classic policy: run when the batch is full, or when its oldest request has waited enough."""

from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.result import CloseReason
from carpool_batching.policy.base import Decision, Load, Policy, Run, Wait, Waiting, first_rows
from carpool_batching.policy.grouping import nearest_in_length


class FixedPolicy(Policy):
    def __init__(self, options: BatchingOptions) -> None:
        self._timeout = (options.batch_timeout_ms or 0) / 1000

    def decide(self, waiting: Waiting, load: Load, now: float) -> Decision:
        tasks = waiting.tasks
        if waiting.rows >= waiting.max_rows:
            if tasks[0].plan.padding is not None:
                tasks = nearest_in_length(tasks)
            return Run(first_rows(tasks, waiting.max_rows), CloseReason.FULL)
        closes = min(task.arrived for task in tasks) + self._timeout
        if now < closes:
            return Wait(closes)
        return Run(tasks[:], CloseReason.TIMEOUT if self._timeout else CloseReason.IDLE)
