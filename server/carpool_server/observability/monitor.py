"""The thread that keeps time for whatever is "recent", so that no request has to."""

import gc
import threading
from collections.abc import Mapping
from time import monotonic, process_time
from typing import NamedTuple

from carpool_batching import Scheduler
from carpool_server.observability.stalls import Stalls, throttled_seconds
from carpool_server.observability.traffic import TICK_SECONDS, Readings, Traffic
from carpool_server.serving.meters import RequestMeters, VersionMeters
from carpool_server.serving.registry import Registry


class Vitals(NamedTuple):
    """The whole server's totals. Over a window, seconds become shares of the time."""

    cpu_seconds: float
    lane_seconds: float
    gc_seconds: float
    throttled_seconds: float | None
    pool_seconds: Mapping[str, float]
    unrouted_requests: int


class Monitor:
    """`unrouted` counts the requests that named no loaded version."""

    def __init__(self, registry: Registry, scheduler: Scheduler, unrouted: RequestMeters) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._unrouted = unrouted
        self.stalls = Stalls()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="carpool-monitor", daemon=True)
        self.started = monotonic()
        # The rest is written by `tick` alone.
        self.vitals = Readings(self._read_vitals, self._read_vitals(), self.started)
        self._traffic: dict[VersionMeters, Traffic] = {}
        self._last_tick = self._minute_began = self.started

    def start(self) -> None:
        gc.callbacks.append(self.stalls.on_gc)
        self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._stopping.set()
            self._thread.join()
            gc.callbacks.remove(self.stalls.on_gc)

    def traffic(self, meters: VersionMeters) -> Traffic:
        return self._traffic.get(meters) or Traffic(meters, since=self._last_tick)

    def tick(self, now: float) -> None:
        self.vitals.tick(now)  # Reading the pauses also keeps their histogram's memory bounded.
        served = [version.meters for version in self._registry.served_versions()]
        self._traffic = {meters: self.traffic(meters) for meters in served}
        self._last_tick = now
        for traffic in self._traffic.values():
            traffic.tick(now)
        if now - self._minute_began >= 60:
            self._minute_began = now
            for meters in served:
                meters.slowest.next_minute()

    def _run(self) -> None:
        while not self._stopping.wait(TICK_SECONDS):
            self.tick(monotonic())

    def _read_vitals(self) -> Vitals:
        return Vitals(
            process_time(),
            self.stalls.lane_lag.snapshot().sum,
            self.stalls.gc_pause.snapshot().sum,
            throttled_seconds(),
            {name: usage.busy_seconds for name, usage in self._scheduler.usage().items()},
            self._unrouted.failures(),
        )
