"""Models that load at their first request, and are unloaded when idle or for the budget."""

import json
import math
import shutil
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from functools import partial

import grpc
import numpy as np
import psutil
import pytest
from onnx.helper import make_node

from carpool_client import CarpoolError, DeadlineExceeded
from carpool_protos.tensors import to_tensor
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.v1.inference_pb2_grpc import InferenceStub
from carpool_server.models.lifecycle import budget, supervisor
from carpool_server.protocols.tf_serving import messages
from carpool_server.serving.sleeping import SleepingVersion
from support import lasting, tabular, text
from support.black_box import have_ended
from support.command_line import carpool, python_model
from support.lifecycle import PATIENCE, driven, eventually, put
from support.models import save_graph, tensor
from support.servers import http_get, metric

ON_DEMAND = '[versions]\nload = "on_demand"\nidle_unload_s = 1000\n'
PIPELINE = """
[graph]
arguments.x = { dtype = "float32", shape = [-1, 16] }
nodes.m.inputs.x = "x"
results.y.source = "m.y"
"""
MODEL_BYTES = 2**20


def on_demand(root, name="m", scale=1, more=""):
    put(root, f"{name}/1", scale)
    (root / name / "carpool.toml").write_text(ON_DEMAND + more)


def sleep(running):
    def all_sleep():
        running.manager.unload_idle_versions(time.monotonic() + 1001)
        versions = [v for v in running.registry.served_versions() if not v.settings.graph]
        return all(isinstance(version, SleepingVersion) for version in versions)

    eventually(all_sleep)


def request(value=1.0, width=16):
    return pb.RunRequest(model="m", feeds=[to_tensor("x", np.full((1, width), value, "f"))])


def post(running, path, body):
    url = f"http://{running.server.http_address}{path}"
    with urllib.request.urlopen(url, json.dumps(body).encode(), PATIENCE) as reply:
        return json.load(reply)


@pytest.fixture
def budgeted(monkeypatch):
    """Every loaded model counts for the same memory, and the server for none."""

    def footprint(versions):
        return MODEL_BYTES * sum(not isinstance(each, SleepingVersion) for each in versions)

    monkeypatch.setattr(supervisor, "footprint", footprint)
    return {"memory_budget": 2 * MODEL_BYTES + 10_000}


def test_a_model_that_is_not_loaded_yet_is_ready_on_every_protocol(tmp_path):
    on_demand(tmp_path, more="labels.stable = 1")
    with driven(tmp_path, strict_start=True) as running:
        server = running.server
        assert server.health.is_ready()
        for path in ("/v2/models/m/ready", "/v2/models/m/versions/1/ready"):
            assert json.loads(http_get(server, path))["ready"]
        for path in ("/v1/models/m", "/v1/models/m/labels/stable"):
            assert "AVAILABLE" in http_get(server, path)
        with pytest.raises(OSError, match="404"):
            http_get(server, "/v2/models/m/versions/2/ready")
        assert post(running, "/v2/repository/index", {})[0]["state"] == "READY"
        assert running.client.list_models()["m"].versions[1].state == "sleeping"
        assert metric(server, "carpool_model_state", state="sleeping") == 1
        assert '"sleeping"' in http_get(server, "/status.json")
        assert running.gates.loads == []


@pytest.mark.parametrize("transport", ["compiled", "python"])
def test_requests_share_one_load_and_wait_for_it_within_their_deadlines(tmp_path, transport):
    on_demand(tmp_path)
    with (
        driven(tmp_path, transport=transport) as running,
        grpc.insecure_channel(running.server.grpc_address) as channel,
    ):
        stub = InferenceStub(channel)
        for loads in (1, 2, 3):
            running.gates.hold("m/1")
            calls = [stub.Run.future(request(value)) for value in range(30)]
            misfit = stub.Run.future(request(width=3))
            assert running.gates.reached["m/1"].wait(PATIENCE)
            late = stub.Run.future(request(), timeout=0.05)
            assert late.code() == grpc.StatusCode.DEADLINE_EXCEEDED
            assert running.server.health.is_ready()
            running.gates.release()
            answers = [np.frombuffer(call.result().outputs[0].data, "f")[0] for call in calls]
            assert answers == [value + 2 for value in range(30)]
            assert misfit.code() == grpc.StatusCode.INVALID_ARGUMENT
            assert running.gates.loads == ["m/1"] * loads
            sleep(running)
        assert metric(running.server, "carpool_requests_total", model="m", status="OK") == 90
        assert metric(running.server, "carpool_sleeps_total") == 3


