"""The thread that keeps time for whatever is "recent", so that no request has to."""

import gc
import threading
from collections.abc import Callable, Mapping
from time import monotonic, process_time
from typing import NamedTuple

from carpool_batching import Scheduler
from carpool_server.observability.callers import CallerCounts
from carpool_server.observability.stalls import Stalls, throttled_seconds
from carpool_server.observability.traffic import TICK_SECONDS, Readings, Traffic
from carpool_server.observability.turned_away import TurnedAway
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.meters import VersionMeters


class Vitals(NamedTuple):
    """The whole server's totals. Over a window, seconds become shares of the time."""

    cpu_seconds: float
    lane_seconds: float
    gc_seconds: float
    throttled_seconds: float | None
    pool_seconds: Mapping[str, float]
    unrouted_requests: int
    unserved: Mapping[str, int]
    """Those of them that named each model."""
    requests: int
    failures: int


class Monitor:
    def __init__(self, gateway: Gateway, scheduler: Scheduler, turned_away: TurnedAway) -> None:
        self._registry = gateway.registry
        self._scheduler = scheduler
        self._unrouted = gateway.unrouted
        self.failures = gateway.failures
        self.turned_away = turned_away
        self.stalls = Stalls()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="carpool-monitor", daemon=True)
        self.started = monotonic()
        self._lock = threading.Lock()  # Guards the next two.
        self._callers = CallerCounts()
        self._traffic: dict[VersionMeters, tuple[str, Traffic]] = {}
        # The rest is written by `tick` alone.
        self.vitals = Readings(self._read_vitals, self._read_vitals(), self.started)
        self._minute_began = self.started
        self._registry.on_change(self._note_versions)

    def start(self, on_tick: Callable[[float], None]) -> None:
        self._on_tick = on_tick
        gc.callbacks.append(self.stalls.on_gc)
        self._thread.start()

    def stop(self) -> None:
        if self._thread.is_alive():
            self._stopping.set()
            self._thread.join()
            gc.callbacks.remove(self.stalls.on_gc)

    def traffic(self, meters: VersionMeters) -> Traffic:
        return known[1] if (known := self._traffic.get(meters)) else Traffic(meters, monotonic())

    def tick(self, now: float) -> None:
        self.vitals.tick(now)  # Reading the pauses also keeps their histogram's memory bounded.
        self.failures.keep_only(self._registry.entries)
        self._note_versions()
        served = self._traffic
        for _, traffic in served.values():
            traffic.tick(now)
        if now - self._minute_began >= 60:
            self._minute_began = now
            for meters in served:
                meters.slowest.next_minute()

    def _note_versions(self) -> None:
        """A version's rate counts from when it came, and continues the chart of one it replaced."""
        with self._lock:
            versions, before, now = self._registry.served_versions(), self._traffic, monotonic()
            self._traffic = served = {
                v.meters: before.get(v.meters) or (v.name, Traffic(v.meters, now)) for v in versions
            }
            self._callers.note_served((meters.requests for meters in served), now)
            gone = dict(known for meters, known in before.items() if meters not in served)
            for name, traffic in served.values():
                if name in gone and not traffic.history:
                    traffic.history.extend(gone[name].history)

    def _run(self) -> None:
        while not self._stopping.wait(TICK_SECONDS):
            self.tick(now := monotonic())
            self._on_tick(now)

    def _read_vitals(self) -> Vitals:
        with self._lock:
            served = self._callers.read()
        unrouted = self._unrouted.failures()
        refused = unrouted + sum(count for count, _ in self.turned_away.so_far().values())
        return Vitals(
            process_time(),
            self.stalls.lane_lag.snapshot().sum,
            self.stalls.gc_pause.snapshot().sum,
            throttled_seconds(),
            {name: usage.busy_seconds for name, usage in self._scheduler.usage().items()},
            unrouted,
            self.failures.unserved(),
            served.requests + refused,
            served.failures + refused,
        )
