"""Traffic shared among versions by weight, and the withdrawal of one that fails."""

import json
import random
import urllib.request
from collections import Counter

import httpx
import numpy as np
import pytest

from carpool_batching import Code, Result, SessionError
from carpool_client import CarpoolError
from carpool_server.protocols.tf_serving import messages
from carpool_server.serving.rollout import Dealer, Rollout
from support import lasting, text, tf_serving
from support.command_line import carpool
from support.lifecycle import PATIENCE, driven, eventually, put
from support.servers import http_get, metric

SOURCE = """
from carpool_server import InvalidInput, TensorSpec

class Model:
    inputs = {{"x": TensorSpec("float32", (None,))}}
    outputs = {{"y": TensorSpec("float32", (None,))}}

    def run(self, x):
        {body}
        return {{"y": x * 0 + {answer}}}
"""
FAILS_ON_99 = "assert x.max() != 99"
TWO_NODES = """
[graph]
arguments.x = { dtype = "float32", shape = [-1] }
nodes.a = { model = "m", inputs.x = "x" }
nodes.b = { model = "m", inputs.x = "a.y" }
results.a.source = "a.y"
results.y.source = "b.y"
"""
OK = Result((), (), (), None)
X = {"x": np.ones((1, 16), np.float32)}


def weigh(root, stable, canary, more=""):
    (root / "m" / "carpool.toml").write_text(
        f"{more}\n[versions]\nlabels = {{ stable = 1, canary = 2 }}\n"
        f"traffic = {{ stable = {stable}, canary = {canary} }}\n"
    )


def two_onnx(root, stable=90, canary=10):
    put(root, "m/1", 1)
    put(root, "m/2", 2)
    weigh(root, stable, canary)


def two_python(root, canary_body, stable_body="", weights=(70, 30), more=""):
    for number, body in enumerate((stable_body, canary_body), 1):
        (folder := root / "m" / str(number)).mkdir(parents=True)
        (folder / "model.py").write_text(SOURCE.format(body=body, answer=number))
    weigh(root, *weights, f'execution.isolation = "thread"\n{more}')
    (root / "pipe").mkdir()
    (root / "pipe" / "carpool.toml").write_text(TWO_NODES)


def outcomes(running, count, value=99.0, model="m", **options):
    seen = Counter()
    for _ in range(count):
        try:
            seen[running.client.run(model, {"x": [value]}, **options)["y"].item()] += 1
        except CarpoolError as error:
            seen[error.code.name] += 1
    return seen


@pytest.mark.parametrize("size", [1, 3, 64])
def test_a_dealer_keeps_to_the_weights_whatever_the_size_of_a_hand(size):
    dealer, dealt = Dealer([("a", 89), ("b", 10), ("c", 1)]), Counter()
    for _ in range(2000):
        hands = dict(dealer.deal(size))
        assert sum(hands.values()) == size
        dealt.update(hands)
    assert [dealt[key] / size for key in "abc"] == pytest.approx([1780, 200, 20], abs=6)


def judged(seed, rates, code=Code.INTERNAL, seconds=1.0, share=0.1, requests=10_000):
    rollout, chance = Rollout({1: 1 - share, 2: share}, lambda: None), random.Random(seed)
    for _ in range(requests):
        number = rollout.pick()
        if chance.random() < rates[number - 1]:
            rollout.count(number, SessionError(code, "private"), seconds)
        else:
            rollout.count(number, OK, 1.0)
    return set(rollout.verdicts)


@pytest.mark.parametrize("seed", range(3))
def test_only_a_minority_that_is_clearly_worse_is_judged(seed):
    for rates in [(0, 1), (0, 0.05), (0.05, 0.25), (0.6, 1)]:
        assert judged(seed, rates) == {2}
    for rates in [(0.01, 0.01), (0.3, 0.3), (1, 1), (0.5, 0)]:
        assert not judged(seed, rates)
    assert not judged(seed, (0, 1), share=0.5)
    assert not judged(seed, (0, 1), Code.INVALID_ARGUMENT)
    assert not judged(seed, (0, 0.5), Code.DEADLINE_EXCEEDED, seconds=2)
    assert judged(seed, (0, 0.5), Code.DEADLINE_EXCEEDED, seconds=20) == {2}


