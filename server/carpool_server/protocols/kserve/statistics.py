"""A version's meters as Triton reports them. They cover the requests of every protocol."""

from collections import Counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from carpool_server.protocols.kserve.errors import STATUSES
from carpool_server.protocols.kserve.inference import Target
from carpool_server.serving.meters import VersionMeters
from carpool_server.serving.registry import Registry
from carpool_server.serving.served import ServedVersion

_compute_seconds_reported: WeakKeyDictionary[VersionMeters, float] = WeakKeyDictionary()


class Totals(NamedTuple):
    """Times are summed over requests, so a run counts once for each request in it."""

    rows: int
    runs: int
    successes: int
    seconds: float
    queue_seconds: float
    compute_seconds: float
    failures: Counter[str]
    failed_seconds: float


def model_statistics(registry: Registry, to: Target) -> dict[str, Any]:
    """With no model it covers all of them, and with no version all of a model's."""
    if not to.model:
        versions = registry.served_versions()
    elif registry.entry(to.model).unopened:
        versions = []
    else:
        versions = [registry.resolve(*to)]
        if to == Target(to.model):
            versions = list(registry.entry(to.model).versions.values())
    versions.sort(key=lambda version: (version.name, version.number))
    return {"model_stats": [_statistics(version) for version in versions]}


def totals_of(meters: VersionMeters) -> Totals:
    by_api = list(meters.requests.values())
    queue, runs = meters.queue_seconds.snapshot(), meters.batch_size.snapshot()
    latencies = [meter.latency.snapshot() for meter in by_api]
    seconds = sum(latency.sum for latency in latencies)
    # The two sums are read a moment apart, and a counter that fell would be taken for a restart.
    compute = max(seconds - queue.sum, _compute_seconds_reported.get(meters, 0.0))
    _compute_seconds_reported[meters] = compute
    failures = Counter[str]()
    for meter in by_api:
        for code, count in dict(meter.failures).items():
            failures[STATUSES[code].reason] += count
    return Totals(
        rows=round(runs.sum),
        runs=runs.total,
        successes=sum(latency.total for latency in latencies),
        seconds=seconds,
        queue_seconds=queue.sum,
        compute_seconds=compute,
        failures=failures,
        failed_seconds=sum(meter.failed_seconds for meter in by_api),
    )


def _statistics(version: ServedVersion) -> dict[str, Any]:
    totals = totals_of(version.meters)
    durations = {
        "success": (totals.successes, totals.seconds),
        "fail": (totals.failures.total(), totals.failed_seconds),
        "queue": (totals.successes, totals.queue_seconds),
        "compute_input": (totals.successes, 0.0),
        "compute_infer": (totals.successes, totals.compute_seconds),
        "compute_output": (totals.successes, 0.0),
        "cache_hit": (0, 0.0),
        "cache_miss": (0, 0.0),
    }
    return {
        "name": version.name,
        "version": str(version.number),
        "inference_count": totals.rows,
        "execution_count": totals.runs,
        "inference_stats": {
            key: {"count": count, "ns": round(seconds * 1e9)}
            for key, (count, seconds) in durations.items()
        },
    }
