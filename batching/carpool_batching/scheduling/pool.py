"""A named set of threads, shared among sessions by the compute time that each has had.

A run that goes on for long may never end, so it then counts against the pool's size only for its
own model, and a thread is added for the others. The threads are bounded by the users' instances.

All state here is guarded by the scheduler's lock.
"""

import logging
import threading
from collections import Counter
from collections.abc import Callable
from queue import SimpleQueue
from typing import NamedTuple, TypeAlias

from carpool_batching.core.options import PoolOptions
from carpool_batching.policy import Batch, Instances
from carpool_batching.scheduling.schedulable import Schedulable

logger = logging.getLogger(__name__)

LONG_RUN_SECONDS = 1.0
_WATCH_EVERY_SECONDS = 0.1

# An idle thread sleeps on its own one of these.
Alarm: TypeAlias = SimpleQueue[None]


class PoolUsage(NamedTuple):
    threads: int
    busy_threads: int
    busy_seconds: float
    """Summed over threads and counted while they run, so its rate is the utilisation."""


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
        self.users: dict[Schedulable, float] = {}
        self.waiting: set[Schedulable] = set()
        self._front = 0.0

    def expect(self, user: Schedulable) -> None:
        """Notes that `user` has work. The time for which it had none earns it no credit."""
        self.waiting.add(user)
        self.users[user] = max(self.users.get(user, 0.0), self._front)

    def in_turn(self, now: float) -> list[Schedulable]:
        """Those with work and a free instance, least served first."""
        ready = [user for user in self.waiting if user.instances.any_free]
        if self.is_stretched and ready:
            self._watch()
            ready = self._with_room(ready, now)
        if len(ready) > 1:
            ready.sort(key=lambda user: self.users[user] + _running_seconds(user, now))
        return ready

    def begin(self, user: Schedulable) -> None:
        self._front = max(self._front, self.users[user])
        self.busy_threads += 1

    def end(self, user: Schedulable, seconds: float) -> None:
        self.users[user] += seconds
        self.busy_threads -= 1
        self.busy_seconds += seconds

    def rouse(self) -> bool:
        """Gets one more thread to look for work, if there is any, and says whether one will."""
        for user in self.waiting:
            if user.instances.any_free:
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

    def leave(self, user: Schedulable) -> list[threading.Thread]:
        """Forgets a user. After the last one the threads end; they are returned to be joined."""
        self.waiting.discard(user)
        if self.users.pop(user, None) is None or self.users:
            return []
        ending, self.threads, self.is_stretched = self.threads, [], False
        if self._watcher is not None:
            ending.append(self._watcher)
            self._watcher = None
            self._watcher_dismissed.notify_all()
        while self.sleeping:
            self.sleeping.pop().put(None)
        return ending

    def usage(self, now: float) -> PoolUsage:
        unfinished = sum(now - batch.started for _, batch in self._running())
        return PoolUsage(self.options.threads, self.busy_threads, self.busy_seconds + unfinished)

    def _running(self) -> list[tuple[Instances, Batch]]:
        return [
            (instances, batch)
            for instances in {user.instances for user in self.users}
            for batch in instances.running
            if batch.tasks[0].plan.pool == self.name
        ]

    def _long_runs(self, now: float) -> Counter[Instances]:
        return Counter(
            instances
            for instances, batch in self._running()
            if now - batch.started >= LONG_RUN_SECONDS
        )

    def _with_room(self, users: list[Schedulable], now: float) -> list[Schedulable]:
        """Those for which the pool is not full, once other models' long runs are left out."""
        long_runs = self._long_runs(now)
        room = self.options.threads - self.busy_threads + long_runs.total()
        return [user for user in users if long_runs[user.instances] < room]

    def _watch(self) -> None:
        if self._watcher is None:
            self._watcher = self._spawn("watcher", self._stretch_while_work_waits)

    def _stretch_while_work_waits(self) -> None:
        with self._lock:
            while self._watcher is threading.current_thread():
                self._watcher_dismissed.wait(_WATCH_EVERY_SECONDS)
                if ready := [user for user in self.waiting if user.instances.any_free]:
                    self._stretch_for(ready)
                elif self._watcher is threading.current_thread():
                    self._watcher = None

    def _stretch_for(self, ready: list[Schedulable]) -> None:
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


def _running_seconds(user: Schedulable, now: float) -> float:
    return sum(now - batch.started for batch in user.instances.running)
