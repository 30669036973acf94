"""Hands sampled requests to the SDK, on a thread of its own.

That thread waits for the collector. If that is slow or dead, the backlog fills, and later requests
are dropped before any span is made for them.
"""

import os
import threading
from collections import deque
from collections.abc import Iterable
from importlib import import_module

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.sdk.trace.sampling import ALWAYS_ON
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from carpool_server.observability.tracing.sampling import Sampler
from carpool_server.observability.tracing.spans import Sampled, Spans
from carpool_server.serving.following import TRACE_PARENT, TRACE_STATE, Ended, Members

MOST_WAITING_REQUESTS = 4096
_EXPORTERS = {
    "http/protobuf": "opentelemetry.exporter.otlp.proto.http.trace_exporter",
    "grpc": "opentelemetry.exporter.otlp.proto.grpc.trace_exporter",
}
_TURN_SECONDS = 0.1
# Less than the SDK's own batch, so that its queue, which drops single spans, never overflows.
_FLUSH_EVERY_SPANS = 400
_LAST_EXPORT_SECONDS = 2.0


class Tracing(Collector):
    def __init__(self, protocol: str) -> None:
        if protocol not in _EXPORTERS:
            choices = " or ".join(_EXPORTERS)
            raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL is {protocol!r}, expected {choices}")
        self._sampler = Sampler.from_environment(os.environ)
        self._exporter = import_module(_EXPORTERS[protocol]).OTLPSpanExporter()
        self._waiting: deque[Sampled] = deque()
        self._lock = threading.Lock()  # Guards the next.
        self._dropped = 0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="carpool-traces", daemon=True)

    def follow(self, ended: Ended, members: Members) -> None:
        parents = members.headers(TRACE_PARENT)
        if not (chosen := self._sampler.choose(parents)):
            return
        if len(self._waiting) >= MOST_WAITING_REQUESTS:
            with self._lock:
                self._dropped += len(chosen)
            return
        ids, states = members.ids(), members.headers(TRACE_STATE)
        self._waiting.extend([Sampled(ended, ids[i], parents[i], states[i]) for i in chosen])

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Sends what is left, unless the collector keeps it waiting."""
        if self._thread.is_alive():
            self._stopping.set()
            self._thread.join(_LAST_EXPORT_SECONDS)

    def collect(self) -> Iterable[Metric]:
        text = "Sampled requests that got no spans, because exporting had fallen behind."
        yield CounterMetricFamily("carpool_traces_dropped", text, self._dropped)

    def _run(self) -> None:
        named = Resource.create({SERVICE_NAME: "carpool"}).merge(OTELResourceDetector().detect())
        # Not the global provider, which is left for models that trace themselves.
        provider = TracerProvider(ALWAYS_ON, named, shutdown_on_exit=False)
        provider.add_span_processor(BatchSpanProcessor(self._exporter))
        spans, is_last = Spans(provider.get_tracer("carpool")), False
        while not is_last:
            is_last = self._stopping.wait(_TURN_SECONDS)
            while self._waiting:
                spans.add(self._waiting.popleft())
                if spans.made >= _FLUSH_EVERY_SPANS:
                    spans.made = 0
                    provider.force_flush()
        provider.shutdown()
