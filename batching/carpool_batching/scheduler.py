"""The threads that take batches from every session's backlog and run them.

One lock guards all backlogs and pools. It is never held while a model or a callback runs.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from carpool_batching.backlog import Dropped
from carpool_batching.errors import InvalidInput
from carpool_batching.policy import Batch
from carpool_batching.pool import DEFAULT_POOL, Alarm, Pool, PoolOptions, PoolUsage

if TYPE_CHECKING:
    from carpool_batching.tenant import Tenant

# After a run this long, another thread starts the next one while this one hands out the results.
# After a shorter one, waking that thread would cost more than it saves.
_HAND_OVER_SECONDS = 1e-3


class Scheduler:
    """Shares named thread pools among sessions. There is always a pool called `default`.

    It needs no closing: a pool's threads start when they are needed and end with its last user.
    """

    def __init__(
        self,
        pools: Mapping[str, PoolOptions] | None = None,
        *,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.clock = clock
        self.lock = threading.Lock()
        declared = {DEFAULT_POOL: PoolOptions.fitting(), **(pools or {})}
        self.pools = {name: Pool(name, options, self._work) for name, options in declared.items()}
        # Pools that have been given work since the last `wake`.
        self.stirred: set[Pool] = set()

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            raise InvalidInput(f"unknown pool {name!r}; declared are {', '.join(self.pools)}")
        return self.pools[name]

    def wake(self) -> None:
        """Starts the work queued so far. Call it once after a burst of `enqueue` calls."""
        if self.stirred:
            with self.lock:
                while self.stirred:
                    self.stirred.pop().rouse()

    def step(self, pool: str = DEFAULT_POOL) -> bool:
        """Runs one batch on this thread, if one is due, and says whether one was."""
        return self._turn(self.pool(pool), None) is None

    def usage(self) -> dict[str, PoolUsage]:
        with self.lock:
            return {
                name: PoolUsage(pool.options.threads, pool.busy_threads, pool.busy_seconds)
                for name, pool in self.pools.items()
            }

    def dead_threads(self) -> list[str]:
        """The names of threads that ended while their pool still needed them."""
        with self.lock:
            pools = self.pools.values()
            return [t.name for pool in pools for t in pool.threads if not t.is_alive()]

    def _work(self, pool: Pool) -> None:
        alarm: Alarm = SimpleQueue()
        while (next_look := self._turn(pool, alarm)) != -math.inf:
            if next_look is not None:
                seconds = max(0.0, next_look - self.clock())
                with contextlib.suppress(Empty):
                    alarm.get(timeout=min(seconds, 3600) if seconds < math.inf else None)

    def _turn(self, pool: Pool, alarm: Alarm | None) -> float | None:
        """Runs a batch and returns None, or returns when to look again (minus infinity: never)."""
        dropped: list[tuple[Tenant, Dropped]] = []
        with self.lock:
            if alarm is not None:
                if threading.current_thread() not in pool.threads:
                    return -math.inf
                if alarm in pool.sleeping:
                    pool.sleeping.remove(alarm)
            found = self._find_batch(pool, dropped)
            if isinstance(found, tuple):
                pool.rouse()
            elif alarm is not None:
                pool.sleeping.append(alarm)
        for tenant, tasks in dropped:
            tenant.fail(tasks)
        if not isinstance(found, tuple):
            return found
        self._run(pool, *found)
        return None

    def _find_batch(
        self, pool: Pool, dropped: "list[tuple[Tenant, Dropped]]"
    ) -> "tuple[Tenant, Batch] | float":
        now, next_look = self.clock(), math.inf
        for tenant in pool.in_turn(now):
            lost: Dropped = []
            taken = tenant.take(pool, now, lost)
            if lost:
                dropped.append((tenant, lost))
            if isinstance(taken, Batch):
                pool.begin(tenant)
                return tenant, taken
            next_look = min(next_look, taken)
        return next_look

    def _run(self, pool: Pool, tenant: "Tenant", batch: Batch) -> None:
        outcomes, clean = tenant.runner.execute(batch, pool.options)
        # The instance is free before any caller has its answer, so one that comes straight back
        # is not counted twice.
        with self.lock:
            now = self.clock()
            seconds = now - batch.started
            pool.end(tenant, seconds)
            tenant.finish(batch, seconds if clean else None, now)
            for other in self.pools.values():
                if other.waiting and (other is not pool or seconds > _HAND_OVER_SECONDS):
                    other.rouse()
        tenant.deliver(outcomes)
