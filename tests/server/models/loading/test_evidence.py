"""What is merged, split and run again, and on what evidence."""

import numpy as np
import pytest
from onnx.helper import make_node

from carpool_batching import Finding
from carpool_client import CarpoolError
from support.loading import PythonModel, served
from support.models import save_graph, tensor
from support.scripted import eventually
from support.servers import http_get, metric

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

VALUES = ("float32", (None,))
WAIT_FOR_OTHERS = "batching.batch_timeout_ms = 20\n"
TRITON = 'backend: "onnxruntime" max_batch_size: 8 dynamic_batching {}'


def graph(root, nodes, inputs, output, **weights):
    path = root / "m" / "1" / "model.onnx"
    return save_graph(path, nodes, inputs, [output], weights).parent.parent


def offset_lookup(root):
    """y = 2 * (ids - 50,000), and any id far from those is refused."""
    nodes = [make_node("Sub", ["ids", "first"], ["i"]), make_node("Gather", ["table", "i"], ["y"])]
    sides = [tensor("ids", "int64", (None,))], tensor("y", "float32", (None,))
    return graph(root, nodes, *sides, first=50_000, table=np.arange(1000, dtype=np.float32) * 2)


def test_nobody_gets_the_data_that_another_caller_gathers(tmp_path):
    inputs = [tensor("feat", "float32", ("nodes", 1)), tensor("idx", "int64", ("picks",))]
    nodes, y = [make_node("Gather", ["feat", "idx"], ["y"])], tensor("y", "float32", ("picks", 1))
    with served(graph(tmp_path, nodes, inputs, y), WAIT_FOR_OTHERS) as m:
        assert m.run(feat=[[1], [2], [3]], idx=[2])["y"].tolist() == [[3]]
        answers = m.run_all([{"feat": [[n]], "idx": [0]} for n in range(300)], at_once=16)
        assert [out["y"].item() for out in answers] == list(range(300))
        eventually(lambda: m.signature.verdict.finding is Finding.LEAKS)
        assert m.run(feat=[[1], [2], [3]], idx=[2])["y"].tolist() == [[3]]


def test_a_python_model_without_evidence_is_run_once_for_each_request(tmp_path):
    body = "if x.min() < 50: raise ValueError('under 50')\nreturn {'y': x / x.sum()}"
    model = PythonModel(tmp_path, body, x=VALUES, y=VALUES)
    with served(model.folder, WAIT_FOR_OTHERS) as m:
        made_up = len(model.calls())
        answers = m.run_all([{"x": [50 + n]} for n in range(100)], at_once=8)
        assert {out["y"].item() for out in answers} == {1}
        assert m.run(x=[50] * 1000)["y"].sum() == pytest.approx(1)
        assert model.sizes()[made_up:] == [1] * 100 + [1000]
        assert m.signature.mode == "off"
        assert (
            "warmup.samples" in m.client.describe("m").signatures["serving_default"].batching_note
        )


def test_real_requests_let_a_graph_merge(tmp_path):
    with served(offset_lookup(tmp_path), WAIT_FOR_OTHERS) as m:
        assert m.signature.mode == "off"
        requests = [{"ids": [50_000 + n]} for n in range(100)]
        assert [out["y"].item() for out in m.run_all(requests, 8)] == list(range(0, 200, 2))
        eventually(lambda: m.signature.mode == "batch")
        assert "real requests get the same answers" in m.signature.note
        assert max(out.metadata.batch_size for out in m.run_all(requests, 8)) > 1
        assert metric(m.server, "carpool_batch_size_sum") == 200