@pytest.mark.parametrize("transport", ["compiled", "python"])
def test_weights_share_the_traffic_and_change_with_nothing_reloaded(tmp_path, transport):
    two_onnx(tmp_path)
    put(tmp_path, "m/3", 3)
    with driven(tmp_path, transport=transport) as running:
        for weights, canary in [((90, 10), 40), ((1, 3), 300), ((1, 0), 0)]:
            weigh(tmp_path, *weights)
            running.poll()
            stub = running.client.map("m", [X] * 400, num_parallel_calls=32)
            seen = Counter((out.version, out["y"][0, 0] - 2) for out in stub)
            assert set(seen) <= {(1, 1), (2, 2)}
            assert seen[2, 2] == pytest.approx(canary, abs=20 if canary else 0)
            assert metric(running.server, "carpool_traffic_share", version="2") == canary / 400
        assert (running.answer("m", "canary"), running.answer("m", 1)) == (2, 1)
        assert sorted(running.gates.loads) == ["m/1", "m/2"]


@pytest.mark.parametrize("path", ["/v1/models/m:predict", "/v2/models/m/infer"])
def test_a_rest_reply_names_its_version_before_and_after_it_is_learned(tmp_path, path):
    two_onnx(tmp_path, 1, 1)
    tensor = {"name": "x", "datatype": "FP32", "shape": [1, 16], "data": [1.0] * 16}
    body = {"instances": [[1.0] * 16]} if "v1" in path else {"inputs": [tensor]}
    with driven(tmp_path) as running:
        seen, url = Counter(), f"http://{running.server.http_address}{path}"
        for _ in range(20):
            with urllib.request.urlopen(url, json.dumps(body).encode(), PATIENCE) as reply:
                said = json.load(reply)
            assert "v2" in path or list(said) == ["predictions"]
            row = said["predictions"][0] if "v1" in path else said["outputs"][0]["data"]
            seen[reply.headers["X-Model-Version"], row[0] - 2] += 1
        assert set(seen) == {("1", 1), ("2", 2)}


def test_a_pipelines_request_and_a_job_each_stay_on_one_version(tmp_path):
    two_python(root := tmp_path / "models", "")
    (root / "outer").mkdir()
    (root / "outer" / "carpool.toml").write_text(TWO_NODES.replace('"m"', '"pipe"'))
    with driven(root) as running:
        answers = [running.client.run("pipe", {"x": [1.0]}) for _ in range(30)]
        assert {(out["a"].item(), out["y"].item()) for out in answers} == {(1, 1), (2, 2)}
        np.save(tmp_path / "in.npy", np.ones(40, np.float32))
        files = [tmp_path / "in.npy", "--output", tmp_path / "out.npz"]
        for model in ("m", "pipe", "outer"):
            one_by_one = ["--num-parallel-calls", 1, "--server", running.server.grpc_address]
            assert carpool("run", model, *files, *one_by_one).exit_code == 0
            assert np.load(tmp_path / "out.npz")["y"].tolist() == [1] * 40
        before = running.client.describe("pipe").revision
        weigh(root, 1, 0, 'execution.isolation = "thread"')
        running.poll()
        assert running.client.describe("pipe").revision == before, "so a job would go on"


