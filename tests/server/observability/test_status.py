"""`/status.json` after known traffic, and the page as HTTP sees it."""

import json
import re
import time
import urllib.request

import numpy as np
import pytest

from carpool_batching import Code, RunReport
from carpool_batching.core.result import CloseReason
from carpool_client import Client
from carpool_server.observability.callers import CallerCounts
from carpool_server.observability.traffic import WINDOW_TICKS, Traffic
from carpool_server.serving.histogram import Buckets
from carpool_server.serving.meters import PYTHON_API, VersionMeters
from support.kserve import python_model, rest
from support.models import half_plus_two
from support.scripted import RAISE, eventually, refusal, request, scripted_server
from support.servers import http_get, serving


def status(server, query=""):
    document = json.loads(http_get(server, f"/status.json{query}"))
    return document["server"], {model["name"]: model for model in document["models"]}


def test_a_model_under_traffic(tmp_path):
    with scripted_server(tmp_path) as scripted:
        scripted.server.monitor.stop()  # So that nothing leaves the window.
        # The policy learns from only some of a lone caller's runs.
        replies = [scripted.stub.Run(request(*[1] * rows)) for rows in [1] * 19 + [4] * 10]
        refusal(scripted.stub.Run, request(RAISE))
        refusal(scripted.stub.Run, request(1, model="other"))
        scripted.hold()
        waiting = scripted.stub.Run.future(request(1, 2, 3))
        scripted.wait_until_queued(3)
        server, models = status(scripted.server)
        waiting.cancel()
    assert server["not_ready"] is None
    assert server["unrouted_per_second"] * server["window_seconds"] == pytest.approx(1)
    [version] = models["m"]["versions"]
    assert (version["version"], version["state"], version["queued_rows"]) == (1, "ready", 3)
    assert version["requests_per_second"] == pytest.approx(30 * version["failures_per_second"])
    assert version["rows_per_run"] == 2
    assert version["p99_seconds"] > 0.8 * max(reply.metadata.compute_seconds for reply in replies)
    assert {b["up_to"]: b["runs"] for b in version["batch_sizes"] if b["runs"]} == {1: 20, 4: 10}
    [signature] = version["signatures"]
    assert signature["inputs"] == [
        {"name": "x", "type": "float32[?]", "optional": False},
        {"name": "load", "type": "uint8[?, ?]", "optional": True},
    ]
    [curve] = signature["cost_curves"]
    assert [point["rows"] for point in curve["points"] if point["runs"]] == [1, 4]


def test_the_total_counts_callers_once_and_through_a_swap(tmp_path):
    for name in ("half/1", "pair"):
        (tmp_path / name).mkdir(parents=True)
    half_plus_two(tmp_path / "half/1/model.onnx", width=1)
    (tmp_path / "pair/carpool.toml").write_text(
        '[graph]\narguments = ["x"]\nnodes.a = { model = "half", inputs.x = "x" }\n'
        'nodes.b = { model = "half", inputs.x = "a.y" }\nresults.y = "b.y"'
    )
    with serving(tmp_path, poll_interval_s=0.02) as server, Client(server.grpc_address) as client:
        server.monitor.stop()  # So that nothing leaves the window.
        for model in ["pair", "half"] * 5:
            client.run(model, {"x": [[1]]})
        server.monitor.tick(time.monotonic() + 2)
        chart = status(server)[1]["half"]["versions"][0]["history"]
        (tmp_path / "half/2").mkdir()
        half_plus_two(tmp_path / "half/2/model.onnx", width=1)
        eventually(lambda: list(server.registry.entry("half").versions) == [2])
        client.run("half", {"x": [[1]]})
        totals, models = status(server)
    assert totals["requests_per_second"] * totals["window_seconds"] == pytest.approx(11)
    assert models["half"]["versions"][0]["history"] == chart
    assert chart[-1] > 0


def test_a_python_models_calls_are_not_in_the_total():
    meters, callers = VersionMeters().requests, CallerCounts()
    callers.note_served([meters], 0)
    for api in ("Run", PYTHON_API):
        meters[api].latency.observe(1)
    assert callers.read() == (1, 0)


