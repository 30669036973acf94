"""Rates and percentiles over the last few seconds, from counts that only ever grow."""

from collections import deque
from collections.abc import Callable
from functools import reduce
from typing import Generic, NamedTuple, TypeVar

from carpool_server.serving.histogram import Buckets
from carpool_server.serving.meters import VersionMeters

TICK_SECONDS = 2
WINDOW_TICKS = 5
_HISTORY_TICKS = 60

ReadingT = TypeVar("ReadingT")


class Readings(Generic[ReadingT]):
    """The readings of the last few ticks. One thread ticks, and any may look."""

    def __init__(self, read: Callable[[], ReadingT], first: ReadingT, now: float) -> None:
        self._read = read
        self._readings = deque([(now, first)], maxlen=WINDOW_TICKS + 1)

    def tick(self, now: float) -> tuple[float, ReadingT, ReadingT]:
        """Keeps a reading. Returns the seconds since the last one, that one and this one."""
        (then, old), new = self._readings[-1], self._read()
        self._readings.append((now, new))
        return now - then, old, new

    def span(self, now: float) -> tuple[float, ReadingT, ReadingT]:
        """The seconds since the oldest reading, that reading and a fresh one."""
        then, old = self._readings[0]
        return max(now - then, 1e-3), old, self._read()


class Recent(NamedTuple):
    """One version's traffic in the window. What needs traffic to be measured is `None` without."""

    requests_per_second: float
    failures_per_second: float
    p50_seconds: float | None
    p99_seconds: float | None
    rows_per_run: float | None
    requests_per_run: float | None


class _Totals(NamedTuple):
    latency: Buckets | None = None
    requests: int = 0
    failures: int = 0
    runs: int = 0
    rows: float = 0.0


class Traffic:
    """`since` is a time at which the version had served nothing."""

    def __init__(self, meters: VersionMeters, since: float) -> None:
        self._window = Readings(lambda: _totals(meters), _Totals(), since)
        self.history: deque[float] = deque(maxlen=_HISTORY_TICKS)
        """Requests a second in each tick, oldest first. Read a copy."""

    def tick(self, now: float) -> None:
        seconds, old, new = self._window.tick(now)
        if seconds >= TICK_SECONDS / 4:  # A version that has only just come has no rate yet.
            self.history.append(round((new.requests - old.requests) / seconds, 1))

    def recent(self, now: float) -> Recent:
        seconds, old, new = self._window.span(now)
        requests, failures = new.requests - old.requests, new.failures - old.failures
        runs, p50, p99 = new.runs - old.runs, None, None
        if new.latency and requests > failures:
            latency = new.latency.minus(old.latency) if old.latency else new.latency
            p50, p99 = latency.quantile(0.5), latency.quantile(0.99)
        return Recent(
            requests / seconds,
            failures / seconds,
            p50,
            p99,
            (new.rows - old.rows) / runs if runs else None,
            (requests - failures) / runs if runs else None,
        )


def _totals(meters: VersionMeters) -> _Totals:
    by_api = list(meters.requests.values())
    if not by_api:
        return _Totals()
    latency = reduce(Buckets.plus, (meter.latency.snapshot() for meter in by_api))
    failures, sizes = meters.requests.failures(), meters.batch_size.snapshot()
    return _Totals(latency, latency.total + failures, failures, sizes.total, sizes.sum)