@pytest.mark.parametrize("model", ["m", "pipe"])
def test_a_failing_minority_is_withdrawn_until_the_weights_change(tmp_path, caplog, model):
    two_python(tmp_path, FAILS_ON_99)
    with driven(tmp_path) as running:
        assert 5 <= outcomes(running, 100, model=model)["INTERNAL"] <= 8
        running.poll()
        assert outcomes(running, 30, model=model) == {1: 30}
        assert outcomes(running, 1, 1.0, version="canary") == {2: 1}
        assert caplog.text.count("version 2 is withdrawn") == 1
        assert metric(running.server, "carpool_version_withdrawn", version="2") == 1
        canary = json.loads(http_get(running.server, "/status.json"))["models"][0]["versions"][0]
        assert canary["traffic_share"] == 0
        assert "the other versions failed 0 of" in canary["withdrawn"]
        weigh(tmp_path, 80, 20, 'execution.isolation = "thread"')
        running.poll()
        assert set(outcomes(running, 20, 1.0)) == {1, 2}


def test_callers_mistakes_and_requests_by_name_do_not_count(tmp_path):
    two_python(tmp_path, f"{FAILS_ON_99}\n        if x.max() == 98: raise InvalidInput('no')")
    with driven(tmp_path) as running:
        assert outcomes(running, 60, 98.0)["INVALID_ARGUMENT"] > 15
        assert outcomes(running, 20, version=2) == {"INTERNAL": 20}
        assert set(outcomes(running, 20, 1.0)) == {1, 2}


def test_a_share_that_has_never_answered_is_tried_at_no_cost_to_callers(tmp_path):
    picky = "if x.min() < 50: raise InvalidInput('under 50')"
    two_python(tmp_path, f"{picky}\n        {FAILS_ON_99}")
    with driven(tmp_path) as running:
        assert outcomes(running, 40) == {1: 40}
        running.poll()
        assert "never answered" in running.error("m", 2)


def test_a_broken_versions_share_goes_to_the_default(tmp_path):
    two_onnx(tmp_path, 60, 40)
    (tmp_path / "m/2/model.onnx").write_text("no model")
    with driven(tmp_path) as running:
        assert {running.answer("m") for _ in range(10)} == {1}


@pytest.mark.parametrize(
    ("traffic", "cause"),
    [
        ("stabel = 9, canary = 1", "'stabel', which is neither"),
        ("stable = 0, canary = 0", "above 0"),
        ("stable = -1, canary = 2", "versions.traffic.stable"),
    ],
)
def test_weights_that_make_no_sense_are_refused_and_the_old_ones_hold(tmp_path, traffic, cause):
    two_onnx(tmp_path)
    with driven(tmp_path) as running:
        file = tmp_path / "m" / "carpool.toml"
        file.write_text(file.read_text().replace("stable = 90, canary = 10", traffic))
        running.poll()
        assert cause in running.error("m")
        assert running.registry.entries["m"].shares == {1: 0.9, 2: 0.1}


@pytest.mark.parametrize("transport", ["compiled", "python"])
def test_every_rest_route_names_the_version_that_answered_or_failed(tmp_path, transport):
    two_python(tmp_path, FAILS_ON_99, weights=(1, 1))
    tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [99.0]}
    routes = {
        "/v2/models/m/infer": {"inputs": [tensor]},
        "/v2/models/m/generate": {"x": 99.0},
        "/v2/models/m/generate_stream": {"x": 99.0},
        "/v1/models/m:predict": {"instances": [99.0]},
        "/models/m/invocations": {"inputs": {"x": [99.0]}},
    }
    with (
        driven(tmp_path, transport=transport) as running,
        httpx.Client(base_url=f"http://{running.server.http_address}", timeout=60) as http,
    ):
        for path, body in routes.items():
            replies = [http.post(path, json=body) for _ in range(30)]
            seen = {(r.headers["x-model-version"], r.is_success) for r in replies}
            assert seen == {("1", True), ("2", False)}, path
            for reply in replies:
                assert ("compute;" in reply.headers["server-timing"]) == reply.is_success
                assert "total;" in reply.headers["server-timing"]


def test_a_text_route_is_shared_out_and_names_its_version(tmp_path):
    text.repository(tmp_path / "m" / "1", toml="")
    text.repository(tmp_path / "m" / "2", steps=("Pooling", "Dense"), toml="")
    weigh(tmp_path, 1, 1, "text = {}")
    with driven(tmp_path) as running:
        replies = [text.post(running.server, "/v1/embeddings", input="a") for _ in range(10)]
    seen = {(r.headers["x-model-version"], len(r.json["data"][0]["embedding"])) for r in replies}
    assert seen == {("1", text.WIDTH), ("2", 4)}


