"""What `/status.json` says. It is made on request, off the request path, and changes nothing."""

import json
import time
from collections.abc import Container, Mapping
from importlib.metadata import version as installed_version
from typing import Any, TypeAlias

from carpool_batching import Code, QueuedSession, Scheduler, TensorSpec
from carpool_server.common.text import bounded_text
from carpool_server.observability.example_call import example_for_the_page
from carpool_server.observability.gain import Curve, Gain, curves, gain
from carpool_server.observability.monitor import Monitor, Vitals
from carpool_server.observability.traffic import TICK_SECONDS, Recent
from carpool_server.serving.failures import NO_MODEL, Failure
from carpool_server.serving.footprint import footprint
from carpool_server.serving.health import Health
from carpool_server.serving.registry import ModelEntry, Registry
from carpool_server.serving.served import ServedSignature, ServedVersion
from carpool_server.serving.slowest import SlowRequest

Json: TypeAlias = dict[str, Any]

# Callers choose fetches and lengths, and each choice has a curve.
_MAX_CURVES = 6


class Status:
    def __init__(
        self, registry: Registry, scheduler: Scheduler, health: Health, monitor: Monitor
    ) -> None:
        self._registry = registry
        self._scheduler = scheduler
        self._health = health
        self._monitor = monitor
        self._version = installed_version("carpool-serving")
        self.grpc = "", False
        """Its address once it listens, and whether that speaks TLS."""

    def document(self, detailed: Container[str] | None = None) -> str:
        """Every model in brief, and in detail those in `detailed`, or all if it is `None`."""
        now = time.monotonic()
        seconds, old, new = self._monitor.vitals.span(now)
        unserved = {
            n: max(0, c - old.unserved.get(n, 0)) / seconds for n, c in new.unserved.items()
        }
        # One model at a time, since the encoder keeps the GIL until it has finished.
        models = ", ".join(
            json.dumps(
                self._model(entry, detailed is None or name in detailed, now)
                | {"unserved_per_second": unserved.get(name, 0.0)}
            )
            for name, entry in sorted(self._registry.entries.items())
        )
        server = self._server(now, seconds, old, new)
        return f'{{"server": {json.dumps(server)}, "models": [{models}]}}\n'

    def _server(self, now: float, seconds: float, old: Vitals, new: Vitals) -> Json:
        port = self.grpc[0].rpartition(":")[2]
        throttled = None
        if new.throttled_seconds is not None:
            throttled = (new.throttled_seconds - (old.throttled_seconds or 0)) / seconds
        return {
            "version": self._version,
            "time": time.time(),
            "uptime_seconds": now - self._monitor.started,
            "not_ready": self._health.why_not_ready(),
            "source_errors": [bounded_text(error) for error in self._registry.source_errors],
            "grpc_port": int(port) if port.isdecimal() else None,
            "grpc_tls": self.grpc[1],
            "requests_per_second": (new.requests - old.requests) / seconds,
            "failures_per_second": (new.failures - old.failures) / seconds,
            "failures": _failures(self._monitor.failures.of(NO_MODEL)),
            "turned_away": [
                {"reason": reason, "count": count, "time": at}
                for reason, (count, at) in self._monitor.turned_away.so_far().items()
            ],
            "window_seconds": seconds,
            "history_step_seconds": TICK_SECONDS,
            "cpu_cores": (new.cpu_seconds - old.cpu_seconds) / seconds,
            "lane_share": (new.lane_seconds - old.lane_seconds) / seconds,
            "gc_share": (new.gc_seconds - old.gc_seconds) / seconds,
            "throttled_share": throttled,
            "unrouted_per_second": (new.unrouted_requests - old.unrouted_requests) / seconds,
            "memory_used_bytes": footprint(self._registry.served_versions()),
            "memory_budget_bytes": self._registry.memory_budget,
            "pools": [
                {
                    "name": name,
                    "threads": usage.threads,
                    "running": usage.busy_threads,
                    "busy_threads": (new.pool_seconds[name] - old.pool_seconds[name]) / seconds,
                }
                for name, usage in self._scheduler.usage().items()
            ],
        }

    def _model(self, entry: ModelEntry, in_detail: bool, now: float) -> Json:
        versions = []
        for number, status in sorted(entry.statuses_now().items(), reverse=True):
            state, error = status.state.name.lower(), bounded_text(status.error)
            versions.append({"version": number, "state": state, "error": error})
            if entry.shares:
                versions[-1]["traffic_share"] = entry.shares.get(number, 0.0)
                versions[-1]["withdrawn"] = entry.withdrawn.get(number, "")
            if served := entry.versions.get(number):
                versions[-1] |= self._served(served, in_detail, now)
                if in_detail:
                    versions[-1]["example"] = example_for_the_page(served, number == entry.default)
            elif entry.unopened and entry.unopened.number == number:
                versions[-1]["queued_rows"] = entry.unopened.queued_rows()
        return {
            "name": entry.name,
            "error": bounded_text(entry.error),
            "default_version": entry.default,
            "labels": dict(entry.labels),
            "failures": _failures(self._monitor.failures.of(entry.name)),
            "versions": versions,
        }

    def _served(self, version: ServedVersion, in_detail: bool, now: float) -> Json:
        traffic = self._monitor.traffic(version.meters)
        recent = traffic.recent(now)
        brief = {
            "backend": version.backend,
            **recent._asdict(),
            "history": list(traffic.history),
            "sleeps": version.meters.sleeps,
            "queued_rows": version.queued_rows(),
            "live_streams": version.live_streams(),
            "live_sequences": version.live_sequences(),
            "sequence_state_bytes": version.sequence_state_bytes(),
            "longest_run_seconds": version.longest_run_seconds(),
            "signatures": [_signature(version, n, recent, in_detail) for n in version.signatures],
        }
        return brief | _details(version) if in_detail else brief


