"""All that a scheduler knows of what it schedules."""

from collections.abc import Sequence
from typing import Protocol

from carpool_batching.core.options import PoolOptions
from carpool_batching.core.task import Outcome, Task
from carpool_batching.policy import Batch, Instances
from carpool_batching.scheduling.backlog import Dropped
from carpool_batching.scheduling.isolation import Outcomes


class Schedulable(Protocol):
    """The scheduler holds its lock for the first three methods, and never for the others."""

    instances: Instances

    def take(self, pool: str, now: float, dropped: Dropped) -> Batch | float:
        """Starts a batch, or returns when to ask again. What will never run goes to `dropped`."""

    def has_work_for(self, pool: str) -> bool: ...

    def finish(self, batch: Batch, seconds: float | None, now: float) -> None:
        """Frees the batch's instance. `seconds` is None if its run failed."""

    def execute(self, batch: Batch, pool: PoolOptions) -> tuple[Outcomes, bool]:
        """Returns every task's outcome, and whether one successful run gave them all."""

    def deliver(self, outcomes: Sequence[tuple[Task, Outcome]]) -> None: ...

    def fail(self, dropped: Dropped) -> None: ...
