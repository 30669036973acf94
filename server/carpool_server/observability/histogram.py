"""A histogram whose observations cost one list append, since each request makes several."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_FOLD_AT = 4096


class Snapshot(NamedTuple):
    bounds: Sequence[float]
    counts: Sequence[int]
    """For each bound, then for all above the last. They are not cumulative."""
    sum: float

    @property
    def total(self) -> int:
        return sum(self.counts)


class Histogram:
    """Any thread may `observe`. Whoever does must also see that `tidy` is called now and then."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._pending: list[float] = []
        self.observe = self._pending.append
        # Guards the next two, and removal from `_pending`. Appending needs no lock.
        self._lock = threading.Lock()
        self._counts = np.zeros(len(bounds) + 1, np.int64)
        self._sum = 0.0

    def tidy(self) -> None:
        if len(self._pending) >= _FOLD_AT:
            self.snapshot()

    def snapshot(self) -> Snapshot:
        with self._lock:
            if values := self._pending[:]:
                del self._pending[: len(values)]
                buckets = np.searchsorted(self._bounds, values)
                self._counts += np.bincount(buckets, minlength=len(self._counts))
                self._sum += sum(values)
            return Snapshot(self._bounds, self._counts.tolist(), self._sum)
