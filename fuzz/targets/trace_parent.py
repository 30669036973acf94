"""A caller's `traceparent`, against the reading of OpenTelemetry's own propagator."""

from opentelemetry.context import Context
from opentelemetry.trace import get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from carpool_server.observability.tracing.sampling import TRACE_PARENT_FORM, Sampler

SEEDS = [
    b"00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01",
    b"00-00000000000000000000000000000001-0000000000000001-00",
    b"01-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-03-later",
]


def check(data):
    text = data.decode(errors="replace")
    if "\n" in text:  # No header can have one.
        return False
    context = TraceContextTextMapPropagator().extract({"traceparent": text}, Context())
    theirs, ours = get_current_span(context).get_span_context(), TRACE_PARENT_FORM.fullmatch(text)
    assert bool(ours) == theirs.is_valid
    assert not ours or int(ours["trace"], 16) == theirs.trace_id
    for ratio in (0, 1):
        is_traced = theirs.trace_flags.sampled if ours else ratio
        assert Sampler(ratio, True).choose([text]) == [0] * is_traced
    return bool(ours)
