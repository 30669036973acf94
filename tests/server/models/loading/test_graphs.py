"""Pipelines in a real server."""

import textwrap
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

from carpool_batching import Code, SessionError
from carpool_client import CarpoolError, Client
from carpool_server.settings import ServerSettings, SettingsError, read_model_settings
from support.models import half_plus_two, identity
from support.servers import metric, serving
from support.sessions import PATIENCE, Caller

X = {"x": np.float32([[4]])}


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text), encoding="utf-8")
    return path


def pipeline(folder, *nodes):
    """x -> n0 -> n1 ... -> y. A node is a model's name, or TOML for its keys."""
    lines, source = ["[graph]", 'arguments = ["x"]'], "x"
    for place, node in enumerate(nodes):
        keys = node if "=" in node else f'model = "{node}"'
        lines.append(f'nodes.n{place} = {{ {keys}, inputs.x = "{source}" }}')
        source = f"n{place}.y"
    return write(folder / "carpool.toml", "\n".join([*lines, f'results.y = "{source}"']))


def scaler(folder, scale):
    """y = x * scale + 2"""
    return half_plus_two(folder / "model.onnx", width=1, scale=scale)


@pytest.fixture
def models(tmp_path):
    scaler(tmp_path / "half/1", 0.5)
    return tmp_path


def answer(server, model="pipe"):
    with Client(server.grpc_address, retries=0) as client:
        return client.run(model, X)["y"].item()


def failure(server, model="pipe"):
    with pytest.raises(CarpoolError) as raised:
        answer(server, model)
    return raised.value.code, str(raised.value)


def test_nested_pipelines_run_on_one_thread_and_count_at_their_nodes(models, lane):
    pipeline(models / "a_outer", "pipe", "half", "pipe")
    pipeline(models / "pipe", "half", "half")
    with serving(models, lane=lane, pools={"default": {"threads": 1}}) as server:
        with Client(server.grpc_address, retries=0) as client:
            feeds = ({"x": np.float32([[32 * n + 4]])} for n in range(40))
            answers = [out["y"].item() for out in client.map("a_outer", feeds)]
        assert answers == [n + 4 for n in range(40)]
        counts = [
            metric(server, "carpool_requests_total", model=model, api="Graph", status="OK")
            for model in ("a_outer", "pipe", "half")
        ]
        assert counts == [0, 80, 200]
        assert metric(server, "carpool_requests_total", model="a_outer", status="OK") == 40


def test_attributes_feed_a_python_node_and_its_errors_name_it(models):
    write(
        models / "root/model.py",
        """
        from carpool_server import InvalidInput, TensorSpec

        class Model:
            inputs = {"x": TensorSpec("float32", (None, 1)), "n": TensorSpec("int32", (None,))}
            outputs = {"y": TensorSpec("float32", (None, 1))}

            def run(self, x, n):
                if (x < 0).any():
                    raise InvalidInput("x is negative")
                return {"y": x ** (1 / n[:, None].clip(1))}
        """,
    )
    write(
        models / "pipe/carpool.toml",
        """
        attrs.degree = 2

        [graph]
        arguments.x = "float32"
        nodes.half.inputs.x = "x"
        nodes.root.inputs = { x = "half.y", n = "attrs.degree" }
        results.y = { source = "root.y", shape = [-1, 1] }
        """,
    )
    flags = {"execution": {"isolation": "thread"}}
    with serving(models, flags=flags) as server, Client(server.grpc_address, retries=0) as client:
        assert client.run("pipe", {"x": [[4], [14]]})["y"].tolist() == [[2], [3]]
        with pytest.raises(CarpoolError, match="node 'root': x is negative") as raised:
            client.run("pipe", {"x": [[-100]]})
        assert raised.value.code is grpc.StatusCode.INVALID_ARGUMENT
        labels = {"model": "root", "api": "Graph", "status": "INVALID_ARGUMENT"}
        assert metric(server, "carpool_requests_total", **labels) == 1