def test_a_mismatch_in_service_stops_merging_and_is_told(tmp_path, caplog):
    nodes = [
        make_node("Equal", ["x", "magic"], ["is_magic"]),
        make_node("Cast", ["is_magic"], ["flags"], to=1),
        make_node("ReduceMax", ["flags"], ["any"]),
        make_node("Add", ["x", "any"], ["y"]),
    ]
    sides = [tensor("x", *VALUES)], tensor("y", *VALUES)
    folder = graph(tmp_path, nodes, *sides, magic=np.float32(-4242))
    with served(folder, "batching = { max_batch_size = 8, batch_timeout_ms = 500 }") as m:
        requests = [{"x": [value]} for value in (-4242, *range(7))]
        for _ in range(70):
            if m.signature.mode == "batch":
                m.run_all(requests)
        eventually(lambda: m.signature.mode == "off")
        assert [out["y"].item() for out in m.run_all(requests)] == [-4241, *range(7)]
        assert metric(m.server, "carpool_safety_mismatches_total") == 1
        assert metric(m.server, "carpool_spot_checks_total") >= 1
        assert "stopped merging" in caplog.text
        assert "stopped merging" in http_get(m.server, "/status.json")


@pytest.mark.parametrize(("own", "mode"), [("", "off"), ('batching.mode = "batch"', "batch")])
def test_only_carpools_own_setting_overrides_a_proved_leak(tmp_path, own, mode):
    sides = [tensor("x", "float32", (None, 2))], tensor("y", "float32", (None, 2))
    folder = graph(tmp_path, [make_node("Softmax", ["x"], ["y"], axis=0)], *sides)
    (folder / "config.pbtxt").write_text(TRITON)
    with served(folder, own) as m:
        assert (m.signature.verdict.finding, m.signature.mode) == (Finding.LEAKS, mode)


def test_imported_batching_is_the_owners_word_where_nothing_is_proved(tmp_path):
    folder = offset_lookup(tmp_path)
    (folder / "config.pbtxt").write_text(TRITON)
    with served(folder) as m:
        assert (m.signature.verdict.finding, m.signature.mode) == (Finding.UNVERIFIED, "batch")


COUNT_BY_STREAM = """
for stream in x.tolist():
    if stream == 666:
        raise InvalidInput("a bad chunk")
    self.counts[stream] = self.counts.get(stream, 0) + 1
return {"y": np.float32([self.counts[stream] for stream in x.tolist()])}
"""


@pytest.mark.parametrize("isolation", ["thread", "process"])
@pytest.mark.parametrize(
    ("setup", "toml"),
    [
        ("", ""),
        ("", 'batching.mode = "prefer_batch"'),
        ("self.stateful = True", ""),
        ("", "execution.stateful = true"),
    ],
    ids=["found out", "imported batching", "class", "settings"],
)
def test_state_is_applied_once(tmp_path, setup, toml, isolation):
    model = PythonModel(tmp_path, COUNT_BY_STREAM, VALUES, VALUES, f"self.counts = {{}}\n{setup}")
    with served(model.folder, WAIT_FOR_OTHERS + toml, isolation) as m:
        assert bool(model.calls()) == ("stateful" not in setup + toml)
        answers = m.run_all([{"x": [stream]} for stream in (0, 1, 666, 2)] * 10, at_once=8)
        assert sum(isinstance(answer, CarpoolError) for answer in answers) == 10
        assert m.run(x=[0, 1, 2] + [3] * 300)["y"][:4].tolist() == [11, 11, 11, 300]
        assert m.client.describe("m").signatures["serving_default"].stateful


def test_a_counter_that_was_probed_starts_from_nothing(tmp_path):
    body = "self.calls += 1\nreturn {'y': np.full_like(x, self.calls)}"
    with served(PythonModel(tmp_path, body, setup="self.calls = 0").folder) as m:
        assert m.run(x=[[0, 0]])["y"].tolist() == [[1, 1]]
        assert "output 'y' differs between identical runs" in m.signature.note


def test_the_owner_may_say_that_it_is_only_chance(tmp_path):
    model = PythonModel(tmp_path, "return {'y': np.random.rand(*x.shape).astype('float32')}")
    with served(model.folder, "execution.stateful = false") as m:
        assert (m.signature.verdict.finding, m.signature.mode) == (Finding.RANDOM, "batch")