def test_the_server_itself_ends_a_wait_at_its_deadline(tmp_path):
    on_demand(tmp_path)
    x = {"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [1.0] * 16}
    with driven(tmp_path, hold=["m/1"]) as running:
        with pytest.raises(OSError, match="HTTP Error"):
            post(running, "/v2/models/m/infer", {"inputs": [x], "parameters": {"timeout": 9}})
        eventually(lambda: metric(running.server, "carpool_requests_total") == 1)


def classify(running):
    with grpc.insecure_channel(running.server.grpc_address) as channel:
        call = channel.unary_unary(f"/{messages.PREDICTION_SERVICE.full_name}/Classify")
        asked = messages.ClassificationRequest(model_spec={"name": "m"})
        return call.future(asked.SerializeToString()).code() == grpc.StatusCode.INVALID_ARGUMENT


def embed(running):
    with pytest.raises(OSError, match="400"):  # It is found to be no text model.
        post(running, "/v1/embeddings", {"model": "m", "input": "a"})
    return True


@pytest.mark.parametrize(
    "needs_the_spec",
    [
        lambda running: running.client.describe("m").signatures,
        lambda running: post(running, "/v1/models/m:predict", {"instances": [[1] * 16]}),
        lambda running: "FP32" in http_get(running.server, "/v2/models/m"),
        lambda running: "DT_FLOAT" in http_get(running.server, "/v1/models/m/metadata"),
        classify,
        embed,
    ],
)
def test_what_needs_the_spec_waits_for_the_first_load(tmp_path, needs_the_spec):
    on_demand(tmp_path)
    with driven(tmp_path) as running:
        assert needs_the_spec(running)
        assert running.gates.loads == ["m/1"]


def test_sleeping_keeps_the_spec_the_revision_and_the_templates(tmp_path):
    on_demand(tmp_path)
    with driven(tmp_path) as running:
        running.registry.on_new_specs(lambda: forgettings.append(1))
        forgettings = []
        before = running.client.describe("m")
        sleep(running)
        assert running.client.describe("m") == before
        with pytest.raises(CarpoolError, match="shape"):
            running.client.run("m", {"x": np.ones((1, 3), "f")})
        assert running.gates.loads == ["m/1"]
        assert running.answer("m") == 1
        assert (running.client.describe("m"), forgettings) == (before, [])
        put(tmp_path, "m/2", 2)
        running.poll()
        assert forgettings


@pytest.mark.parametrize("settings", ["", ON_DEMAND])
def test_a_pipeline_wakes_its_models(tmp_path, settings):
    on_demand(tmp_path, scale=3)
    (tmp_path / "pipe").mkdir()
    (tmp_path / "pipe" / "carpool.toml").write_text(PIPELINE + settings)
    with driven(tmp_path) as running:
        for loads in (1, 2):
            assert running.answer("pipe") == 3
            assert running.gates.loads.count("m/1") == loads
            sleep(running)
            running.registry.check_ready("pipe")


def test_files_that_change_or_break_while_it_sleeps(tmp_path):
    on_demand(tmp_path)
    put(tmp_path, "m/2", 2)
    with driven(tmp_path) as running:
        assert running.answer("m") == 2
        sleep(running)
        put(tmp_path, "m/2", 5)
        running.poll()
        assert running.answer("m") == 5
        sleep(running)
        (tmp_path / "m/2/model.onnx").write_text("no model")
        assert running.answer("m") == 1
        assert running.states("m")[2] == "FAILED"
        sleep(running)
        shutil.rmtree(tmp_path / "m" / "1")
        with pytest.raises(CarpoolError, match="did not load"):
            running.answer("m")


def test_a_first_load_that_fails_tells_the_caller_why(tmp_path):
    on_demand(tmp_path)
    (tmp_path / "m/1/model.onnx").write_text("no model")
    with driven(tmp_path) as running, pytest.raises(CarpoolError, match="did not load"):
        running.answer("m")


def test_a_copy_whose_files_are_broken_stays_loaded(tmp_path):
    on_demand(tmp_path)
    with driven(tmp_path) as running:
        assert running.answer("m") == 1
        (tmp_path / "m/1/model.onnx").write_text("no model")
        running.poll()
        running.manager.unload_idle_versions(math.inf)
        assert running.answer("m") == 1


def test_a_version_that_never_answered_is_tried_against_one_that_sleeps(tmp_path):
    toml = 'execution.isolation = "thread"\n' + ON_DEMAND
    python_model(tmp_path / "m" / "1", "return {'y': x}")
    (tmp_path / "m" / "carpool.toml").write_text(toml)
    with driven(tmp_path) as running:
        running.client.run("m", {"x": [[60, 60]]})
        sleep(running)
        picky = "if x.min() < 50: raise InvalidInput('under 50')\nraise RuntimeError"
        python_model(tmp_path / "m" / "2", picky)
        running.poll()
        sleep(running)
        assert {running.client.run("m", {"x": [[60, 60]]}).version for _ in range(8)} == {1}
        eventually(lambda: running.states("m")[2] == "FAILED")


def test_the_budget_unloads_the_least_recently_used(tmp_path, budgeted):
    for scale, name in enumerate("abc"):
        on_demand(tmp_path, name, scale)
    with driven(tmp_path, **budgeted) as running:
        assert [running.answer(name) for name in "abac"] == [0, 1, 0, 2]
        running.manager.unload_idle_versions(0)
        eventually(lambda: running.states("b") == {1: "SLEEPING"})
        assert running.states("a") == running.states("c") == {1: "READY"}
        with ThreadPoolExecutor(6) as pool:
            assert list(pool.map(running.answer, "abc" * 20)) == [0, 1, 2] * 20


def test_the_budget_spares_work_in_flight_and_models_loaded_at_start(
    tmp_path, budgeted, monkeypatch
):
    entered, leave = threading.Event(), threading.Event()
    hold = lambda: entered.set() or leave.wait(PATIENCE)  # noqa: E731
    monkeypatch.setattr(threading, "test_hold", hold, raising=False)
    body = "if x.max() == 99: __import__('threading').test_hold()\nreturn {'y': x}"
    python_model(tmp_path / "busy", body, toml=ON_DEMAND)
    put(tmp_path, "kept/1", 1)
    on_demand(tmp_path)
    pools = {"default": {"threads": 2}}
    with driven(tmp_path, pools=pools, **budgeted) as running, ThreadPoolExecutor() as pool:
        held = pool.submit(running.client.run, "busy", {"x": [[99, 99]]})
        assert entered.wait(PATIENCE)
        assert running.answer("m") == 1
        running.manager.unload_idle_versions(math.inf)
        assert running.states("busy") == running.states("kept") == {1: "READY"}
        leave.set()
        held.result()


def test_inspect_loads_what_would_wait_for_a_request(tmp_path):
    on_demand(tmp_path)
    assert "m version 1" in carpool("inspect", tmp_path).stdout


@pytest.mark.parametrize("at_first", ["batch", "off"])
def test_what_real_requests_proved_unsafe_is_never_merged_after_a_sleep(tmp_path, at_first):
    """A row of -4242 adds 1 to all in its run. With `off`, every made-up input is refused."""
    first = 50_000 if at_first == "off" else 0
    nodes = [
        make_node("Equal", ["x", "magic"], ["is_magic"]),
        make_node("Cast", ["is_magic"], ["flags"], to=7),
        make_node("ReduceMax", ["flags"], ["any"]),
        make_node("Sub", ["x", "first"], ["i"]),
        make_node("Gather", ["table", "i"], ["own"]) if first else make_node("Abs", ["i"], ["own"]),
        make_node("Add", ["own", "any"], ["y"]),
    ]
    sides = [[tensor(name, "int64", (None,))] for name in "xy"]
    weights = {"magic": first + 4242, "first": first, "table": np.arange(5000)}
    save_graph(tmp_path / "m/1/model.onnx", nodes, *sides, weights)
    batching = "batching = { max_batch_size = 8, batch_timeout_ms = 500 }\n"
    (tmp_path / "m/carpool.toml").write_text(batching + ON_DEMAND)

    def answers(*values):
        requests = [{"x": [first + value]} for value in values]
        return [out["y"].item() for out in running.client.map("m", requests, num_parallel_calls=8)]

    def signature():
        return running.registry.resolve("m").signature()

    with driven(tmp_path) as running:
        running.client.describe("m")
        assert signature().mode == at_first
        eventually(lambda: answers(4242, *range(7)) and signature().verdict.unsafe)
        reason = signature().verdict.reason
        for _ in range(2):
            sleep(running)
            assert answers(*range(64)) == list(range(64))
            assert answers(4242, *range(7)) == [4243, *range(7)]
            assert (signature().mode, signature().verdict.unsafe) == ("off", True)
            assert reason in signature().note


def test_a_waking_model_is_checked_again_only_if_its_files_changed(tmp_path):
    python_model(tmp_path / "m", "return {'y': x}", toml=ON_DEMAND)
    file, runs = tmp_path / "m" / "model.py", tmp_path / "runs"
    file.write_text(file.read_text().replace("x = feeds", "x = LOG() or feeds", 1))
    log = f"\ndef LOG():\n    with open({str(runs)!r}, 'a') as file: file.write('.')\n"
    file.write_text(file.read_text() + log)

    def runs_to_answer():
        runs.write_text("")
        running.client.run("m", {"x": [[1, 2]]})
        sleep(running)
        return len(runs.read_text())

    with driven(tmp_path / "m") as running:
        assert runs_to_answer() > 10
        assert runs_to_answer() == 2, "the warm-up and the request"
        assert running.registry.resolve("m").signature().mode == "batch"
        file.write_text(file.read_text().replace("{'y': x}", "{'y': x - x.mean(0)}"))
        assert runs_to_answer() > 2
        assert running.registry.resolve("m").signature().mode == "off"


def test_a_tabular_models_worker_ends_as_it_sleeps(tmp_path):
    tabular.saved(tabular.churn(), tmp_path / "m" / "model.joblib")
    (tmp_path / "m" / "carpool.toml").write_text(ON_DEMAND)
    frame = tabular.customers(5)[0]
    with driven(tmp_path) as running:
        assert (
            "/v1/models/m:predict" in json.loads(http_get(running.server, "/openapi.json"))["paths"]
        )
        assert running.gates.loads == []
        for _ in range(2):
            reply = post(running, "/invocations", {"dataframe_records": tabular.records(frame)})
            assert reply["predictions"] == tabular.churn().predict(frame).tolist()
            (worker,) = map(psutil.Process, running.registry.resolve("m").worker_pids())
            sleep(running)
            eventually(lambda: have_ended([worker]))  # noqa: B023


def test_text_models_are_listed_and_chosen_alike_whether_loaded_or_not(tmp_path):
    for name, labels in (("a", ()), ("b", ()), ("mood", ("sad", "glad"))):
        text.repository(tmp_path / name, labels, toml=ON_DEMAND + "[text]\n" * (name != "b"))
    on_demand(tmp_path)
    with driven(tmp_path) as running:
        ask = partial(text.post, running.server)
        assert [model["id"] for model in ask("/v1/models").json["data"]] == ["a", "b", "mood"]
        assert ask("/v1/models/b").json["object"] == "model"
        assert running.gates.loads == []
        for _ in range(2):
            (row,) = ask("/v1/embeddings", model="a", input="the cat").json["data"]
            assert row["embedding"] == pytest.approx(text.embedding("the cat"), abs=1e-5)
            assert "'a', 'b'" in ask("/embed", inputs="the cat").json["error"].replace(" and", ",")
            assert ask("/predict", inputs="the cat").status == 200
            sleep(running)
        assert "m/1" not in running.gates.loads


def test_a_live_sequence_or_stream_keeps_its_model_awake(tmp_path):
    root, inline = tmp_path / "models", 'execution.isolation = "thread"\n'
    lasting.python_model(root / "m", lasting.SUMMING, inline + ON_DEMAND + lasting.STATE)
    notes = f'attrs.notes = "{tmp_path}"\n'
    lasting.python_model(root / "count", lasting.COUNTING, inline + notes + ON_DEMAND)
    with driven(root) as running:
        for loads in (2, 4):
            stream = running.client.stream("count", {"n": [10**6], "size": [2**16]})
            with running.client.sequence("m") as call, closing(stream):
                for step in (1, 2, 3):
                    assert call.run(lasting.x(1))["y"].item() == step
                    assert next(stream)["i"].item() == step - 1
                    running.manager.unload_idle_versions(math.inf)
                    assert running.states("m") == running.states("count") == {1: "READY"}
            awake = [running.client.describe(name) for name in ("m", "count")]
            config = http_get(running.server, "/v2/models/m/config")
            sleep(running)
            assert http_get(running.server, "/v2/models/m/config") == config
            assert [running.client.describe(name) for name in ("m", "count")] == awake
            assert len(running.gates.loads) == loads


def test_first_requests_wait_while_the_budget_is_full_of_busy_models(
    tmp_path, budgeted, monkeypatch
):
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0.05)
    for name in "abc":
        lasting.summing_onnx(tmp_path / name / "model.onnx")
        (tmp_path / name / "carpool.toml").write_text(ON_DEMAND + lasting.STATE)
    for scale, name in enumerate("defg"):
        on_demand(tmp_path, name, scale)
    with driven(tmp_path, **budgeted) as running, ThreadPoolExecutor() as pool, ExitStack() as live:
        peaks, served = [], running.registry.served_versions
        running.registry.on_change(lambda: peaks.append(supervisor.footprint(served())))
        for name in "abc":
            live.enter_context(running.client.sequence(name)).run(lasting.x(1))
        answers = pool.map(running.answer, "defg")
        with pytest.raises(DeadlineExceeded):
            running.client.run("d", {"x": np.ones((1, 16), "f")}, timeout=0.5)
        assert max(peaks) == 3 * MODEL_BYTES
        waiting = json.loads(http_get(running.server, "/status.json"))["models"][-1]
        assert waiting["versions"][0]["queued_rows"] == 1
        put(tmp_path, "published/1", 7)
        running.manager.poll()
        eventually(lambda: running.states("published") == {1: "READY"})
        live.close()
        assert list(answers) == [0, 1, 2, 3]
        assert max(peaks) == 4 * MODEL_BYTES


