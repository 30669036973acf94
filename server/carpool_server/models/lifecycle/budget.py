"""Keeps the server's memory within `memory_budget`, by having models put to sleep.

It goes by what the system says is resident, not by a sum of estimates. Loads take turns, so that
only one at a time can overshoot, and so that what each one costs can be told.
"""

import bisect
import contextlib
import gc
import itertools
import logging
import threading
from collections.abc import Callable, Iterator
from time import monotonic
from typing import NamedTuple

from carpool_server.models.discovery.found import FoundVersion
from carpool_server.models.lifecycle.memory import trim_heap
from carpool_server.models.recipes import Recipe
from carpool_server.serving.served import ServedVersion

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0
"""How long a load waits for the one before it, and for a busy model that may never fall idle."""
_LOOK_AGAIN_SECONDS = 0.02
# A loader holds the file's bytes and the weights made from them at once.
_PEAK_PER_BYTE_ON_DISK = 2


class _Turn(NamedTuple):
    is_on_demand: bool
    number: int


class MemoryBudget:
    """`unload_one` unloads the least recently used idle version, and says whether there was one.

    It is told whether to spare the most recently used. `may_sleep` lists all that it could unload
    once they were idle.
    """

    def __init__(
        self,
        limit: int,
        used: Callable[[], int],
        unload_one: Callable[[bool], bool],
        may_sleep: Callable[[], list[ServedVersion]],
        stopping: threading.Event,
    ) -> None:
        self._limit = limit
        self._used = used
        self._unload_one = unload_one
        self._may_sleep = may_sleep
        self._stopping = stopping
        self._has_warned = False
        self._costs: dict[str, int] = {}
        self._changed = threading.Condition()  # Guards the rest.
        self._turns = itertools.count()
        self._queue: list[_Turn] = []
        # For each load under way, when it began and the most that it is expected to need.
        self._loads: dict[_Turn, tuple[float, int]] = {}

    @contextlib.contextmanager
    def room_for(self, recipe: Recipe, is_on_demand: bool) -> Iterator[None]:
        """Leave it once `used` counts what was loaded.

        Callers can ask for any number of loads, so those `is_on_demand` wait for as long as that
        can help. What the owner has published goes first, and is never held up for long.
        """
        need = max(_PEAK_PER_BYTE_ON_DISK * _size(recipe.found), self._costs.get(recipe.name, 0))
        # Files say little of a model that is code, so beside a first load others allow for more.
        most = need if recipe.name in self._costs else max([need, *self._costs.values()])
        with self._changed:
            bisect.insort(self._queue, turn := _Turn(is_on_demand, next(self._turns)))
        try:
            self._wait_for_room(turn, need, most)
            before = self._used()
            yield
            self._costs[recipe.name] = self._used() - before
        finally:
            with self._changed:
                if self._loads.pop(turn, None) is None:
                    self._queue.remove(turn)
                self._changed.notify_all()

    def enforce(self) -> None:
        """For what has grown since it was loaded."""
        if not (self._queue or self._a_load_is_prompt()):
            fits = self._shrink_to(self._limit, spare_latest=True)
            if not (fits or self._has_warned):
                logger.warning(
                    "The server holds %.0f MiB, over its memory_budget of %.0f MiB, and has no "
                    'idle model to unload; only those with load = "on_demand" or idle_unload_s are',
                    *(self._used() / 2**20, self._limit / 2**20),
                )
            self._has_warned = not fits

    def _a_load_is_prompt(self) -> bool:
        with self._changed:
            return any(monotonic() < began + PATIENCE_SECONDS for began, _ in self._loads.values())

    def _wait_for_room(self, turn: _Turn, need: int, most: int) -> None:
        since = None
        while True:
            with self._changed:
                while self._queue[0] != turn or self._a_load_is_prompt():
                    self._changed.wait(PATIENCE_SECONDS / 10)
                reserved = sum(needs for _, needs in self._loads.values())
                self._loads[self._queue.pop(0)] = monotonic(), most
            since = since or monotonic()
            self._shrink_to(self._limit - reserved - need, spare_latest=False)
            if self._used() + reserved <= self._limit:
                return
            if not self._is_worth_waiting(turn, monotonic() - since, others_load=reserved > 0):
                return
            with self._changed:
                del self._loads[turn]
                bisect.insort(self._queue, turn)
            self._stopping.wait(_LOOK_AGAIN_SECONDS)

    def _is_worth_waiting(self, turn: _Turn, waited: float, others_load: bool) -> bool:
        if self._stopping.is_set():
            return False
        busy = self._may_sleep()
        if waited < PATIENCE_SECONDS:
            return others_load or bool(busy)
        waits = turn.is_on_demand and (others_load or not all(v.may_await_others for v in busy))
        if waits and not self._has_warned:
            logger.warning("Requests are waiting, as memory_budget is full of models that are busy")
            self._has_warned = True
        return waits

    def _shrink_to(self, most: int, spare_latest: bool) -> bool:
        while self._used() > most:
            if not self._unload_one(spare_latest):
                return False
            trim_heap()
            if self._used() > most:  # Python and PyTorch models sit in reference cycles.
                gc.collect()
                trim_heap()
        return True


def _size(found: FoundVersion) -> int:
    """Of its files. If they cannot be read, the load will say so."""
    size, top = 0, found.folder if found.owns_folder else found.path
    with contextlib.suppress(OSError):
        for path in (top, *top.rglob("*")) if top else ():
            size += path.stat().st_size
    return size
