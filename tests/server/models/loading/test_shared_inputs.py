import pytest
from onnx.helper import make_node

from support.loading import served
from support.models import save_graph, tensor

PAIRS = "batching.max_batch_size = 2\nbatching.batch_timeout_ms = 60000\n"


@pytest.fixture(params=[(), (1,)])
def shape(request, tmp_path):
    inputs = [tensor("x", "float32", (None,)), tensor("floor", "float32", request.param)]
    nodes = [make_node("Max", ["x", "floor"], ["y"])]
    save_graph(tmp_path / "model.onnx", nodes, inputs, [tensor("y", "float32", (None,))])
    return request.param


@pytest.mark.parametrize(
    "line",
    [
        'batching.shared_inputs = ["floor"]',
        'batching.mode = "batch"',
        'batching.mode = "prefer_batch"',
    ],
)
def test_requests_that_agree_on_a_setting_merge(tmp_path, shape, line):
    pairs = [(1, 2), (1, 5), (3, 2), (9, 5)]
    with served(tmp_path, PAIRS + line) as m:
        answers = m.run_all([{"x": [x], "floor": [k] if shape else k} for x, k in pairs])
        assert [(a["y"].item(), a.metadata.batch_size) for a in answers] == [
            (max(pair), 2) for pair in pairs
        ]
        assert m.signature.verdict.finding.name == "SAFE"


def test_the_note_names_the_line(tmp_path, shape):
    with served(tmp_path) as m:
        assert m.signature.mode == "off"
        assert 'put batching.shared_inputs = ["floor"] in' in m.signature.note
