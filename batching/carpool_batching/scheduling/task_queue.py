"""The tasks that may share a batch, in the order in which they are entitled to run."""

import math
from bisect import bisect_right
from collections.abc import Sequence

from carpool_batching.core.bundle import Bundle, one_by_one
from carpool_batching.core.task import Task
from carpool_batching.policy import Load


class TaskQueue:
    """Highest priority first, then oldest first. It keeps its signature's `load` up to date."""

    __slots__ = ("earliest_deadline", "load", "rows", "tasks")

    def __init__(self, load: Load) -> None:
        self.load = load
        self.tasks: list[Task] = []
        self.rows = 0
        # Only a lower bound: taking a task out leaves it as it is, until `expired` looks again.
        self.earliest_deadline = math.inf

    def add(self, task: Task) -> None:
        tasks, load = self.tasks, self.load
        if not tasks or tasks[-1].priority >= task.priority:
            tasks.append(task)
        else:
            tasks.insert(self._place_of(task), task)
        if task.deadline < self.earliest_deadline:
            self.earliest_deadline = task.deadline
        self.rows += task.rows
        load.queued_rows += task.rows
        load.queued_bytes += task.nbytes
        load.queued_elements += task.rows * task.plan.width

    def remove(self, leaving: Sequence[Task]) -> int:
        """Takes tasks out and returns their rows. If one is not there, raises and takes none."""
        if self.tasks[: len(leaving)] == leaving:
            del self.tasks[: len(leaving)]
        elif len(leaving) == 1:
            self.tasks.remove(leaving[0])
        else:
            gone = set(leaving)
            staying = [task for task in self.tasks if task not in gone]
            if len(staying) + len(leaving) != len(self.tasks):
                raise ValueError("a task is named twice, or is not in this queue")
            self.tasks = staying
        rows = nbytes = elements = 0
        for task in leaving:
            rows += task.rows
            nbytes += task.nbytes
            elements += task.rows * task.plan.width
        self.rows -= rows
        self.load.queued_rows -= rows
        self.load.queued_bytes -= nbytes
        self.load.queued_elements -= elements
        return rows

    def cut(self, bundle: Bundle, count: int) -> Bundle:
        """Makes a task of the bundle's first members, in the place just before the rest."""
        place = self.tasks.index(bundle)
        self.tasks.insert(place, head := bundle.cut(count))
        return head

    def unbundle(self) -> None:
        self.tasks = one_by_one(self.tasks)

    def expired(self, now: float) -> list[Task]:
        """The tasks whose deadline has passed, which the caller must remove."""
        for task in [task for task in self.tasks if task.deadline <= now < task.last_deadline]:
            assert isinstance(task, Bundle)
            self.cut(task, task.count_expired(now))
        deadlines = (task.deadline for task in self.tasks if task.deadline > now)
        self.earliest_deadline = min(deadlines, default=math.inf)
        return [task for task in self.tasks if task.deadline <= now]

    def elements_behind(self, task: Task) -> int:
        """How much of what is waiting `task` would overtake."""
        if not self.tasks or self.tasks[-1].priority >= task.priority:
            return 0
        return sum(other.rows * other.plan.width for other in self.tasks[self._place_of(task) :])

    def oldest_first(self) -> list[Task]:
        if self.tasks[0].priority == self.tasks[-1].priority:
            return self.tasks
        return sorted(self.tasks, key=lambda task: task.arrived)

    def _place_of(self, task: Task) -> int:
        return bisect_right(self.tasks, -task.priority, key=lambda other: -other.priority)
