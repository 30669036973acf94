"""Keeps the server's memory within `memory_budget`, by having models put to sleep.

It goes by what the system says is resident, not by a sum of estimates. Loads take turns, so that
only one at a time can overshoot, and so that what each one costs can be told.
"""

import contextlib
import gc
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator
from time import monotonic

from carpool_server.models.discovery.found import FoundVersion
from carpool_server.models.lifecycle.memory import trim_heap
from carpool_server.models.recipes import Recipe

logger = logging.getLogger(__name__)

PATIENCE_SECONDS = 5.0
"""How long a load waits for the one before it, and for a busy model to fall idle."""
_LOOK_AGAIN_SECONDS = 0.02
# A loader holds the file's bytes and the weights made from them at once.
_PEAK_PER_BYTE_ON_DISK = 2


class Budget:
    """`unload_one` unloads the least recently used idle version, and says whether there was one.

    It is told whether to spare the most recently used. `any_busy` says whether waiting could help.
    """

    def __init__(
        self,
        limit: int,
        used: Callable[[], int],
        unload_one: Callable[[bool], bool],
        any_busy: Callable[[], bool],
        stopping: threading.Event,
    ) -> None:
        self._limit = limit
        self._used = used
        self._unload_one = unload_one
        self._any_busy = any_busy
        self._stopping = stopping
        self._has_warned = False
        self._costs: dict[str, int] = {}
        self._changed = threading.Condition()  # Guards the rest.
        self._queue: deque[object] = deque()
        # For each load under way, when it began and what it is expected to need.
        self._loads: dict[object, tuple[float, int]] = {}

    @contextlib.contextmanager
    def room_for(self, recipe: Recipe) -> Iterator[None]:
        """Leave it once `used` counts what was loaded."""
        need = max(_PEAK_PER_BYTE_ON_DISK * _size(recipe.found), self._costs.get(recipe.name, 0))
        with self._changed:
            self._queue.append(turn := object())
            while self._queue[0] is not turn or self._a_load_is_prompt():
                self._changed.wait(PATIENCE_SECONDS / 10)
            reserved = sum(needs for _, needs in self._loads.values())
        try:
            self._make_room(need + reserved)
        finally:
            with self._changed:
                self._loads[self._queue.popleft()] = monotonic(), need
        before = self._used()
        try:
            yield
            self._costs[recipe.name] = self._used() - before
        finally:
            with self._changed:
                del self._loads[turn]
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

    def _make_room(self, need: int) -> None:
        give_up_at = monotonic() + PATIENCE_SECONDS
        while not self._shrink_to(self._limit - need, spare_latest=False):
            if self._used() <= self._limit or not self._any_busy() or monotonic() > give_up_at:
                return
            if self._stopping.wait(_LOOK_AGAIN_SECONDS):
                return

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