def test_a_sequence_keeps_its_version_and_its_later_steps_are_evidence(tmp_path):
    canary = lasting.SUMMING.replace("scale=1", "scale=2").replace("self.broken:", "99 in x:")
    for number, source in enumerate((lasting.SUMMING, canary), 1):
        lasting.python_model(tmp_path / "m", source, version=number)
    weigh(tmp_path, 60, 40, f'execution.isolation = "thread"\n{lasting.STATE}')

    def sequence(*values, **options):
        with running.client.sequence("m", **options) as call:
            for value in values:
                try:
                    yield (out := call.run(lasting.x(value))).version, out["y"].item()
                except CarpoolError as error:
                    yield error.code.name

    with driven(tmp_path) as running:
        seen = {tuple(sequence(1, 1, 1)) for _ in range(20)}
        assert seen == {((1, 1), (1, 2), (1, 3)), ((2, 2), (2, 4), (2, 6))}
        while "INTERNAL" not in list(sequence(1, *[99] * 20)):
            pass
        for _ in range(10):
            assert "INTERNAL" in list(sequence(1, 99, version="canary"))
        assert not running.registry.entries["m"].withdrawn, "one caller is not enough"
        assert 4 <= sum("INTERNAL" in list(sequence(1, 99)) for _ in range(100)) < 30
        assert set(running.registry.entries["m"].withdrawn) == {2}


def test_a_stream_keeps_its_version_and_failing_part_way_is_evidence(tmp_path):
    canary = lasting.COUNTING.replace("first=0", "first=10").replace("fail=(-1,)", "fail=(2,)")
    for number, source in enumerate((lasting.COUNTING, canary), 1):
        lasting.python_model(tmp_path / "models" / "m", source, version=number)
    more = f'execution.isolation = "thread"\nattrs.notes = "{tmp_path}"'
    weigh(tmp_path / "models", 60, 40, more)

    def stream(count):
        try:
            for out in running.client.stream("m", {"n": [count]}):
                yield out.version, out["i"].item()
        except CarpoolError as error:
            yield error.code.name

    with driven(tmp_path / "models") as running:
        assert {tuple(stream(2)) for _ in range(20)} == {((1, 0), (1, 1)), ((2, 10), (2, 11))}
        assert 5 <= sum("INTERNAL" in list(stream(3)) for _ in range(100)) < 30
        assert set(running.registry.entries["m"].withdrawn) == {2}


def test_multi_inference_is_shared_out_and_is_evidence(tmp_path):
    source = next(tf_serving.example_model(tmp_path, "regressor").rglob("*.py")).read_text()
    failing = f"{source}\nrun = Model.run\n" + (
        "Model.run = lambda self, **x: run(self, **x) if len(*x.values()) < 3 else 1 / 0"
    )
    for number, each in enumerate((source, failing), 1):
        lasting.python_model(tmp_path / "models" / "m", each, version=number)
    weigh(tmp_path / "models", 60, 40, "batching.safety_check = false")
    task = {"model_spec": {"name": "m"}, "method_name": "tensorflow/serving/regress"}

    def version(*values):
        asked = messages.MultiInferenceRequest(tasks=[task], input=tf_serving.examples(*values))
        call = stub.MultiInference.future(asked)
        return call.exception() or call.result().results[0].model_spec.version.value

    with driven(tmp_path / "models") as running, tf_serving.stub_for(running.server) as stub:
        running.client.run("m", {"inputs": [b""]}, version=1)  # So that the other is on trial.
        running.poll()
        eventually(lambda: version(1) == 2)
        assert 5 <= sum(version(1, 2, 3) != 1 for _ in range(100)) < 30
        assert set(running.registry.entries["m"].withdrawn) == {2}
