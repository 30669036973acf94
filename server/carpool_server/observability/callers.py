"""Counts callers' requests over the whole server, through swaps and unloads."""

from collections.abc import Iterable
from typing import NamedTuple

from carpool_server.serving.meters import NODE_API, PYTHON_API, RequestMeters

# A replaced version goes on answering what it had accepted, so it is read for this long after.
_DRAIN_SECONDS = 120.0


class Counts(NamedTuple):
    requests: int = 0
    failures: int = 0


class CallerCounts:
    """A request counts once, and what models call for it not at all. It needs a lock."""

    def __init__(self) -> None:
        self._last_served: dict[int, tuple[RequestMeters, float]] = {}
        self._retired = Counts()

    def note_served(self, served: Iterable[RequestMeters], now: float) -> None:
        self._last_served.update({id(meters): (meters, now) for meters in served})
        for key, (meters, then) in list(self._last_served.items()):
            if now - then > _DRAIN_SECONDS:
                self._retired = _added(self._retired, meters)
                del self._last_served[key]

    def read(self) -> Counts:
        counts = self._retired
        for meters, _ in self._last_served.values():
            counts = _added(counts, meters)
        return counts


def _added(counts: Counts, meters: RequestMeters) -> Counts:
    requests, failures = counts
    for name, meter in dict(meters).items():
        if name.partition("/")[0] not in (NODE_API, PYTHON_API):
            failed = sum(dict(meter.failures).values())
            requests += meter.latency.snapshot().total + failed
            failures += failed
    return Counts(requests, failures)
