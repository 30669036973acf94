"""Counts the calls that a port refuses unread, and so cannot put down to any model."""

import threading
import time
from collections.abc import Callable, Iterable

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

REASONS = ("token", "streams", "decoding", "bytes", "connections")


class TurnedAway(Collector):
    def __init__(self, tell: Callable[[str], None] | None = None) -> None:
        self._tell = tell
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(REASONS, 0)
        self._last_times: dict[str, float] = {}

    def count(self, reason: str) -> None:
        with self._lock:
            self._counts[reason] += 1
            self._last_times[reason] = time.time()
        if self._tell:
            self._tell(reason)

    def so_far(self) -> dict[str, tuple[int, float]]:
        """For each reason that has come up: how often, and when it last did."""
        with self._lock:
            return {reason: (self._counts[reason], at) for reason, at in self._last_times.items()}

    def collect(self) -> Iterable[Metric]:
        text = "Calls that a port refused before it had read their request."
        family = CounterMetricFamily("carpool_turned_away", text, labels=["reason"])
        for reason, count in self._counts.items():
            family.add_metric([reason], count)
        yield family