def test_a_node_takes_a_version_a_label_or_the_default(models):
    scaler(models / "half/2", 2)
    scaler(models / "half/3", 3)
    write(models / "half/carpool.toml", "versions = { all = true, labels.stable = 2 }")
    pipeline(models / "pinned", 'model = "half", version = 1')
    pipeline(models / "labelled", 'model = "half", label = "stable"')
    pipeline(models / "pipe", "half")
    pipeline(models / "overridden", "half")
    by_name = {
        "overridden": {"graph": {"nodes": {"n0": {"version": 1}}}},
        "no_folder": {
            "graph": {
                "arguments": ["x"],
                "nodes": {"pipe": {"inputs": {"x": "x"}}},
                "results": {"y": "pipe.y"},
            }
        },
    }
    with serving(models, models=by_name) as server:
        names = ("pinned", "labelled", "pipe", "overridden", "no_folder")
        assert [answer(server, name) for name in names] == [4, 10, 14, 4, 14]


def test_empty_folders_number_a_pipelines_versions(models):
    pipeline(models / "pipe", "half")
    (models / "pipe/7").mkdir()
    with serving(models) as server, Client(server.grpc_address, retries=0) as client:
        assert client.run("pipe", X, version=7)["y"].item() == 4


def test_no_request_fails_while_a_node_and_the_pipeline_are_swapped(models):
    pipeline(models / "pipe", "half")
    stop = threading.Event()

    def keep_calling(address):
        with Client(address, retries=0) as client:
            seen = set()
            for _ in range(5000):
                last = stop.is_set()
                seen.add(y := client.run("pipe", X)["y"].item())
                if last:
                    break
            return seen, y

    with serving(models, poll_interval_s=0) as server, ThreadPoolExecutor(3) as threads:
        callers = [threads.submit(keep_calling, server.grpc_address) for _ in range(3)]
        for version in (2, 3):
            scaler(models / f"half/{version}", version)
            server.manager.load("half")
        pipeline(models / "pipe", "half", "half")
        server.manager.load("pipe")
        stop.set()
        for seen, last in (caller.result() for caller in callers):
            assert seen <= {4, 10, 14, 44}
            assert last == 44


def test_a_version_that_does_not_fit_names_the_node_until_it_is_replaced(models):
    pipeline(models / "pipe", "half", "last")
    scaler(models / "last/1", 1)
    with serving(models, poll_interval_s=0) as server:
        identity(models / "last/2/model.onnx", "int64", (None, 1))
        server.manager.load("last")
        code, message = failure(server)
        assert code is grpc.StatusCode.FAILED_PRECONDITION
        assert "node 'n1': input 'x' takes int64[?, 1], but output 'y' of node 'n0'" in message
        identity(models / "last/3/model.onnx", "float32", (None, 1))
        server.manager.load("last")
        assert answer(server) == 4


def test_a_new_version_of_a_pipeline_infers_its_types_again(models):
    pipeline(models / "pipe", "half")
    with serving(models, poll_interval_s=0) as server:
        identity(models / "half/2/model.onnx", "float64", (None, 1))
        server.manager.load("half")
        assert "takes float64[?, 1], but argument 'x' is float32[?, 1]" in failure(server)[1]
        (models / "pipe/2").mkdir()
        server.manager.load("pipe")
        with Client(server.grpc_address, retries=0) as client:
            assert client.run("pipe", {"x": np.float64([[0.1]])})["y"].item() == 0.1


def test_a_pipeline_waits_for_its_models_and_is_unavailable_without_them(models):
    pipeline(models / "pipe", "half", "late")
    with serving(models, poll_interval_s=0) as server:
        code, message = failure(server)
        assert code is grpc.StatusCode.UNAVAILABLE
        assert "node 'n1' needs model 'late', which is not loaded" in message
        scaler(models / "late", 1)
        server.manager.load("late")
        server.manager.settle()
        assert answer(server) == 6
        server.manager.unload("late")
        code, message = failure(server)
        assert (code, "node 'n1'" in message) == (grpc.StatusCode.UNAVAILABLE, True)


