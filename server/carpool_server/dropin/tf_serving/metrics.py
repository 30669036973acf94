"""TF Serving's Prometheus metrics, under its names and with its buckets.

Its counters do not end in `_total`, which prometheus-client adds to anything that it knows to be a
counter, so they are exported as untyped. A label never holds a caller's text: a model that the
server does not have is counted under the empty name.
"""

import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily, UnknownMetricFamily
from prometheus_client.registry import Collector

from carpool_batching import CloseReason, RunMetadata, RunReport
from carpool_server.protocols.tf_serving.apis import METADATA, MULTI_INFERENCE, STATUS
from carpool_server.serving.gateway import Header
from carpool_server.serving.histogram import Histogram
from carpool_server.serving.registry import Registry

_PREFIX = ":tensorflow:serving:"
_MICROSECONDS = 1e6
_MODEL_LABELS = ("model_name", "model")


def _buckets(first: float, factor: float, count: int) -> list[float]:
    return [first * factor**index for index in range(count)]


class _Family(NamedTuple):
    help: str
    labels: Sequence[str] = ()
    buckets: Sequence[float] = ()
    """A counter has none."""


_LATENCY, _ROWS = _buckets(10, 1.8, 33), _buckets(1, 2, 14)
_FAMILIES = {
    "request_count": _Family("Requests answered.", ["model_name", "status"]),
    "request_latency": _Family(
        "Microseconds to answer a request that succeeded.",
        ["model_name", "API", "entrypoint"],
        _LATENCY,
    ),
    "runtime_latency": _Family(
        "Microseconds in the queue and the model.", ["model_name", "API", "runtime"], _LATENCY
    ),
    "request_example_counts": _Family(
        "Examples in a MultiInference request.", ["model"], _buckets(1, 2, 15)
    ),
    "request_example_count_total": _Family("Examples in all MultiInference requests.", ["model"]),
    "model_warmup_latency": _Family(
        "Microseconds to replay a version's warm-up records.", ["model_path", "status"], _LATENCY
    ),
    "batching_session:queuing_latency": _Family(
        "Microseconds that a request waited for its batch to start.",
        ["thread_pool_name"],
        _buckets(100, 1.2, 52),
    ),
    "batching_session:wrapped_run_count": _Family("Batches run."),
    "batching_session:input_batch_size": _Family("Callers' rows in a batch.", (), _ROWS),
    "batching_session:processed_batch_size": _Family("Rows in a batch, once padded.", (), _ROWS),
    "batching_session:padding_size": _Family(
        "Rows of padding in a batch.", ["execution_batch_size"], _ROWS
    ),
}


class TfMetrics(Collector):
    """Any thread may record. Unlike Carpool's own metrics, these carry on across versions."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry
        # Both are keyed by a family's name and then its labels' values.
        self._histograms: dict[tuple[str, ...], Histogram] = {}
        self._counts: Counter[tuple[str, ...]] = Counter()
        self._counting = threading.Lock()

    def count(self, header: Header, status: str) -> None:
        """TF Serving counts every REST request, and those of three gRPC methods."""
        if header.api not in (MULTI_INFERENCE, METADATA, STATUS):
            model = header.model if header.model in self._registry.entries else ""
            self._add(1, "request_count", model, status)

    def succeeded(self, header: Header, seconds: float, run: RunMetadata) -> None:
        api, model = header.api, header.model
        entrypoint = "REST" if api.islower() else "GRPC"
        runtime = run.queue_seconds + run.compute_seconds
        self._add(1, "request_count", model, "OK")
        self._observe(seconds * _MICROSECONDS, "request_latency", model, api, entrypoint)
        self._observe(runtime * _MICROSECONDS, "runtime_latency", model, api.title(), "TF1")
        if run.close_reason is not CloseReason.UNBATCHED:
            self._observe(run.queue_seconds * _MICROSECONDS, "batching_session:queuing_latency", "")

    def count_examples(self, model: str, examples: int) -> None:
        self._observe(examples, "request_example_counts", model)
        self._add(examples, "request_example_count_total", model)

    def warmed_up(self, path: str, status: str, seconds: float) -> None:
        self._observe(seconds * _MICROSECONDS, "model_warmup_latency", path, status)

    def on_run(self, report: RunReport) -> None:
        if report.close_reason is not CloseReason.UNBATCHED:
            padded = report.rows + report.padding_rows
            self._add(1, "batching_session:wrapped_run_count")
            self._observe(report.rows, "batching_session:input_batch_size")
            self._observe(padded, "batching_session:processed_batch_size")
            self._observe(report.padding_rows, "batching_session:padding_size", str(padded))

    def collect(self) -> Iterable[Metric]:
        self._forget_removed_models()
        with self._counting:
            counts = dict(self._counts)
        for name, (text, labels, buckets) in _FAMILIES.items():
            if buckets:
                yield self._histogram_family(name)
                continue
            counter = UnknownMetricFamily(_PREFIX + name, text, labels=labels)
            for key, count in counts.items():
                if key[0] == name:
                    counter.add_metric(key[1:], count)
            yield counter

    def _histogram_family(self, name: str) -> Metric:
        text, labels, buckets = _FAMILIES[name]
        family = HistogramMetricFamily(_PREFIX + name, text, labels=labels)
        bounds = [*(f"{bound:g}" for bound in buckets), "+Inf"]
        for key, histogram in self._histograms.copy().items():
            if key[0] == name:
                _, counts, total = histogram.snapshot()
                family.add_metric(
                    key[1:], list(zip(bounds, accumulate(counts), strict=True)), total
                )
        return family

    def _forget_removed_models(self) -> None:
        known = {"", *self._registry.entries}
        with self._counting:
            for series in (self._counts, self._histograms):
                for key in list(series):
                    labels = _FAMILIES[key[0]].labels
                    if labels and labels[0] in _MODEL_LABELS and key[1] not in known:
                        del series[key]

    def _add(self, amount: int, *key: str) -> None:
        with self._counting:
            self._counts[key] += amount

    def _observe(self, value: float, *key: str) -> None:
        histogram = self._histograms.get(key)
        if histogram is None:
            histogram = self._histograms.setdefault(key, Histogram(_FAMILIES[key[0]].buckets))
        histogram.observe(value)
        histogram.tidy()
