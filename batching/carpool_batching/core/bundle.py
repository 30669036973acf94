"""One task that stands for many callers.

Its members have one plan and one priority, and their tensors lie end to end, so that to a model run
it is a single request with all of their rows. They are in the order of their deadlines. So whatever
concerns only some of them (a batch's size, expiry, admission, a fault) is a `cut`.
"""

import math
from bisect import bisect_right
from collections.abc import Sequence
from typing import Self

from carpool_batching.core.errors import SessionError
from carpool_batching.core.layout import Buffer, rows_of
from carpool_batching.core.task import Plan, Task


class Bundle(Task):
    """Its tensors have no strings. Its outcome is that of all its members, in their order."""

    def __init__(
        self,
        plan: Plan,
        buffers: Sequence[Buffer],
        count: int,
        deadlines: Sequence[float] | None = None,
        priority: int = 0,
    ) -> None:
        """`plan` is that of one member. `deadlines` rise."""
        super().__init__(plan, buffers, math.inf, priority)
        self.member_plan = plan
        self._become(buffers, count, deadlines)

    def hand_over(self, count: int, head: Self) -> None:
        """Gives `head`, which is a copy of this bundle, the first `count` callers for its own."""
        raise NotImplementedError

    def refuse(self, error: SessionError) -> None:
        """Completes members that were never let in."""
        self.complete(error)

    def any_gone(self) -> bool:
        """Whether any member's caller has stopped waiting."""
        return False

    @property
    def last_deadline(self) -> float:
        return self._deadlines[-1] if self._deadlines else math.inf

    def count_expired(self, now: float) -> int:
        return bisect_right(self._deadlines or (), now)

    def replan(self, plan: Plan) -> None:
        self.member_plan = plan
        self._become(self.buffers, self.count, self._deadlines)

    def cut(self, count: int) -> Self:
        """Takes out its first members, which must not be all, as a bundle of their own."""
        total, buffers, deadlines = self.count, self.buffers, self._deadlines
        head = object.__new__(type(self))
        Task.__init__(head, self.member_plan, (), math.inf, self.priority)
        head.member_plan, head.arrived, head.holder = self.member_plan, self.arrived, self.holder
        before = [rows_of(buffer, total, 0, count) for buffer in buffers]
        after = [rows_of(buffer, total, count, total) for buffer in buffers]
        head._become(before, count, deadlines and deadlines[:count])
        self.hand_over(count, head)
        self._become(after, total - count, deadlines and deadlines[count:])
        return head

    def apart(self) -> list[Self]:
        """A bundle for each member. This one is the last of them."""
        if self.count == 1:
            self.cancelled = self.cancelled or self.any_gone()
            return [self]
        # By halves, so that the deadlines are not copied once for each member.
        return [*self.cut(self.count // 2).apart(), *self.apart()]

    def drop_departed(self) -> None:
        """Cancels the members that have gone, if it is waiting. Any thread may call it."""
        if not self.any_gone():
            return
        holder = self.holder
        for member in holder.unbundle(self) if holder and self.count > 1 else [self]:
            # In this order, because another thread may be cutting one that has left its queue.
            if member.count == 1 and isinstance(member, Bundle) and member.any_gone():
                member.cancel()

    def _become(
        self, buffers: Sequence[Buffer], count: int, deadlines: Sequence[float] | None
    ) -> None:
        member = self.member_plan
        self.plan = member.repeated(count) if member.merges else member
        self.buffers, self._deadlines = buffers, deadlines
        self.rows, self.nbytes = count * (member.rows or 1), count * member.nbytes
        self.deadline = deadlines[0] if deadlines else math.inf
        self.count = count


def one_by_one(tasks: Sequence[Task]) -> list[Task]:
    """The same callers in the same order, with a task each."""
    return [one for task in tasks for one in (task.apart() if isinstance(task, Bundle) else [task])]
