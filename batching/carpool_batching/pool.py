"""A named set of threads, shared among sessions by the compute time that each has had.

A run that goes on for long may never end, so it then counts against the pool's size only for its
own model, and a thread is added for the others. The threads are bounded by the users' instances.

All state here is guarded by the scheduler's lock.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import TYPE_CHECKING, NamedTuple, Self, TypeAlias

from carpool_batching.cpus import usable_cpus
from carpool_batching.policy import Instances

if TYPE_CHECKING:
    from carpool_batching.tenant import Tenant

logger = logging.getLogger(__name__)

DEFAULT_POOL = "default"

LONG_RUN_SECONDS = 1.0
_WATCH_EVERY_SECONDS = 0.1

# An idle thread sleeps on its own one of these.
Alarm: TypeAlias = SimpleQueue[None]


@dataclass(frozen=True)
class PoolOptions:
    threads: int
    """Runs at once, not counting other models' long ones.

    With 0, nothing runs until you call `Scheduler.step`.
    """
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
    def __init__(
        self,
        name: str,
        options: PoolOptions,
        work: Callable[["Pool"], None],
        lock: threading.Lock,
        clock: Callable[[], float],
    ) -> None:
        self.name = name
        self.options = options
        self._work = work
        self._lock = lock
        self._clock = clock
        self.threads: list[threading.Thread] = []
        # Whether there are more threads than the pool's size, on account of long runs.
        self.is_stretched = False
        # Exists while work waits for a thread. It ends when it finds that it is no longer this one.
        self._watcher: threading.Thread | None = None
        self._watcher_dismissed = threading.Condition(lock)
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
        if self.is_stretched and ready:
            self._watch()
            ready = self._with_room(ready, now)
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
        if len(self.threads) < self.options.threads:
            return self._start_thread()
        if self._watcher is None and self.threads:
            self._watch()
        return False

    def shrink(self, thread: threading.Thread) -> None:
        """Lets `thread` go, if the long run that the pool was stretched for has ended."""
        needed = self.options.threads + self._long_runs(self._clock()).total()
        if len(self.threads) > needed and thread in self.threads:
            self.threads.remove(thread)
            self.is_stretched = len(self.threads) > self.options.threads

    def leave(self, tenant: "Tenant") -> list[threading.Thread]:
        """Forgets a user. After the last one the threads end; they are returned to be joined."""
        self.waiting.discard(tenant)
        if self.users.pop(tenant, None) is None or self.users:
            return []
        ending, self.threads, self.is_stretched = self.threads, [], False
        if self._watcher is not None:
            ending.append(self._watcher)
            self._watcher = None
            self._watcher_dismissed.notify_all()
        while self.sleeping:
            self.sleeping.pop().put(None)
        return ending

    def _long_runs(self, now: float) -> Counter[Instances]:
        return Counter(
            instances
            for instances in {tenant.instances for tenant in self.users}
            for batch in instances.running
            if now - batch.started >= LONG_RUN_SECONDS and batch.tasks[0].plan.pool == self.name
        )

    def _with_room(self, tenants: list["Tenant"], now: float) -> list["Tenant"]:
        """Those for which the pool is not full, once other models' long runs are left out."""
        long_runs = self._long_runs(now)
        room = self.options.threads - self.busy_threads + long_runs.total()
        return [tenant for tenant in tenants if long_runs[tenant.instances] < room]

    def _watch(self) -> None:
        if self._watcher is None:
            self._watcher = self._spawn("watcher", self._stretch_while_work_waits)

    def _stretch_while_work_waits(self) -> None:
        with self._lock:
            while self._watcher is threading.current_thread():
                self._watcher_dismissed.wait(_WATCH_EVERY_SECONDS)
                if ready := [tenant for tenant in self.waiting if tenant.instances.any_free]:
                    self._stretch_for(ready)
                elif self._watcher is threading.current_thread():
                    self._watcher = None

    def _stretch_for(self, ready: list["Tenant"]) -> None:
        now = self._clock()
        if self.busy_threads < self.options.threads or not self._with_room(ready, now):
            return
        if not self.rouse() and len(self.threads) == self.busy_threads:
            self._start_thread()

    def _start_thread(self) -> bool:
        thread = self._spawn(str(len(self.threads)), lambda: self._work(self))
        if thread is not None:
            self.threads.append(thread)
            self.is_stretched = len(self.threads) > self.options.threads
        return thread is not None

    def _spawn(self, role: str, target: Callable[[], None]) -> threading.Thread | None:
        thread = threading.Thread(target=target, name=f"carpool-{self.name}-{role}", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            # The work stays queued, for the threads that there are or for the next try.
            logger.error("Pool %r could not start a thread: %s", self.name, error)
            return None
        return thread