def test_a_pipeline_that_needs_more_than_the_budget_is_answered(tmp_path, budgeted, monkeypatch):
    monkeypatch.setattr(budget, "PATIENCE_SECONDS", 0.05)
    for name in "abcm":
        on_demand(tmp_path, name)
    chain = 'nodes.a.inputs.x = "x"\nnodes.b.inputs.x = "a.y"\nnodes.c.inputs.x = "b.y"\n'
    (tmp_path / "pipe").mkdir()
    (tmp_path / "pipe/carpool.toml").write_text(PIPELINE.replace('x = "x"', 'x = "c.y"') + chain)
    with driven(tmp_path, **budgeted) as running:
        sleep(running)
        assert running.answer("pipe") == 7


@pytest.mark.parametrize("transport", ["compiled", "python"])
def test_a_server_stops_while_callers_wait_for_a_first_load(tmp_path, transport):
    on_demand(tmp_path)
    with (
        driven(tmp_path, hold=["m/1"], transport=transport, shutdown_grace_s=0.05) as running,
        ThreadPoolExecutor() as pool,
    ):
        calls = [pool.submit(running.client.describe, "m"), pool.submit(embed, running)]
        eventually(lambda: running.registry.entries["m"].unopened.queued_rows() == 2)
        try:
            assert pool.submit(running.server.stop).result(30)
        finally:
            running.gates.release()
        assert all(call.exception() for call in calls)
