"""What holds up every request at once: a busy lane, garbage collection and a CPU quota."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from time import perf_counter

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector

from carpool_server.observability.metrics import add_histogram
from carpool_server.serving.histogram import Histogram
from carpool_server.serving.meters import SECONDS_BOUNDS

# The key in `cpu.stat` under cgroup v2 and v1, and its unit.
_THROTTLED_KEYS = {"throttled_usec": 1e-6, "throttled_time": 1e-9}


class Stalls(Collector):
    def __init__(self) -> None:
        self.lane_lag = Histogram(SECONDS_BOUNDS)
        self.gc_pause = Histogram(SECONDS_BOUNDS)
        self._gc_began = perf_counter()

    def on_lane_turn(self, seconds: float) -> None:
        self.lane_lag.observe(seconds)
        self.lane_lag.tidy()

    def on_gc(self, phase: str, _: object) -> None:
        """For `gc.callbacks`. It must not tidy: this thread may be holding the histogram's lock."""
        if phase == "start":
            self._gc_began = perf_counter()
        else:
            self.gc_pause.observe(perf_counter() - self._gc_began)

    def collect(self) -> Iterable[Metric]:
        for name, text, histogram in (
            ("lane_lag", "How long ready gRPC calls may have waited for the lane.", self.lane_lag),
            ("gc_pause", "Time for which a garbage collection stopped Python.", self.gc_pause),
        ):
            family = HistogramMetricFamily(f"carpool_{name}_seconds", text, labels=[])
            add_histogram(family, [], histogram.snapshot())
            yield family
        if (seconds := throttled_seconds()) is not None:
            text = "Time for which a CPU quota stopped this process's cgroup."
            yield CounterMetricFamily("carpool_cpu_throttled_seconds", text, seconds)


def throttled_seconds(
    cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> float | None:
    """Over this process's group and those above it, any of which may hold the quota."""
    found = [
        int(value) * _THROTTLED_KEYS[key]
        for group in _cpu_groups(cgroups, membership)
        for key, _, value in (line.partition(" ") for line in _lines(group / "cpu.stat"))
        if key in _THROTTLED_KEYS
    ]
    return sum(found) if found else None


def _cpu_groups(cgroups: Path, membership: Path) -> Iterator[Path]:
    """In a container, its own group is mounted as the root, and the longer paths do not exist."""
    for line in _lines(membership):
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            mount, own = cgroups / ("cpu" if controllers else ""), Path(path.lstrip("/"))
            yield from (mount / group for group in (own, *own.parents))


def _lines(file: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return file.read_text().splitlines()
    return []
