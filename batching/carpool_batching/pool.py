"""A named set of threads, shared among sessions by the compute time that each has had.

All state here is guarded by the scheduler's lock.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

from carpool_batching.cpus import usable_cpus

if TYPE_CHECKING:
    from carpool_batching.tenant import Tenant

logger = logging.getLogger(__name__)

DEFAULT_POOL = "default"

# An idle thread sleeps on its own one of these.
Alarm: TypeAlias = SimpleQueue[None]


@dataclass(frozen=True)
class PoolOptions:
    threads: int
    """Runs at once. With 0, nothing runs until you call `Scheduler.step`."""
    intra_op_threads: int = 1
    """The most threads that one run should use."""

    def __post_init__(self) -> None:
        if self.threads < 0 or self.intra_op_threads < 1:
            raise ValueError(f"{self} has a count that is too low")

    @classmethod
    def fitting(
        cls, threads: int | None = None, intra_op_threads: int | None = None, cpus: int = 0
    ) -> Self:
        """Fills in what is not given so that threads times intra-op threads fits the CPU quota.

        Several narrow runs at once get more from a machine than one wide run. There are at least
        two threads, so that one slow model does not hold up all the others.
        """
        cpus = cpus or usable_cpus()
        if intra_op_threads is None:
            intra_op_threads = max(1, cpus // threads if threads else min(4, cpus // 2))
        if threads is None:
            threads = max(2, cpus // intra_op_threads)
        return cls(threads, intra_op_threads)


class PoolUsage(NamedTuple):
    threads: int
    busy_threads: int
    busy_seconds: float
    """Summed over threads since the pool was declared, so its rate is the utilisation."""


class Pool:
    def __init__(self, name: str, options: PoolOptions, work: Callable[["Pool"], None]) -> None:
        self.name = name
        self.options = options
        self._work = work
        self.threads: list[threading.Thread] = []
        # The thread that slept last wakes first, while its memory is still in the cache.
        self.sleeping: list[Alarm] = []
        # The alarms of threads that are handing out results, and will look for work right after.
        self.returning: set[Alarm] = set()
        self.busy_threads = 0
        self.busy_seconds = 0.0
        # Each user's compute time so far. The least goes first.
        self.users: dict[Tenant, float] = {}
        self.waiting: set[Tenant] = set()
        self._front = 0.0

    def expect(self, tenant: "Tenant") -> None:
        """Notes that `tenant` has work. The time for which it had none earns it no credit."""
        self.waiting.add(tenant)
        self.users[tenant] = max(self.users.get(tenant, 0.0), self._front)

    def in_turn(self, now: float) -> list["Tenant"]:
        """Those with work and a free instance, least served first."""
        ready = [tenant for tenant in self.waiting if tenant.instances.any_free]
        if len(ready) > 1:
            ready.sort(key=lambda tenant: self.users[tenant] + tenant.running_seconds(now))
        return ready

    def begin(self, tenant: "Tenant") -> None:
        self._front = max(self._front, self.users[tenant])
        self.busy_threads += 1

    def end(self, tenant: "Tenant", seconds: float) -> None:
        self.users[tenant] += seconds
        self.busy_threads -= 1
        self.busy_seconds += seconds

    def rouse(self) -> bool:
        """Gets one more thread to look for work, if there is any, and says whether one will."""
        for tenant in self.waiting:
            if tenant.instances.any_free:
                break
        else:
            return False
        if self.returning:
            return True
        if self.sleeping:
            self.sleeping.pop().put(None)
            return True
        return len(self.threads) < self.options.threads and self._start_thread()

    def leave(self, tenant: "Tenant") -> list[threading.Thread]:
        """Forgets a user. After the last one the threads end; they are returned to be joined."""
        self.waiting.discard(tenant)
        if self.users.pop(tenant, None) is None or self.users:
            return []
        ending, self.threads = self.threads, []
        while self.sleeping:
            self.sleeping.pop().put(None)
        return ending

    def _start_thread(self) -> bool:
        name = f"carpool-{self.name}-{len(self.threads)}"
        thread = threading.Thread(target=self._work, args=(self,), name=name, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            # The work stays queued, for the threads that there are or for the next try.
            logger.error("Pool %r could not start a thread: %s", self.name, error)
            return False
        self.threads.append(thread)
        return True
