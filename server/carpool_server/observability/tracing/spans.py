"""Makes the spans of a request that has ended, from its timings."""

import time

from opentelemetry.context import Context
from opentelemetry.trace import (
    Link,
    Span,
    SpanKind,
    StatusCode,
    Tracer,
    set_span_in_context,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from carpool_batching import Code, RunMetadata
from carpool_batching.core.task import NodeCall
from carpool_server.observability.tracing.sampling import Sampled
from carpool_server.serving.following import TRACE_PARENT, TRACE_STATE, Ended

_PROPAGATOR = TraceContextTextMapPropagator()
_MOST_BATCHES_KEPT = 1024
# A run is known by its length, which the clock gives to the nanosecond, and by about when it began.
_SAME_START_SECONDS = 0.02


class Spans:
    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer
        self._batches: dict[tuple[float, int], tuple[float, Link]] = {}
        self._epoch_ns = 0
        self.made = 0

    def add(self, request: Sampled) -> None:
        ended, caller = request.ended, Context()
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        attributes: dict[str, str | int] = {"carpool.api": ended.api, "carpool.model": ended.model}
        if ended.version is not None:
            attributes["carpool.version"] = ended.version
        if request.request_id:
            attributes["carpool.request_id"] = request.request_id
        if request.parent:
            carrier = {TRACE_PARENT: request.parent, TRACE_STATE: request.state}
            caller = _PROPAGATOR.extract(carrier, caller)
        # A name that is not served is a caller's text, and collectors index spans by name.
        name = ended.api if ended.version is None else f"{ended.api} {ended.model}"
        span = self._start(name, caller, ended.started, attributes, kind=SpanKind.SERVER)
        self._finish(span, ended)

    def _finish(self, span: Span, call: Ended | NodeCall) -> None:
        inside = set_span_in_context(span, Context())
        for node in call.nodes:
            attributes: dict[str, str | int] = {"carpool.node": node.name}
            self._finish(self._start(f"node {node.name}", inside, node.started, attributes), node)
        if call.run and not call.nodes:
            self._wait_and_run(inside, call.run, call.started, call.started + call.seconds)
        if isinstance(call.code, Code):
            span.set_status(StatusCode.ERROR, call.code.name)
        span.end(self._ns(call.started + call.seconds))

    def _wait_and_run(self, inside: Context, run: RunMetadata, started: float, end: float) -> None:
        began = min(started + run.queue_seconds, end)
        self._start("queue", inside, started, {}).end(self._ns(began))
        # The pieces of a split request may have run side by side.
        done = min(began + run.compute_seconds, end)
        attributes: dict[str, str | int] = {"carpool.batch_size": run.batch_size}
        if run.reruns:
            attributes["carpool.reruns"] = run.reruns
        self._start("run", inside, began, attributes, self._batch(run, began)).end(self._ns(done))

    def _batch(self, run: RunMetadata, began: float) -> Link:
        """Its span is a trace of its own, since it belongs to no one caller."""
        key = run.compute_seconds, run.batch_size
        if (known := self._batches.get(key)) and abs(known[0] - began) < _SAME_START_SECONDS:
            return known[1]
        attributes: dict[str, str | int] = {
            "carpool.batch_size": run.batch_size,
            "carpool.close_reason": run.close_reason.name.lower(),
        }
        span = self._start("batch", Context(), began, attributes)
        span.end(self._ns(began + run.compute_seconds))
        if len(self._batches) >= _MOST_BATCHES_KEPT:
            del self._batches[next(iter(self._batches))]
        self._batches[key] = began, (link := Link(span.get_span_context()))
        return link

    def _start(
        self,
        name: str,
        parent: Context,
        at: float,
        attributes: dict[str, str | int],
        *links: Link,
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> Span:
        self.made += 1
        return self._tracer.start_span(name, parent, kind, attributes, links, self._ns(at))

    def _ns(self, monotonic_seconds: float) -> int:
        return self._epoch_ns + int(monotonic_seconds * 1e9)
