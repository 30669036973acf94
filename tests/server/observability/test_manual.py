"""The table of metrics in the manual is what the server exports."""

import re
import socket
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from carpool_server.observability import metrics, stalls
from support.scripted import request, scripted_server
from support.servers import http_get

MANUAL = Path(__file__).parents[3] / "docs" / "reference" / "metrics.md"


def documented():
    rows = re.findall(r"^\| `(carpool_\w+)` \| (\w+) \|([^|]*)\|", MANUAL.read_text(), re.MULTILINE)
    return {name: (kind, set(re.findall(r"\w+", labels))) for name, kind, labels in rows}


def exported(server):
    return {
        family.name + ("_total" if family.type == "counter" else ""): (
            family.type,
            {label for sample in family.samples for label in sample.labels} - {"le"},
        )
        for family in text_string_to_metric_families(http_get(server, "/metrics"))
    }


def test_names_types_and_labels_agree(tmp_path, monkeypatch):
    # As on a machine with a cgroup, for a model with a worker process, with tracing on.
    monkeypatch.setattr(stalls, "throttled_seconds", lambda: 0.0)
    monkeypatch.setattr(metrics, "resident_bytes", lambda pid: 1)
    collector = socket.create_server(("127.0.0.1", 0))
    port = collector.getsockname()[1]
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("OTEL_TRACES_SAMPLER", "always_off")
    with collector, scripted_server(tmp_path) as scripted:
        vars(scripted.server.registry.resolve("m"))["worker_pids"] = lambda: [0]
        held = scripted.hold()
        dropped = scripted.stub.Run.future(request(1))
        scripted.wait_until_queued(1)
        dropped.cancel()
        scripted.wait_until_queued(0)
        scripted.script.release()
        held.result()
        assert exported(scripted.server) == documented()
