"""What is counted about one model version. The counts go when the version does."""

import threading
from collections import Counter
from collections.abc import Callable
from itertools import pairwise
from time import monotonic

from carpool_batching import CloseReason, Code, Drop, Observer, RunReport
from carpool_server.serving.histogram import Histogram
from carpool_server.serving.slowest import SlowestRequests

SECONDS_BOUNDS = (
    *(50e-6, 100e-6, 250e-6, 500e-6, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5),
    *(1.0, 2.5, 5.0, 10.0, 30.0, 60.0),
)
# The status page gives percentiles as plain numbers, so latency is counted finer than exported.
LATENCY_SPLITS = 10
_LATENCY_BOUNDS = tuple(
    high - (high - low) * step / LATENCY_SPLITS
    for low, high in pairwise((0.0, *SECONDS_BOUNDS))
    for step in reversed(range(LATENCY_SPLITS))
)
ROWS_BOUNDS = tuple(float(2**power) for power in range(11))
_TIDY_EVERY_ROWS = 256
NODE_API, PYTHON_API = "Graph", "Python"
"""Label the calls of a pipeline and of a Python model, in the meters of the models called."""


class RequestMeter:
    """The requests that came through one API, such as `Run`."""

    def __init__(self) -> None:
        self.latency = Histogram(_LATENCY_BOUNDS)
        """Of those that succeeded."""
        self.failures: Counter[Code] = Counter()
        self.failed_seconds = 0.0
        self._lock = threading.Lock()

    def failed(self, code: Code, seconds: float = 0.0, count: int = 1) -> None:
        with self._lock:
            self.failures[code] += count
            self.failed_seconds += seconds * count


class RequestMeters(dict[str, RequestMeter]):
    """By API, or by `API/signature`. Read a copy, since any thread may add one."""

    def __missing__(self, api: str) -> RequestMeter:
        return self.setdefault(api, RequestMeter())

    def failures(self) -> int:
        return sum(sum(dict(meter.failures).values()) for meter in list(self.values()))


class VersionMeters(Observer):
    def __init__(self) -> None:
        self.requests = RequestMeters()
        self.slowest = SlowestRequests()
        self.queue_seconds = Histogram(SECONDS_BOUNDS)
        self.compute_seconds = Histogram(SECONDS_BOUNDS)
        self.batch_size = Histogram(ROWS_BOUNDS)
        self.run_listeners: list[Callable[[RunReport], None]] = []
        self.has_answered = False
        """Whether any run has succeeded, even one from before it took traffic."""
        self.answers_after_runs = False
        """Whether a run that succeeds proves nothing, since its answers or errors come later."""
        self.on_first_answer: Callable[[], object] | None = None
        self.last_used = monotonic()
        """When its latest run ended, or else its load."""
        self.sleeps = 0
        self._lock = threading.Lock()  # Guards writes to the rest.
        self.batches: Counter[CloseReason] = Counter()
        self.drops: Counter[Drop] = Counter()
        self.elements = self.padding_elements = self.padding_rows = 0
        self.reruns = self.failed_runs = 0
        self._rows_since_tidy = 0

    def answered(self) -> None:
        if not self.has_answered:
            self.has_answered = True
            if tell := self.on_first_answer:
                tell()

    def on_run(self, report: RunReport) -> None:
        self.last_used = monotonic()
        self.compute_seconds.observe(report.seconds)
        self.batch_size.observe(report.rows)
        with self._lock:
            self.batches[report.close_reason] += not report.rerun
            self.reruns += report.rerun
            self.failed_runs += report.failed
            self.elements += report.elements
            self.padding_elements += report.padding_elements
            self.padding_rows += report.padding_rows
            self._rows_since_tidy += report.rows or 1
        if not (self.has_answered or report.failed or self.answers_after_runs):
            self.answered()
        for listener in self.run_listeners:
            listener(report)
        if self._rows_since_tidy >= _TIDY_EVERY_ROWS:
            self._rows_since_tidy = 0
            self.tidy()

    def on_drop(self, reason: Drop) -> None:
        with self._lock:
            self.drops[reason] += 1

    def tidy(self) -> None:
        """Keeps the histograms' memory bounded when nobody reads them."""
        self.queue_seconds.tidy()
        self.compute_seconds.tidy()
        self.batch_size.tidy()
        for meter in list(self.requests.values()):
            meter.latency.tidy()