def test_pipelines_that_call_each_other_do_not_load(models):
    pipeline(models / "itself", "itself")
    pipeline(models / "ping", "pong")
    pipeline(models / "pong", "ping")
    with serving(models) as server:
        assert "in a cycle: 'itself' -> 'itself'" in failure(server, "itself")[1]
        assert "needs model 'pong'" in failure(server, "ping")[1]
        assert "needs model 'ping'" in failure(server, "pong")[1]


def test_a_reload_that_would_close_a_cycle_leaves_the_old_pipeline_serving(models):
    pipeline(models / "pipe", "middle")
    pipeline(models / "middle", "inner")
    pipeline(models / "inner", "half")
    with serving(models, poll_interval_s=0) as server:
        pipeline(models / "inner", "half", "pipe")
        with pytest.raises(SessionError, match="'inner' -> 'pipe' -> 'middle' -> 'inner'"):
            server.manager.load("inner")
        assert answer(server) == 4


def test_nodes_still_run_while_the_gateway_drains(models):
    pipeline(models / "pipe", "half", "half")
    with serving(models) as server:
        server.gateway.draining = True
        try:
            caller = Caller(server.registry.resolve("pipe").signature().session, X)
            assert caller.wait().y == [[4]]
        finally:
            server.gateway.draining = False


def test_cancelling_reaches_the_queue_of_a_node(models):
    write(models / "half/carpool.toml", f"batching.batch_timeout_ms = {PATIENCE * 1000}")
    pipeline(models / "pipe", "half")
    with serving(models) as server:
        caller = Caller(server.registry.resolve("pipe").signature().session, X)
        assert metric(server, "carpool_queued_rows", model="half") == 1
        caller.token.cancel()
        assert caller.wait().error.code is Code.CANCELLED
        assert metric(server, "carpool_dropped_total", model="half", reason="cancelled") == 1


LOAD_FAULTS = {
    "node 'n0' has both a version and a label": 'graph.nodes.n0 = { version = 1, label = "a" }',
    "node 'n0': model 'half' has no signature 'other'": 'graph.nodes.n0.signature = "other"',
    "node 'n0' needs model 'half' version 9,": "graph.nodes.n0.version = 9",
    "needs the version of model 'half' labelled 'new',": 'graph.nodes.n0.label = "new"',
    "node 'n0': input 'x' takes float32[?, 1], but argument 'x' is int8": (
        'graph.arguments.x = "int8"'
    ),
    "result 'z' has no source": 'graph.results.z.dtype = "int8"',
    "a pipeline takes neither [inputs] nor [outputs]": "inputs.x.max_shape = [4, 1]",
    "class_names: there is no result 'z'": 'class_names.z = ["cat"]',
    "a pipeline has no batching.mode": 'batching.mode = "map"',
}


def test_a_pipeline_that_cannot_load_says_why(models):
    by_name = {f"p{n}": tomllib.loads(text) for n, text in enumerate(LOAD_FAULTS.values())}
    for name in by_name:
        pipeline(models / name, "half")
    with serving(models, models=by_name) as server:
        for name, message in zip(by_name, LOAD_FAULTS, strict=True):
            assert message in failure(server, name)[1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('nodes.a.input.x = "x"', "did you mean graph.nodes.a.inputs?"),
        ('nodes.a.inputs.input.1 = "x"', "a name with dots needs quotes"),
        ("nodes.a.inputs.scale = 2", "put a constant in [attrs]"),
        ('arguments = [{ name = "x" }]', "expected a list of names"),
        ('arguments.x = "float"', "graph.arguments.x.dtype: expected one of"),
        ('results.out.1 = "a.y"', "got '1'; a name with dots needs quotes"),
    ],
)
def test_a_mistyped_table_says_how_to_mend_it(tmp_path, text, message):
    file = write(tmp_path / "carpool.toml", f"[graph]\n{text}")
    with pytest.raises(SettingsError) as raised:
        read_model_settings("pipe", ServerSettings(), file=file)
    assert message in str(raised.value)
