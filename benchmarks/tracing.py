"""What following requests costs: traces at 1% sampling, a dead collector, and the access log."""

import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer

from benchmarks.harness import BenchmarkError, command
from benchmarks.harness.h2load import load
from benchmarks.harness.protocols import RUN
from benchmarks.harness.report import Row, compared
from benchmarks.harness.rounds import Rounds
from benchmarks.harness.servers import HOST, carpool
from benchmarks.harness.workloads import Workload, mlp, tiny


class _Collector(BaseHTTPRequestHandler):
    received = 0

    def do_POST(self) -> None:
        _Collector.received += len(self.rfile.read(int(self.headers["Content-Length"])))
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def _one_percent(port: int) -> dict[str, str]:
    return {
        "OTEL_EXPORTER_OTLP_ENDPOINT": f"http://{HOST}:{port}",
        "OTEL_TRACES_SAMPLER": "parentbased_traceidratio",
        "OTEL_TRACES_SAMPLER_ARG": "0.01",
    }


def _costs(make: Callable[[], Workload], rounds: Rounds) -> Iterator[Row]:
    name, workload, _Collector.received = make.__name__, make(), 0
    serve = partial(carpool, {name: {"path": workload.path}})
    with HTTPServer((HOST, 0), _Collector) as live, socket.socket() as dead, ExitStack() as stack:
        threading.Thread(target=live.serve_forever, daemon=True).start()
        stack.callback(live.shutdown)
        dead.bind((HOST, 0))  # It never listens, so connections are refused.
        servers = {
            "plain": serve(),
            "1% traced": serve(environment=_one_percent(live.server_port)),
            "dead collector": serve(environment=_one_percent(dead.getsockname()[1])),
            "access log": serve(server_settings="access_log = true"),
        }
        started = {case: stack.enter_context(server) for case, server in servers.items()}
        results = rounds.alternate({c: load(s, RUN, name, workload) for c, s in started.items()})
    if not _Collector.received:
        raise BenchmarkError("no spans arrived; is the extra `otel` installed?")
    for case in ("1% traced", "dead collector"):
        yield compared(f"`{name}`, {case}, against plain", results, case, "plain", at_least=0.95)
    yield compared(f"`{name}`, access log, against plain", results, "access log", "plain")


if __name__ == "__main__":
    parts = {make.__name__: partial(_costs, make) for make in (tiny, mlp)}
    command.main(__doc__, parts, Rounds(7, 1))
