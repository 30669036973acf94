"""A request on its way through a scheduler.

A task has one owner at a time: its maker, a queue, or the thread that took it from the queue.
Only the owner completes it, which is why it completes exactly once without a lock of its own.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, TypeAlias

from carpool_batching.core.cancellation import CancellationToken
from carpool_batching.core.dtypes import Array, as_strings
from carpool_batching.core.errors import Code, SessionError
from carpool_batching.core.layout import Buffer, Layout, with_rows
from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.padding import Padding
from carpool_batching.core.result import Result, RunMetadata
from carpool_batching.core.session import RunOptions

Outcome: TypeAlias = Result | SessionError

_MOST_REPEATS_KEPT = 256


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class Plan:
    """A checked layout and what follows from it, shared by all the requests that have it."""

    layout: Layout
    fetches: tuple[str, ...]
    """In the caller's order. Empty only if the session has no spec, and then it means all."""
    targets: tuple[str, ...] = ()
    pool: str = ""
    parameters: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    options: BatchingOptions = field(default_factory=BatchingOptions)
    padding: Padding | None = None
    signature: str = ""
    """Requests of one signature share a policy and the limits on the queue."""
    key: str = ""
    """Requests with equal keys wait in one queue."""
    merges: bool = False
    """Whether requests in that queue may share a run."""
    alone: "Plan | None" = None
    """If they may, the plan by which one would run alone and whole."""
    of_rows: "Plan | None" = None
    """For a request with shared inputs, the plan by which its other inputs merge."""
    shared: Mapping[str, Array] = field(default_factory=dict)
    """Feeds beside those of the layout, which all the tasks with this key have."""
    rows: int = 1
    max_rows: int = 1
    """The most rows of this shape in one run."""
    width: int = 1
    """Elements in a row, over all inputs: the measure of length that costs are learned by."""
    nbytes: int = 0
    """The size of all but the strings, whose size is not in the layout."""
    strings: tuple[int, ...] = ()
    """Where in the layout the tensors of strings are."""
    asked: RunOptions | None = None
    """What it was prepared with, where the session needs that again."""
    _repeats: dict[int, "Plan"] = field(default_factory=dict, init=False, repr=False)

    def repeated(self, count: int) -> "Plan":
        """The plan of this many such requests, end to end."""
        if count == 1:
            return self
        if (plan := self._repeats.get(count)) is None:
            if len(self._repeats) >= _MOST_REPEATS_KEPT:
                self._repeats.clear()
            rows, nbytes = count * self.rows, count * self.nbytes
            plan = replace(self, layout=with_rows(self.layout, rows), rows=rows, nbytes=nbytes)
            self._repeats[count] = plan
        return plan


class NodeCall(NamedTuple):
    """What one node of a graph did for a request."""

    name: str
    code: Code | None
    """`None` for success."""
    started: float
    seconds: float
    run: RunMetadata | None
    nodes: Sequence["NodeCall"]
    """If it called a graph."""


class Holder(Protocol):
    """Whatever a task is waiting in."""

    def withdraw(self, task: "Task") -> None: ...

    def unbundle(self, task: "Task") -> Sequence["Task"]:
        """If it is still waiting, puts a task for each of its callers in its place."""


class Task(CancellationToken):
    """One request. Subclasses say what becomes of its outcome."""

    __slots__ = ("arrived", "buffers", "deadline", "holder", "nbytes", "plan", "priority", "rows")

    count = 1
    """How many callers it stands for. A `Bundle` may have several."""

    def __init__(
        self, plan: Plan, buffers: Sequence[Buffer], deadline: float = math.inf, priority: int = 0
    ) -> None:
        self.cancelled = False
        self._callbacks = None
        self.plan = plan
        self.buffers = buffers
        self.deadline = deadline
        self.priority = priority
        # An empty request still takes a place in the queue.
        self.rows = plan.rows or 1
        self.nbytes = plan.nbytes
        self.arrived = 0.0
        self.holder: Holder | None = None

    def node_calls(self) -> list[NodeCall] | None:
        """Where a graph is to list its nodes' calls, if anybody wants to know."""
        return None

    def complete(self, outcome: Outcome) -> None:
        """Called once, on any thread, with no lock held. It must not block."""
        raise NotImplementedError

    @property
    def last_deadline(self) -> float:
        """Of its callers. `deadline` is the first."""
        return self.deadline

    def replan(self, plan: Plan) -> None:
        """For its owner, while it is in no queue. The plan must be for the same buffers."""
        self.plan, self.rows, self.nbytes = plan, plan.rows or 1, plan.nbytes

    def can_move(self) -> bool:
        """Whether, if it were completed with `SessionClosed`, another session would answer it."""
        return False

    def cancel(self) -> None:
        """Completes the task as cancelled if it is waiting; a run that it is in goes on."""
        super().cancel()
        self.withdraw()

    def withdraw(self) -> None:
        """Like `cancel`, but a task that is already running is not told."""
        if (holder := self.holder) is not None:
            holder.withdraw(self)

    def counts_as_dropped(self) -> bool:
        """Asked as the task is dropped: whether the observer should hear of it."""
        return True


class CallbackTask(Task):
    """Hands its outcome to a function, and follows a cancellation token until then."""

    __slots__ = ("_on_done", "_token")

    def __init__(
        self,
        plan: Plan,
        buffers: Sequence[Buffer],
        on_done: Callable[[Outcome], object],
        deadline: float = math.inf,
        priority: int = 0,
        token: CancellationToken | None = None,
    ) -> None:
        super().__init__(plan, buffers, deadline, priority)
        self._on_done = on_done
        self._token = token
        if token is not None:
            token.on_cancel(self.cancel)

    @property
    def token(self) -> CancellationToken | None:
        """For a copy of a request, that request."""
        return self._token

    def node_calls(self) -> list[NodeCall] | None:
        return self._token.node_calls() if isinstance(self._token, Task) else None

    def complete(self, outcome: Outcome) -> None:
        if self._token is not None:
            self._token.forget(self.cancel)
        self._on_done(outcome)


def code_and_run(outcome: Outcome) -> tuple[Code | None, RunMetadata | None]:
    return (None, outcome.metadata) if isinstance(outcome, Result) else (outcome.code, None)


def settle_strings(task: Task) -> None:
    """Makes a task's strings the kind that its plan says, and counts their size.

    It happens before the task is queued, so that bad UTF-8 fails no batch.
    """
    buffers, task.nbytes = list(task.buffers), task.plan.nbytes
    for index in task.plan.strings:
        name, dtype, _ = task.plan.layout[index]
        buffers[index] = as_strings(name, buffers[index], dtype)
        task.nbytes += sum(map(len, buffers[index]))
    task.buffers = buffers
