"""The Prometheus metrics. They are read from what is loaded now, so no series outlives its model.

Labels hold only the names of loaded models and our own words, never a caller's text.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from carpool_batching import Scheduler
from carpool_batching.safety import CheckedSession
from carpool_server.serving.footprint import footprint, resident_bytes
from carpool_server.serving.histogram import Buckets
from carpool_server.serving.meters import LATENCY_SPLITS, RequestMeter, RequestMeters
from carpool_server.serving.registry import Registry
from carpool_server.serving.served import ServedVersion
from carpool_server.settings.sequence import SequenceSettings

_VERSION = ["model", "version"]

_HISTOGRAMS = {
    "queue_seconds": "Time that a request waited for its run to start.",
    "compute_seconds": "Time of one model run, with merging and splitting.",
    "batch_size": "Callers' rows in one model run.",
}
_COUNTERS: dict[str, tuple[str, Callable[[ServedVersion], float]]] = {
    "input_elements": ("Input elements from callers that were run.", lambda v: v.meters.elements),
    "padding_elements": ("Input elements added as padding.", lambda v: v.meters.padding_elements),
    "padding_rows": ("Rows added to reach an allowed batch size.", lambda v: v.meters.padding_rows),
    "failed_runs": ("Model runs that failed.", lambda v: v.meters.failed_runs),
    "reruns": ("Runs of part of a failed batch, to find the fault.", lambda v: v.meters.reruns),
    "worker_restarts": ("Worker processes that were replaced.", lambda v: v.restarts()),
    "sleeps": ("Times that it was unloaded until its next request.", lambda v: v.meters.sleeps),
    "spot_checks": (
        "Members of merged batches that were run again alone.",
        lambda v: sum(session.spot_checks for session in _checked(v)),
    ),
    "safety_mismatches": (
        "Signatures that a check on real requests has found unsafe to merge.",
        lambda v: sum(session.verdict.unsafe for session in _checked(v)),
    ),
}
_SEQUENCES = SequenceSettings()
_GAUGES: dict[str, tuple[str, Callable[[ServedVersion], float]]] = {
    "queued_rows": ("Rows waiting to run.", ServedVersion.queued_rows),
    "live_sequences": ("Sequences that have started and not ended.", ServedVersion.live_sequences),
    "sequence_state_bytes": ("State kept for sequences.", ServedVersion.sequence_state_bytes),
    "live_streams": ("Requests whose replies are being streamed.", ServedVersion.live_streams),
    "max_streams": ("The limit on live streams.", lambda v: v.settings.execution.max_streams),
    "max_sequences": (
        "The limit on live sequences.",
        lambda v: (v.settings.sequence or _SEQUENCES).max_sequences,
    ),
}


class ServerCollector(Collector):
    """`unrouted` counts the requests that named no loaded version."""

    def __init__(self, registry: Registry, scheduler: Scheduler, unrouted: RequestMeters) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._unrouted = unrouted

    def collect(self) -> Iterable[Metric]:
        versions = self._registry.served_versions()
        yield from self._requests(versions)
        yield from _by_version(versions)
        yield from _reasons(versions)
        yield _worker_memory(versions)
        yield from self._pools()
        yield self._states()
        yield from self._rollouts()
        yield GaugeMetricFamily(
            "carpool_memory_used_bytes", "Resident, with worker processes.", footprint(versions)
        )
        yield GaugeMetricFamily(
            "carpool_memory_budget_bytes", "0 if there is none.", self._registry.memory_budget or 0
        )

    def _requests(self, versions: Sequence[ServedVersion]) -> Iterator[Metric]:
        meters: list[tuple[list[str], list[str], RequestMeter]] = [
            ([*labels, api], signature, meter)
            for labels, by_api in [
                (["", ""], self._unrouted),
                *((_labels(version), version.meters.requests) for version in versions),
            ]
            for key, meter in by_api.copy().items()
            for api, *signature in [key.split("/", 1)]
        ]
        requests = CounterMetricFamily(
            "carpool_requests",
            "Requests answered.",
            labels=[*_VERSION, "api", "status", "signature"],
        )
        latency = HistogramMetricFamily(
            "carpool_request_seconds",
            "Time from a request's decoding to its result, for those that succeeded.",
            labels=[*_VERSION, "api", "signature"],
        )
        for labels, signature, meter in meters:
            if labels[0]:
                snapshot = meter.latency.snapshot().coarser(LATENCY_SPLITS)
                requests.add_metric([*labels, "OK", *signature], snapshot.total)
                add_histogram(latency, [*labels, *signature], snapshot)
            for code, count in dict(meter.failures).items():
                requests.add_metric([*labels, code.name, *signature], count)
        yield from (requests, latency)

    def _pools(self) -> Iterator[Metric]:
        threads = GaugeMetricFamily(
            "carpool_pool_threads", "The most runs at once in a pool.", labels=["pool"]
        )
        busy = GaugeMetricFamily(
            "carpool_pool_busy_threads", "Runs in progress in a pool.", labels=["pool"]
        )
        seconds = CounterMetricFamily(
            "carpool_pool_busy_seconds",
            "Time spent in runs. Its rate over the pool's threads is the utilisation.",
            labels=["pool"],
        )
        for name, usage in self._scheduler.usage().items():
            threads.add_metric([name], usage.threads)
            busy.add_metric([name], usage.busy_threads)
            seconds.add_metric([name], usage.busy_seconds)
        yield from (threads, busy, seconds)

    def _rollouts(self) -> Iterator[Metric]:
        shares = GaugeMetricFamily(
            "carpool_traffic_share",
            "A version's share of the requests that name none.",
            labels=_VERSION,
        )
        withdrawn = GaugeMetricFamily(
            "carpool_version_withdrawn",
            "1 if a version has lost its share, for failing more often than the others.",
            labels=[*_VERSION, "reason"],
        )
        for entry in self._registry.entries.values():
            for number, version in entry.versions.items():
                share = entry.shares.get(number, 0) if entry.shares else number == entry.default
                shares.add_metric(_labels(version), share)
                is_withdrawn = number in entry.withdrawn
                reason = "fails_more_often" if is_withdrawn else ""
                withdrawn.add_metric([*_labels(version), reason], is_withdrawn)
        yield from (shares, withdrawn)

    def _states(self) -> Metric:
        states = GaugeMetricFamily(
            "carpool_model_state", "1 for the state of each version.", labels=[*_VERSION, "state"]
        )
        for entry in self._registry.entries.values():
            for number, status in entry.statuses_now().items():
                if status.state.name != "UNLOADED":
                    states.add_metric([entry.name, str(number), status.state.name.lower()], 1)
        return states


def add_histogram(family: HistogramMetricFamily, labels: Sequence[str], values: Buckets) -> None:
    bounds = [*map(floatToGoString, values.bounds), "+Inf"]
    family.add_metric(labels, list(zip(bounds, accumulate(values.counts), strict=True)), values.sum)


def _by_version(versions: Sequence[ServedVersion]) -> Iterator[Metric]:
    for name, text in _HISTOGRAMS.items():
        histogram = HistogramMetricFamily(f"carpool_{name}", text, labels=_VERSION)
        for version in versions:
            add_histogram(histogram, _labels(version), getattr(version.meters, name).snapshot())
        yield histogram
    for kind, table in ((CounterMetricFamily, _COUNTERS), (GaugeMetricFamily, _GAUGES)):
        for name, (text, read) in table.items():
            family = kind(f"carpool_{name}", text, labels=_VERSION)
            for version in versions:
                family.add_metric(_labels(version), read(version))
            yield family


def _reasons(versions: Sequence[ServedVersion]) -> Iterator[Metric]:
    labels = [*_VERSION, "reason"]
    batches = CounterMetricFamily("carpool_batches", "Batches, by why they closed.", labels=labels)
    drops = CounterMetricFamily(
        "carpool_dropped", "Requests that never ran, by why.", labels=labels
    )
    for version in versions:
        for reason, count in dict(version.meters.batches).items():
            batches.add_metric([*_labels(version), reason.name.lower()], count)
        for drop, count in dict(version.meters.drops).items():
            drops.add_metric([*_labels(version), drop.name.lower()], count)
    yield from (batches, drops)


def _worker_memory(versions: Sequence[ServedVersion]) -> Metric:
    memory = GaugeMetricFamily(
        "carpool_worker_resident_memory_bytes",
        "Resident memory of a version's worker processes.",
        labels=_VERSION,
    )
    for version in versions:
        if resident := sum(map(resident_bytes, version.worker_pids())):
            memory.add_metric(_labels(version), resident)
    return memory


def _checked(version: ServedVersion) -> list[CheckedSession]:
    return [session for session in version.sessions if isinstance(session, CheckedSession)]


def _labels(version: ServedVersion) -> list[str]:
    return [version.name, str(version.number)]
