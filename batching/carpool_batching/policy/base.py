"""The contract of a batching policy.

A policy has no clock, lock or thread. It is handed the time and what is waiting, and returns a
decision. The scheduler calls it under its lock, and the simulator calls it on a virtual clock.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from carpool_batching.core.result import CloseReason
from carpool_batching.core.task import Task


@dataclass(slots=True, eq=False)
class Batch:
    """Tasks that have left their queue to run together."""

    tasks: list[Task]
    rows: int
    reason: CloseReason
    started: float
    expected_seconds: float


@dataclass(slots=True, eq=False)
class Instances:
    """The most runs at once. Sessions that share a model share one of these."""

    limit: int = 1
    running: list[Batch] = field(default_factory=list)
    free_since: float = -math.inf
    """When the present stretch with an instance to spare began."""

    @property
    def any_free(self) -> bool:
        return len(self.running) < self.limit


@dataclass(slots=True)
class Load:
    """All the work of one signature. A policy only reads it."""

    instances: Instances
    queued_rows: int = 0
    queued_bytes: int = 0
    queued_elements: int = 0
    running_rows: int = 0


class Waiting(NamedTuple):
    """The tasks of one queue, which is never empty. Any of them may share a batch."""

    tasks: Sequence[Task]
    """Most entitled first."""
    rows: int
    max_rows: int
    """The most that the batch may hold, though a first task that is larger runs alone."""
    earliest_deadline: float
    """No task's deadline is earlier."""


class Run(NamedTuple):
    """Run these tasks now."""

    tasks: Sequence[Task]
    reason: CloseReason
    expected_seconds: float = 0.0
    most_rows: int = 0
    """If the last task is a bundle, its members past this many rows in all go on waiting."""


class Wait(NamedTuple):
    """Ask again when a task arrives, or at this time."""

    until: float


class Shed(NamedTuple):
    """Fail these tasks, which cannot be served in time, and ask again."""

    tasks: Sequence[Task]


class Unbundle(NamedTuple):
    """Give each caller in the queue a task of its own, and ask again."""


Decision: TypeAlias = Run | Wait | Shed | Unbundle


class Policy(ABC):
    """Decides for one signature."""

    @abstractmethod
    def decide(self, waiting: Waiting, load: Load, now: float) -> Decision:
        """Called when a thread and an instance are free."""

    def admit(self, task: Task, elements_ahead: int, load: Load, now: float) -> bool:
        """Whether a task with a deadline should join the queue."""
        return True

    def record(self, batch: Batch, seconds: float | None, load: Load, now: float) -> None:  # noqa: B027
        """Called as a batch ends, while `load` still counts it. `seconds` is None if it failed."""


def first_rows(tasks: Sequence[Task], limit: int) -> Sequence[Task]:
    """The longest start of `tasks` within `limit` rows, and never less than one task.

    It ends with a bundle that is past the limit if some of its members are within it.
    """
    rows = 0
    for count, task in enumerate(tasks):
        if rows + task.rows > limit:
            return tasks[: count + (rows + rows_each(task) <= limit) or 1]
        rows += task.rows
    return tasks[:]


def rows_each(task: Task) -> int:
    """The rows of one of its callers."""
    return task.rows // task.count
