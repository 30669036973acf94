"""The threads that take batches from every session's backlog and run them.

One lock guards all backlogs and pools. It is never held while a model or a callback runs.
"""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Mapping
from queue import Empty, SimpleQueue

from carpool_batching.core.cpus import usable_cpus
from carpool_batching.core.errors import InvalidInput
from carpool_batching.core.options import DEFAULT_POOL, PoolOptions
from carpool_batching.policy import Batch, Instances
from carpool_batching.scheduling.backlog import Dropped
from carpool_batching.scheduling.pool import Alarm, Pool, PoolUsage
from carpool_batching.scheduling.schedulable import Schedulable

# After a run this long, another thread starts the next one while this one hands out the results.
# After a shorter one, or with one core, waking that thread would cost more than it saves.
_HAND_OVER_SECONDS = 1e-3


class Scheduler:
    """Shares named thread pools among sessions. There is always a pool called `default`.

    It needs no closing: a pool's threads start when they are needed and end with its last user.
    The callbacks of a batch of several requests all run inside one `around_callbacks()`.
    """

    def __init__(
        self,
        pools: Mapping[str, PoolOptions] | None = None,
        *,
        clock: Callable[[], float] = time.monotonic,
        around_callbacks: Callable[[], contextlib.AbstractContextManager[object]] = (
            contextlib.nullcontext
        ),
    ) -> None:
        self.clock = clock
        self.around_callbacks = around_callbacks
        self.lock = threading.Lock()
        self._one_core = usable_cpus() == 1
        declared = {DEFAULT_POOL: PoolOptions.fitting(), **(pools or {})}
        self.pools = {
            name: Pool(name, options, self._work, self.lock, clock)
            for name, options in declared.items()
        }
        # Pools that have been given work since the last `wake`.
        self._stirred: set[Pool] = set()
        # Freed instances that are kept for a pool until the thread roused there has looked.
        self._offered: dict[Instances, Pool] = {}

    def pool(self, name: str) -> Pool:
        if name not in self.pools:
            raise InvalidInput(f"unknown pool {name!r}; declared are {', '.join(self.pools)}")
        return self.pools[name]

    def expect(self, user: Schedulable, pool: str) -> None:
        """Notes, with the lock held, that `user` has work for the next `wake` to start."""
        expecting = self.pools[pool]
        if user not in expecting.waiting:
            expecting.expect(user)
        self._stirred.add(expecting)

    def hurry(self, user: Schedulable) -> None:
        """Has its waiting work looked at now, and run on this thread in a pool that has none."""
        with self.lock:
            pools = [pool for pool in self.pools.values() if user in pool.waiting]
            for pool in pools:
                pool.rouse()
        for pool in pools:
            while not pool.threads and user in pool.waiting and self.step(pool.name):
                pass

    def leave(self, user: Schedulable) -> None:
        """Forgets a user that has no work left, and waits for the threads that end with it."""
        with self.lock:
            ending = [thread for pool in self.pools.values() for thread in pool.leave(user)]
        for thread in ending:
            thread.join()

    def wake(self) -> None:
        """Starts the work queued so far. Call it once after a burst of `enqueue` calls."""
        if self._stirred:
            with self.lock:
                while self._stirred:
                    self._stirred.pop().rouse()

    def step(self, pool: str = DEFAULT_POOL) -> bool:
        """Runs one batch on this thread, if one is due, and says whether one was."""
        stepped = self.pool(pool)
        ran = self._turn(stepped, None) is None
        with self.lock:
            stepped.rouse()  # Unlike the pool's own threads, this one will not look again.
        return ran

    def usage(self) -> dict[str, PoolUsage]:
        with self.lock:
            return {name: pool.usage(self.clock()) for name, pool in self.pools.items()}

    def dead_threads(self) -> list[str]:
        """The names of threads that ended while their pool still needed them."""
        with self.lock:
            pools = self.pools.values()
            return [t.name for pool in pools for t in pool.threads if not t.is_alive()]

    def _work(self, pool: Pool) -> None:
        alarm: Alarm = SimpleQueue()
        while (next_look := self._turn(pool, alarm)) != -math.inf:
            if next_look == math.inf:
                alarm.get()
            elif next_look is not None:
                with contextlib.suppress(Empty):
                    alarm.get(timeout=min(max(0.0, next_look - self.clock()), 3600))

    def _turn(self, pool: Pool, alarm: Alarm | None) -> float | None:
        """Runs a batch and returns None, or returns when to look again (minus infinity: never)."""
        dropped: list[tuple[Schedulable, Dropped]] = []
        with self.lock:
            if alarm is not None:
                pool.returning.discard(alarm)
                if alarm in pool.sleeping:
                    pool.sleeping.remove(alarm)
                if pool.is_stretched:
                    pool.shrink(threading.current_thread())
                if threading.current_thread() not in pool.threads:
                    self._end_offers(pool)
                    pool.rouse()  # A new user may have counted on this thread.
                    return -math.inf
            found = self._find_batch(pool, dropped)
            if self._offered:
                self._end_offers(pool)
            if not isinstance(found, tuple):
                if alarm is not None:
                    pool.sleeping.append(alarm)
            elif pool.waiting:
                pool.rouse()
        for user, tasks in dropped:
            user.fail(tasks)
        if not isinstance(found, tuple):
            return found
        self._run(pool, alarm, *found)
        return None

    def _find_batch(
        self, pool: Pool, dropped: list[tuple[Schedulable, Dropped]]
    ) -> tuple[Schedulable, Batch] | float:
        if not pool.waiting:
            return math.inf
        now, next_look = self.clock(), math.inf
        for user in pool.in_turn(now):
            if self._offered.get(user.instances, pool) is not pool:
                continue
            lost: Dropped = []
            taken = user.take(pool.name, now, lost)
            if not user.has_work_for(pool.name):
                pool.waiting.discard(user)
            if lost:
                dropped.append((user, lost))
            if isinstance(taken, Batch):
                pool.begin(user)
                return user, taken
            next_look = min(next_look, taken)
        return next_look

    def _run(self, pool: Pool, alarm: Alarm | None, user: Schedulable, batch: Batch) -> None:
        outcomes, clean = user.execute(batch, pool.options)
        # The instance is free before any caller has its answer, so one that comes straight back
        # is not counted twice.
        with self.lock:
            now = self.clock()
            seconds = now - batch.started
            pool.end(user, seconds)
            user.finish(batch, seconds if clean else None, now)
            if len(self.pools) > 1:
                self._offer(user.instances, pool)
            if seconds > _HAND_OVER_SECONDS and not self._one_core:
                pool.rouse()
            elif alarm is not None:
                pool.returning.add(alarm)
        user.deliver(outcomes)

    def _offer(self, instances: Instances, pool: Pool) -> None:
        """Gives the next pool that wants a freed instance the first chance at it.

        The thread that freed it is already awake, and would otherwise take it back every time.
        """
        if instances in self._offered:
            return
        pools = list(self.pools.values())
        place = pools.index(pool)
        for other in pools[place + 1 :] + pools[:place]:
            if any(user.instances is instances for user in other.waiting) and other.rouse():
                self._offered[instances] = other
                return

    def _end_offers(self, pool: Pool) -> None:
        if pool in self._offered.values():
            self._offered = {key: to for key, to in self._offered.items() if to is not pool}
            for other in self.pools.values():
                if other is not pool:
                    other.rouse()
