"""Models that load at their first request, and are unloaded when idle or for the budget."""

import json
import math
import shutil
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from carpool_client import CarpoolError
from carpool_protos.tensors import to_tensor
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.v1.inference_pb2_grpc import InferenceStub
from carpool_server.models.lifecycle import supervisor
from carpool_server.protocols.tf_serving import messages
from carpool_server.serving.sleeping import SleepingVersion
from support.command_line import carpool, python_model
from support.lifecycle import PATIENCE, driven, eventually, put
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
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [1.0] * 16}
    with driven(tmp_path, hold=["m/1"]) as running:
        with pytest.raises(OSError, match="HTTP Error"):
            post(running, "/v2/models/m/infer", {"inputs": [tensor], "parameters": {"timeout": 9}})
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
