"""The settings that only PyTorch and TensorFlow models can show."""

import numpy as np
import pytest

from carpool_batching import Finding
from support.loading import served

pytestmark = pytest.mark.frameworks


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def counter(tmp_path):
    tf = pytest.importorskip("tensorflow")
    module, rows = tf.Module(), tf.TensorSpec([None], tf.float32, "x")
    module.total = tf.Variable(0.0)
    functions = {
        "add": lambda x: {"y": x * 0 + module.total.assign_add(tf.reduce_sum(x))},
        "double": lambda x: {"y": 2 * x},
    }
    signatures = {
        name: tf.function(function, autograph=False).get_concrete_function(rows)
        for name, function in functions.items()
    }
    tf.saved_model.save(module, str(tmp_path / "m" / "1"), signatures=signatures)
    return tmp_path / "m"


@pytest.mark.parametrize(("isolation", "instances"), [("thread", 2), ("process", 1)])
def test_a_stateful_saved_model_has_one_state_that_loading_leaves_alone(
    counter, isolation, instances
):
    with served(counter, "execution.instances = 2", isolation) as m:
        assert m.version.instances == instances
        assert m.version.signature("double").verdict.finding is Finding.SAFE
        totals = [m.client.run("m", {"x": [1]}, signature="add")["y"][0] for _ in range(3)]
        assert totals == [1, 2, 3]


def test_one_signature_and_tags(counter):
    with served(counter, 'execution.signature = "double"') as m:
        assert (list(m.version.signatures), m.run(x=[4])["y"].tolist()) == (["double"], [8])
    with served(counter, 'execution.tags = "train"') as m:
        assert "no graph with the tags ['train']" in m.error


def test_a_request_past_an_exported_dimensions_max_is_split(tmp_path, torch):
    linear, batch = torch.nn.Linear(2, 2).eval(), torch.export.Dim("batch", max=3)
    program = torch.export.export(linear, (torch.ones(2, 2),), dynamic_shapes=({0: batch},))
    torch.export.save(program, tmp_path / "m.pt2")
    x = torch.rand(10, 2)
    with served(tmp_path / "m.pt2") as m:
        out = m.run(input=x.numpy())
        assert (m.signature.verdict.finding, out.metadata.batch_size) == (Finding.SAFE, 3)
    np.testing.assert_allclose(out["output"], linear(x).detach(), atol=1e-6)


def test_config_pbtxt_declares_a_torchscript_models_tensors(tmp_path, torch):
    class Scale(torch.nn.Module):
        def forward(self, x, factor):
            return x.sum(1), x * factor[:, None]

    (tmp_path / "m" / "1").mkdir(parents=True)
    torch.jit.script(Scale()).save(tmp_path / "m" / "1" / "model.pt")
    (tmp_path / "m" / "config.pbtxt").write_text("""
        platform: "pytorch_libtorch"
        max_batch_size: 4
        input [
          { name: "INPUT__1" data_type: TYPE_INT32 dims: 1 reshape {} },
          { name: "INPUT__0" data_type: TYPE_FP32 dims: 2 }
        ]
        output [
          { name: "OUTPUT__1" data_type: TYPE_FP32 dims: 2 },
          { name: "OUTPUT__0" data_type: TYPE_FP32 dims: 1 reshape {} }
        ]
        dynamic_batching {}
    """)
    with served(tmp_path / "m") as m:
        out = m.run(INPUT__0=[[1, 2]], INPUT__1=[[3]])
        assert (out["OUTPUT__0"].tolist(), out["OUTPUT__1"].tolist()) == ([[3]], [[3, 6]])
        assert m.signature.verdict.finding is Finding.SAFE
