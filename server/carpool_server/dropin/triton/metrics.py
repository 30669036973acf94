"""Each version's meters as Triton's `nv_inference_*` metrics."""

from collections.abc import Callable, Iterable

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily, UnknownMetricFamily
from prometheus_client.registry import Collector

from carpool_server.protocols.kserve.errors import STATUSES
from carpool_server.protocols.kserve.statistics import Totals, totals_of
from carpool_server.serving.registry import Registry

_COUNTERS: dict[str, tuple[str, Callable[[Totals], float]]] = {
    "request_success": ("Requests that succeeded.", lambda t: t.successes),
    "count": ("Rows that were run.", lambda t: t.rows),
    "exec_count": ("Model runs.", lambda t: t.runs),
    "request_duration_us": ("Requests' time from decoding to result.", lambda t: t.seconds * 1e6),
    "queue_duration_us": ("Requests' time in the queue.", lambda t: t.queue_seconds * 1e6),
    "compute_infer_duration_us": ("Requests' time in runs.", lambda t: t.compute_seconds * 1e6),
    "compute_input_duration_us": ("Zero: merging counts as part of a run.", lambda t: 0),
    "compute_output_duration_us": ("Zero: splitting counts as part of a run.", lambda t: 0),
}


class TritonCollector(Collector):
    """Its counters are untyped, since prometheus_client would add `_total` to their names."""

    def __init__(self, registry: Registry) -> None:
        self._registry = registry

    def collect(self) -> Iterable[Metric]:
        labels = ["model", "version"]
        counters = [
            (UnknownMetricFamily(f"nv_inference_{name}", text, labels=labels), read)
            for name, (text, read) in _COUNTERS.items()
        ]
        failures = UnknownMetricFamily(
            "nv_inference_request_failure", "Requests that failed.", labels=[*labels, "reason"]
        )
        pending = GaugeMetricFamily(
            "nv_inference_pending_request_count", "Rows waiting to run.", labels=labels
        )
        for version in self._registry.served_versions():
            values, totals = [version.name, str(version.number)], totals_of(version.meters)
            for counter, read in counters:
                counter.add_metric(values, round(read(totals)))
            for reason in sorted({status.reason for status in STATUSES.values()}):
                failures.add_metric([*values, reason], totals.failures[reason])
            pending.add_metric(values, version.queued_rows())
        return [*(counter for counter, _ in counters), failures, pending]
