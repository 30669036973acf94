"""The slowest requests of each of the last few minutes. Their data is never kept."""

import threading
from collections import deque
from itertools import chain
from operator import attrgetter
from typing import NamedTuple

from carpool_batching import RunMetadata
from carpool_batching.core.layout import Layout

KEPT_PER_MINUTE = 5
MINUTES_KEPT = 15

_seconds = attrgetter("seconds")


class SlowRequest(NamedTuple):
    seconds: float
    ended: float
    """In seconds of `time.time`."""
    id: str
    api: str
    layout: Layout
    status: str
    run: RunMetadata | None
    """`None` if it failed."""


class SlowestRequests:
    """Each minute has its own places, so that one bad moment does not hide all that follow it."""

    def __init__(self) -> None:
        self.bar = 0.0
        """Seconds that a request must exceed to be worth `add`. It is read without the lock."""
        self._lock = threading.Lock()
        self._minutes: deque[list[SlowRequest]] = deque([[]], maxlen=MINUTES_KEPT)

    def add(self, request: SlowRequest) -> None:
        with self._lock:
            minute = self._minutes[-1]
            minute.append(request)
            minute.sort(key=_seconds, reverse=True)
            del minute[KEPT_PER_MINUTE:]
            if len(minute) == KEPT_PER_MINUTE:
                self.bar = minute[-1].seconds

    def next_minute(self) -> None:
        with self._lock:
            self._minutes.append([])
            self.bar = 0.0

    def slowest_first(self) -> list[SlowRequest]:
        with self._lock:
            return sorted(chain.from_iterable(self._minutes), key=_seconds, reverse=True)
