"""Makes the spans of a request that has ended, from its timings.

They are made finished, since a tracer's live spans would cost five times as much for nothing.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from opentelemetry.context import Context
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan
from opentelemetry.sdk.trace.id_generator import RandomIdGenerator
from opentelemetry.sdk.util.instrumentation import InstrumentationScope
from opentelemetry.trace import (
    Link,
    SpanContext,
    SpanKind,
    Status,
    StatusCode,
    TraceFlags,
    get_current_span,
)
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from carpool_batching import Code, RunMetadata
from carpool_batching.core.task import NodeCall
from carpool_server.observability.tracing.sampling import Sampled
from carpool_server.serving.following import TRACE_PARENT, TRACE_STATE, Ended

_PROPAGATOR = TraceContextTextMapPropagator()
_IDS = RandomIdGenerator()
_SCOPE = InstrumentationScope("carpool")
_SAMPLED = TraceFlags(TraceFlags.SAMPLED)
_UNSET = Status()
_MOST_BATCHES_KEPT = 1024
# A run is known by its length, which the clock gives to the nanosecond, and by about when it began.
_SAME_START_SECONDS = 0.02


class _Times(NamedTuple):
    start: float
    end: float


class Spans:
    def __init__(self, resource: Resource, on_span: Callable[[ReadableSpan], None]) -> None:
        self._resource = resource
        self._on_span = on_span
        self._batches: dict[tuple[float, int], tuple[float, Link]] = {}
        self._epoch_ns = 0
        self.made = 0

    def add(self, request: Sampled) -> None:
        ended = request.ended
        self._epoch_ns = time.time_ns() - time.monotonic_ns()
        attributes: dict[str, str | int] = {"carpool.api": ended.api, "carpool.model": ended.model}
        if ended.version is not None:
            attributes["carpool.version"] = ended.version
        if request.request_id:
            attributes["carpool.request_id"] = request.request_id
        # A name that is not served is a caller's text, and collectors index spans by name.
        name = ended.api if ended.version is None else f"{ended.api} {ended.model}"
        self._call(name, _callers_span(request), ended, attributes, SpanKind.SERVER)

    def _call(
        self,
        name: str,
        parent: SpanContext | None,
        call: Ended | NodeCall,
        attributes: dict[str, str | int],
        kind: SpanKind = SpanKind.INTERNAL,
    ) -> None:
        times = _Times(call.started, call.started + call.seconds)
        span = self._span(name, parent, times, attributes, kind=kind, code=call.code)
        for node in call.nodes:
            self._call(f"node {node.name}", span, node, {"carpool.node": node.name})
        if call.run and not call.nodes:
            self._wait_and_run(span, call.run, times)

    def _wait_and_run(self, parent: SpanContext, run: RunMetadata, whole: _Times) -> None:
        began = min(whole.start + run.queue_seconds, whole.end)
        self._span("queue", parent, _Times(whole.start, began), {})
        # The pieces of a split request may have run side by side.
        times = _Times(began, min(began + run.compute_seconds, whole.end))
        attributes: dict[str, str | int] = {"carpool.batch_size": run.batch_size}
        if run.reruns:
            attributes["carpool.reruns"] = run.reruns
        self._span("run", parent, times, attributes, self._batch(run, times))

    def _batch(self, run: RunMetadata, times: _Times) -> Link:
        """Its span is a trace of its own, since it belongs to no one caller."""
        key = run.compute_seconds, run.batch_size
        if (known := self._batches.get(key)) and abs(known[0] - times.start) < _SAME_START_SECONDS:
            return known[1]
        attributes: dict[str, str | int] = {
            "carpool.batch_size": run.batch_size,
            "carpool.close_reason": run.close_reason.name.lower(),
        }
        link = Link(self._span("batch", None, times, attributes))
        if len(self._batches) >= _MOST_BATCHES_KEPT:
            del self._batches[next(iter(self._batches))]
        self._batches[key] = times.start, link
        return link

    def _span(
        self,
        name: str,
        parent: SpanContext | None,
        times: _Times,
        attributes: dict[str, str | int],
        *links: Link,
        kind: SpanKind = SpanKind.INTERNAL,
        code: Code | None = None,
    ) -> SpanContext:
        trace = parent.trace_id if parent else _IDS.generate_trace_id()
        state = parent.trace_state if parent else None
        context = SpanContext(trace, _IDS.generate_span_id(), False, _SAMPLED, state)
        self.made += 1
        self._on_span(
            ReadableSpan(
                *(name, context, parent, self._resource, attributes),
                links=links,
                kind=kind,
                status=Status(StatusCode.ERROR, code.name) if code else _UNSET,
                start_time=self._epoch_ns + int(times.start * 1e9),
                end_time=self._epoch_ns + int(times.end * 1e9),
                instrumentation_scope=_SCOPE,
            )
        )
        return context


def _callers_span(request: Sampled) -> SpanContext | None:
    if not request.parent:
        return None
    carrier = {TRACE_PARENT: request.parent, TRACE_STATE: request.state}
    span = get_current_span(_PROPAGATOR.extract(carrier, Context())).get_span_context()
    return span if span.is_valid else None
