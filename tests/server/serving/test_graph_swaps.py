"""A pipeline's request keeps the versions that it began with."""

import numpy as np
import pytest
from onnx.helper import make_node

from carpool_client import Client
from support.models import save_graph, tensor
from support.scripted import HOLD, eventually, scripted_server
from support.sessions import Caller

# `m` doubles, and holds a request until it is released. `scale` gives x * its version + 2.
GRAPHS = {
    "flat": ["scale", "m", "scale"],
    "inner": ["scale"],
    "nested": ["inner", "m", "inner"],
    "mixed": ["scale", "m", "inner"],
}
X = HOLD - 2
UNTRIED = """
from carpool_server import TensorSpec

class Model:
    inputs = {"x": TensorSpec("float32", (None,))}
    outputs = {"y": TensorSpec("float32", (None,))}
    stateful = True

    def run(self, x):
        return {"y": x * 10 + 2}
"""


def pipeline(folder, nodes):
    lines, source = ["[graph]", 'arguments = ["x"]'], "x"
    for place, model in enumerate(nodes):
        lines.append(f'nodes.n{place} = {{ model = "{model}", inputs.x = "{source}" }}')
        source = f"n{place}.y"
    folder.mkdir(exist_ok=True)
    (folder / "carpool.toml").write_text("\n".join([*lines, f'results.y = "{source}"']))


def put(root, version):
    nodes = [make_node("Mul", ["x", "a"], ["ax"]), make_node("Add", ["ax", "b"], ["y"])]
    x, y = ([tensor(name, "float32", (None,))] for name in "xy")
    constants = {"a": np.float32(version), "b": np.float32(2)}
    save_graph(root / f"scale/{version}/model.onnx", nodes, x, y, constants)


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "models"
    put(root, 1)
    for name, nodes in GRAPHS.items():
        pipeline(root / name, nodes)
    return root


@pytest.fixture
def served(tmp_path, root):
    with scripted_server(tmp_path, root, poll_interval_s=0) as scripted:
        yield scripted


def call(served, model, x):
    session = served.server.registry.resolve(model).signature().session
    return Caller(session, {"x": np.float32([x])})


def state(served, version):
    return served.server.registry.entries["scale"].statuses[version].state.name


@pytest.mark.parametrize("model", ["flat", "nested", "mixed"])
def test_a_swap_between_two_nodes_changes_only_later_requests(served, root, model):
    caller = call(served, model, X)
    served.script.wait_until_held()
    put(root, 10)
    served.server.manager.load("scale")
    pipeline(root / "inner", ["scale", "scale"])
    served.server.manager.load("inner")
    with Client(served.address) as client:
        assert client.run("inner", {"x": [1]})["y"] == [122]
    assert state(served, 1) == "UNLOADING"
    served.script.release()
    assert caller.wait().y == [2 * HOLD + 2]
    eventually(lambda: state(served, 1) == "UNLOADED")


def test_a_request_that_is_cancelled_or_refused_holds_nothing(served, root):
    served.hold()
    caller = call(served, "mixed", 1)
    served.wait_until_queued(1)
    caller.token.cancel()
    assert caller.wait().error.code.name == "CANCELLED"
    served.server.manager.unload("inner")
    assert "node 'n2': model 'inner' is not served" in call(served, "mixed", 1).wait().error.message
    served.wait_until_queued(0)
    put(root, 10)
    served.server.manager.load("scale")
    eventually(lambda: state(served, 1) == "UNLOADED")


def test_a_pipeline_called_twice_does_not_try_a_new_version_in_one_call(served, root):
    pipeline(root / "twice", ["inner", "inner"])
    served.server.manager.load("twice")
    (root / "scale/10").mkdir()
    (root / "scale/10/model.py").write_text(UNTRIED)
    served.server.manager.load("scale")
    assert served.server.registry.entries["scale"].tryouts
    assert call(served, "twice", 1).wait().y == [5]


def test_a_nested_pipeline_that_is_being_tried_uses_the_requests_versions(served, root):
    assert call(served, "inner", 1).wait().y == [3]
    pipeline(root / "inner", ["scale", "scale"])
    with (root / "inner" / "carpool.toml").open("a") as settings:
        settings.write("\n[warmup]\nenabled = false\n")
    served.server.manager.load("inner")
    assert served.server.registry.entries["inner"].tryouts
    caller = call(served, "mixed", X)
    served.script.wait_until_held()
    put(root, 10)
    served.server.manager.load("scale")
    served.script.release()
    assert caller.wait().y == [2 * HOLD + 4]
