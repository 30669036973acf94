"""Whether more requests are about to come.

Many clients send their next request as soon as they have an answer. Recent batches show how many
rows such callers keep in the system at their peak. By Little's law they also show how long a
caller stays away. If that is short, those who are missing now will soon be back. Independent
arrivals look like callers who stay away for long, and nobody waits for those.
"""

import math
from collections import deque
from dataclasses import dataclass

from carpool_batching.policy.base import Batch

_BATCHES_KEPT = 32
_BATCHES_NEEDED = 4


@dataclass(slots=True)
class _Ended:
    time: float
    rows: int
    row_seconds: float
    run_seconds: float


class Demand:
    def __init__(self) -> None:
        self._ended: deque[_Ended] = deque(maxlen=_BATCHES_KEPT)
        self._present: deque[int] = deque(maxlen=_BATCHES_KEPT)
        self._rows = 0
        self._row_seconds = 0.0
        self.peak_rows = 0
        self.last_ended = -math.inf

    def record(self, batch: Batch, present_rows: int, now: float) -> None:
        """`present_rows` were queued or running as `batch` ended."""
        self._rows += batch.rows
        # Time from before the record began, such as a slow first run, is not part of it.
        began = self._ended[0].time if self._ended else now
        for task in batch.tasks:
            self._row_seconds += task.rows * (
                now - (task.arrived if task.arrived > began else began)
            )
        self._ended.append(_Ended(now, self._rows, self._row_seconds, now - batch.started))
        self._present.append(present_rows)
        self.peak_rows = present_rows if present_rows >= self.peak_rows else max(self._present)
        self.last_ended = now

    def seconds_away(self, now: float) -> float:
        """The mean time from a caller's answer to its next request."""
        if len(self._ended) < _BATCHES_NEEDED:
            return math.inf
        first, last = self._ended[0], self._ended[-1]
        # Time since the last batch counts only once it is longer than the record itself.
        span = max(last.time - first.time, now - last.time)
        row_seconds_away = self.peak_rows * span - (last.row_seconds - first.row_seconds)
        return max(0.0, row_seconds_away / (last.rows - first.rows))

    def longest_run(self) -> float:
        """Of the recent batches, by the clock."""
        return max([ended.run_seconds for ended in self._ended], default=0.0)

    def forget(self) -> None:
        """The callers have gone."""
        self._ended.clear()
        self._present.clear()
        self.peak_rows = 0
