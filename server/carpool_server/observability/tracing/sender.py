"""Hands sampled requests to the exporter's process, from a bounded backlog.

If the collector is slow or dead, that process stops reading. The backlog then fills, and later
requests are dropped before any work is done for them.
"""

import contextlib
import logging
import pickle
import sys
import threading
from collections import deque
from collections.abc import Iterable
from subprocess import PIPE, STDOUT, Popen

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from carpool_server.observability.tracing.sampling import Sampled, Sampler
from carpool_server.serving.following import TRACE_PARENT, TRACE_STATE, Ended, Identities
from carpool_server.serving.request_ids import shown_id

logger = logging.getLogger(__name__)

READY = "ready"
"""What the exporter prints once it has started."""
MOST_WAITING_REQUESTS = 16_384
# The standard's own limit. With the bounds on ids and parents, it bounds the backlog's bytes.
_LONGEST_STATE = 512
_REQUESTS_AT_ONCE = 256
_TURN_SECONDS = 0.1
_RESTART_SECONDS = 5.0
_LONGEST_START_SECONDS = 10.0
_LAST_EXPORT_SECONDS = 2.0


class Tracing(Collector):
    """`exporter_module` has the SDK's `OTLPSpanExporter` for the protocol."""

    def __init__(self, sampler: Sampler, exporter_module: str) -> None:
        self._sampler = sampler
        self._command = [sys.executable, "-P", "-m", f"{__package__}.exporter", exporter_module]
        self._waiting: deque[Sampled] = deque()
        self._lock = threading.Lock()  # Guards the next.
        self._dropped = 0
        self._process: Popen[bytes] | None = None
        self._has_started = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._run, name="carpool-traces", daemon=True)

    def follow(self, ended: Ended, identities: Identities) -> None:
        parents = identities.headers(TRACE_PARENT)
        if not (chosen := self._sampler.choose(parents)):
            return
        if len(self._waiting) >= MOST_WAITING_REQUESTS:
            with self._lock:
                self._dropped += len(chosen)
            return
        ids, states = identities.ids(), identities.headers(TRACE_STATE) if any(parents) else parents
        for place in chosen:
            state = states[place] if len(states[place]) <= _LONGEST_STATE else ""
            parent = parents[place][:_LONGEST_STATE]
            self._waiting.append(Sampled(ended, shown_id(ids[place]), parent, state))

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Sends what is left, unless the collector keeps it waiting."""
        if self._thread.is_alive():
            self._stopping.set()
            self._has_started.wait(_LONGEST_START_SECONDS)
            self._thread.join(_LAST_EXPORT_SECONDS)
            if self._process:
                self._process.kill()
            self._thread.join()

    def collect(self) -> Iterable[Metric]:
        text = "Sampled requests that got no spans, because exporting had fallen behind."
        yield CounterMetricFamily("carpool_traces_dropped", text, self._dropped)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(BrokenPipeError):
                self._feed_a_process()
            if self._stopping.is_set():
                return
            logger.warning("The exporter of traces has ended, and will be started again")
            if self._stopping.wait(_RESTART_SECONDS):
                return

    def _feed_a_process(self) -> None:
        # In its own group, Ctrl-C does not reach it.
        process = Popen(self._command, stdin=PIPE, stdout=PIPE, stderr=STDOUT, process_group=0)
        self._process, is_last = process, False
        assert process.stdin is not None
        threading.Thread(target=self._log, args=(process,), daemon=True).start()
        try:
            with process.stdin:
                while not is_last and process.poll() is None:
                    is_last = self._stopping.wait(_TURN_SECONDS)
                    while count := min(len(self._waiting), _REQUESTS_AT_ONCE):
                        pickle.dump([self._waiting.popleft() for _ in range(count)], process.stdin)
                        process.stdin.flush()
        finally:
            process.wait()

    def _log(self, process: Popen[bytes]) -> None:
        assert process.stdout is not None
        with process.stdout:
            for line in process.stdout:
                if (text := line.decode(errors="replace").strip()) == READY:
                    self._has_started.set()
                else:
                    logger.warning("Exporting traces: %s", text)
        self._has_started.set()