def _failures(by_code: Mapping[Code, Failure]) -> list[Json]:
    return [
        {"status": code.name, "count": count, "time": at, "reason": reason, "version": version}
        for code, (count, at, reason, version) in by_code.items()
    ]


def _details(version: ServedVersion) -> Json:
    meters = version.meters
    sizes = meters.batch_size.snapshot()
    return {
        "instances": version.instances,
        "isolated": version.isolated,
        "worker_restarts": version.restarts(),
        "batch_sizes": [
            {"up_to": bound and int(bound), "runs": runs}
            for bound, runs in zip((*sizes.bounds, None), sizes.counts, strict=True)
        ],
        "close_reasons": {r.name.lower(): n for r, n in dict(meters.batches).items()},
        "dropped": {drop.name.lower(): n for drop, n in dict(meters.drops).items()},
        "slowest": [_slow_request(request) for request in meters.slowest.slowest_first()],
    }


def _signature(version: ServedVersion, name: str, recent: Recent, in_detail: bool) -> Json:
    signature = version.signatures[name]
    session = next(iter(signature.session.inner()), signature.session)
    learned = curves(session.cost_curves()) if isinstance(session, QueuedSession) else []
    sentence, factor = _gain(version, signature, learned, recent)
    brief = {"name": name, "mode": signature.mode, "summary": sentence, "gain": factor}
    if not in_detail:
        return brief
    return brief | {
        "note": bounded_text(signature.note),
        "inputs": _tensors(signature.spec.inputs),
        "outputs": _tensors(signature.spec.outputs),
        "cost_curves": [_curve(curve) for curve in learned[:_MAX_CURVES]],
    }


def _gain(
    version: ServedVersion, signature: ServedSignature, learned: list[Curve], recent: Recent
) -> Gain:
    if signature.mode != "batch":
        return Gain(bounded_text(signature.note))
    if (wait := version.settings.batching.batch_timeout_ms) is not None:
        return Gain(
            f"Batches wait up to {wait:g} ms to fill, as batch_timeout_ms asks. Without that "
            "setting, what they gain would be measured."
        )
    return gain(learned, recent)


def _tensors(specs: Mapping[str, TensorSpec]) -> list[Json]:
    return [{"name": n, "type": str(spec), "optional": spec.optional} for n, spec in specs.items()]


def _curve(curve: Curve) -> Json:
    points = [{"rows": p.rows, "seconds": p.seconds, "runs": p.runs} for p in curve.points]
    return {"tensors": curve.tensors, "row_elements": curve.width, "points": points}


def _slow_request(request: SlowRequest) -> Json:
    described = {
        "id": request.id,
        "time": request.ended,
        "api": request.api,
        "status": request.status,
        "shapes": {tensor.name: tensor.shape for tensor in request.layout},
        "seconds": request.seconds,
    }
    if (run := request.run) is None:
        return described
    return described | {
        "queue_seconds": run.queue_seconds,
        "compute_seconds": run.compute_seconds,
        "other_seconds": max(0.0, request.seconds - run.queue_seconds - run.compute_seconds),
        "batch_size": run.batch_size,
        "close_reason": run.close_reason.name.lower(),
        "reruns": run.reruns,
    }
