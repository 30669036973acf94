"""The program that makes spans and exports them with the SDK. Its input is pickled `Sampled` lists.

The SDK spends many times a small request's cost on its spans. In a process of its own that takes
none of the server's GIL, and at a low priority it gives way to requests where cores are short.
"""

import contextlib
import gc
import os
import pickle
import signal
import sys
from importlib import import_module

from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from carpool_server.observability.tracing.sender import READY
from carpool_server.observability.tracing.spans import Spans

# Less than the SDK's queue of 2,048, which drops single spans, so that it never overflows.
_FLUSH_EVERY_SPANS = 1800
_NICENESS = 15


class _Resource(Resource):
    def __hash__(self) -> int:
        """The SDK's makes JSON of the attributes for every span. There is only one."""
        return 0


def main(exporter_module: str) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It ends with its input, after the last request.
    named = Resource.create({SERVICE_NAME: "carpool"}).merge(OTELResourceDetector().detect())
    exporter = import_module(exporter_module).OTLPSpanExporter()
    if "OTEL_BSP_MAX_QUEUE_SIZE" not in os.environ:  # Each call has a fixed cost.
        os.environ.setdefault("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", "2000")
    gc.freeze()
    gc.set_threshold(100_000)  # Spans are many and short-lived, and make no cycles.
    print(READY, flush=True)
    os.nice(_NICENESS)  # Before the processor starts its thread, which inherits it.
    processor = BatchSpanProcessor(exporter)
    spans = Spans(_Resource(named.attributes, named.schema_url), processor.on_end)
    with contextlib.suppress(EOFError):
        while True:
            for request in pickle.load(sys.stdin.buffer):
                spans.add(request)
                if spans.made >= _FLUSH_EVERY_SPANS:
                    spans.made = 0
                    processor.force_flush()  # It waits for the collector, and so does the input.
    processor.shutdown()  # type: ignore[no-untyped-call]
    os._exit(0)  # The server is waiting, and the interpreter is slow to take itself apart.


if __name__ == "__main__":
    main(sys.argv[1])
