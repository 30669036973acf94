"""A histogram whose observations cost one list append, since each request makes several."""

import operator
import threading
from bisect import bisect_left
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

_FOLD_AT = 4096


class Buckets(NamedTuple):
    bounds: Sequence[float]
    counts: Sequence[int]
    """For each bound, then for all above the last. They are not cumulative."""
    sum: float

    @property
    def total(self) -> int:
        return sum(self.counts)

    def plus(self, other: "Buckets") -> "Buckets":
        counts = list(map(operator.add, self.counts, other.counts))
        return Buckets(self.bounds, counts, self.sum + other.sum)

    def minus(self, earlier: "Buckets") -> "Buckets":
        counts = list(map(operator.sub, self.counts, earlier.counts))
        return Buckets(self.bounds, counts, self.sum - earlier.sum)

    def coarser(self, every: int) -> "Buckets":
        """Joins each `every` buckets into one. It must divide the number of bounds."""
        counts = [sum(self.counts[i : i + every]) for i in range(0, len(self.counts), every)]
        return Buckets(self.bounds[every - 1 :: every], counts, self.sum)

    def quantile(self, share: float) -> float:
        """As Prometheus estimates it, and so never past the last bound. It must not be empty."""
        below = [0, *accumulate(self.counts)]
        rank = share * below[-1]
        bucket = bisect_left(below, rank) - 1
        if bucket == len(self.bounds):
            return self.bounds[-1]
        low, high = self.bounds[bucket - 1] if bucket else 0.0, self.bounds[bucket]
        return low + (high - low) * (rank - below[bucket]) / self.counts[bucket]


class Histogram:
    """Any thread may `observe`. Whoever does must also see that `tidy` is called now and then."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = bounds
        self._pending: list[float] = []
        self.observe = self._pending.append
        self.observe_all = self._pending.extend
        # Guards the next two, and removal from `_pending`. Appending needs no lock.
        self._lock = threading.Lock()
        self._counts = np.zeros(len(bounds) + 1, np.int64)
        self._sum = 0.0

    def tidy(self) -> None:
        if len(self._pending) >= _FOLD_AT:
            self.snapshot()

    def snapshot(self) -> Buckets:
        with self._lock:
            if values := self._pending[:]:
                del self._pending[: len(values)]
                buckets = np.searchsorted(self._bounds, values)
                self._counts += np.bincount(buckets, minlength=len(self._counts))
                self._sum += sum(values)
            return Buckets(self._bounds, self._counts.tolist(), self._sum)