def test_a_replaced_version_stays_in_the_total_after_it_is_let_go():
    meters, callers = VersionMeters().requests, CallerCounts()
    callers.note_served([meters], 0)
    callers.note_served([], 1)
    meters["Run"].latency.observe(1)
    meters["Run"].failed(Code.INTERNAL)
    callers.note_served([], 1000)
    assert callers.read() == (2, 1)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    root = tmp_path_factory.mktemp("mixed")
    for name in ("off", "fixed", "learned"):
        (root / name / "1").mkdir(parents=True)
        half_plus_two(root / name / "1" / "model.onnx")
    python_model(root / "broken", "raise ValueError('no ' * 10_000)")
    models = {"off": {"batching": {"mode": "off"}}, "fixed": {"batching": {"batch_timeout_ms": 2}}}
    with serving(root, models=models) as server:
        yield server


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("off", "Batching is off in the settings."),
        ("fixed", "Batches wait up to 2 ms to fill"),
        ("learned", "Too few requests have run"),
    ],
)
def test_each_mode_explains_itself(mixed, name, start):
    [signature] = status(mixed)[1][name]["versions"][0]["signatures"]
    assert signature["summary"].startswith(start)
    assert signature["gain"] is None


def test_a_load_error_is_given_within_bounds(mixed):
    [version] = status(mixed)[1]["broken"]["versions"]
    assert version["state"] == "failed"
    assert "ValueError: no no" in version["error"]
    assert len(version["error"]) <= 2003


@pytest.mark.parametrize(
    ("query", "detailed"),
    [
        ("", {"off", "fixed", "learned"}),
        ("?details=", set()),
        ("?details=off&details=fixed&details=other", {"off", "fixed"}),
    ],
)
def test_details_can_be_had_for_some_models_only(mixed, query, detailed):
    _, models = status(mixed, query)
    assert len(models) == 4
    assert {name for name, m in models.items() if "slowest" in m["versions"][0]} == detailed


def test_a_loading_server_says_so(tmp_path):
    with scripted_server(tmp_path, loaded=False) as scripted:
        assert status(scripted.server)[0]["not_ready"] == "models are loading"


def test_the_page_names_nothing_outside_and_may_load_nothing(mixed):
    with urllib.request.urlopen(f"http://{mixed.http_address}/") as response:
        page, policy = response.read().decode(), response.headers["Content-Security-Policy"]
    assert re.findall(r"\w+://[^\s\"']+", page) == ["http://www.w3.org/2000/svg"]
    assert policy.startswith("default-src 'none'; ")
    sources = {source for rule in policy.split("; ") for source in rule.split()[1:]}
    unhashed = {source for source in sources if not source.startswith("'sha256-")}
    assert unhashed == {"'none'", "'self'", "'script'", "data:"}


def test_it_is_read_only(mixed):
    assert rest(mixed, "/status.json", b"{}").status == 405


def test_rates_and_percentiles_are_of_the_window_alone():
    meters = VersionMeters()
    traffic = Traffic(meters, since=0)
    for _ in range(100):
        meters.requests["Run"].latency.observe(30)
    for tick in range(1, WINDOW_TICKS + 2):
        traffic.tick(2 * tick)
    assert traffic.recent(12) == (0, 0, None, None, None, None)
    latencies = np.random.default_rng(0).lognormal(-5, 1, 990)
    for index, seconds in enumerate(latencies):
        meters.requests["Run" if index % 2 else "ModelInfer"].latency.observe(seconds)
    for _ in range(10):
        meters.requests["Run"].failed(Code.INTERNAL)
        meters.on_run(RunReport(198, 0, 0, 0, 0.1, CloseReason.FULL, False, False))
    p50, p99 = (pytest.approx(p, rel=0.1) for p in np.quantile(latencies, [0.5, 0.99]))
    assert traffic.recent(12) == (100, 1, p50, p99, 198, 99)
    assert list(traffic.history) == [50, 0, 0, 0, 0, 0]


def test_a_snapshots_quantiles_and_coarser_buckets():
    snapshot = Buckets((1.0, 2.0, 3.0, 4.0), [2, 0, 4, 2, 2], 30.0)
    assert [snapshot.quantile(share) for share in (0.1, 0.2, 0.4, 0.99)] == [0.5, 1, 2.5, 4]
    assert snapshot.coarser(2) == ((2.0, 4.0), [2, 6, 2], 30.0)
