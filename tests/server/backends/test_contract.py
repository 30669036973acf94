"""One model in every format: y = x / 2 + 2, and found = table[ids]."""

import functools
import multiprocessing
import pickle
import shutil
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
import pytest
from onnx import helper

from carpool_batching import Code, InvalidInput, SessionClosed, SessionError, TensorSpec
from carpool_server.backends import DEFAULT_SIGNATURE, LoadOptions, backend_for
from support.backends import load, load_error, write_source
from support.models import save_graph, tensor

TABLE = np.array([10, 20, 30], np.int64)
INPUTS = {"x": TensorSpec("float32", (None, 4)), "ids": TensorSpec("int64", (None,))}
OUTPUTS = {"y": TensorSpec("float32", (None, 4)), "found": TensorSpec("int64", (None,))}


def onnx(folder):
    return save_graph(
        folder / "model.onnx",
        [
            helper.make_node("Div", ["x", "two"], ["half"]),
            helper.make_node("Add", ["half", "two"], ["y"]),
            helper.make_node("Gather", ["table", "ids"], ["found"]),
        ],
        [tensor(name, spec.dtype, spec.shape) for name, spec in INPUTS.items()],
        [tensor(name, spec.dtype, spec.shape) for name, spec in OUTPUTS.items()],
        {"two": np.float32(2), "table": TABLE},
    )


def python(folder):
    return write_source(
        folder / "model.py",
        """
        import numpy as np
        from carpool_batching import InvalidInput, TensorSpec

        class Model:
            inputs = {"x": TensorSpec("float32", (None, 4)), "ids": TensorSpec("int64", (None,))}
            outputs = {"y": inputs["x"], "found": inputs["ids"]}

            def run(self, x, ids):
                if (ids > 2).any():
                    raise InvalidInput("no such id")
                x /= 2
                return {"y": x + 2, "found": np.array([10, 20, 30])[ids]}
        """,
    )


def torch_module():
    import torch

    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("table", torch.tensor(TABLE))

        def forward(self, x, ids):
            return {"y": x.div_(2) + 2, "found": self.table[ids]}

    return torch, Net()


def torch_export(folder):
    torch, net = torch_module()
    rows = {0: torch.export.Dim("rows")}
    example = (torch.ones(2, 4), torch.tensor([0, 1]))
    program = torch.export.export(net, example, dynamic_shapes=(rows, rows))
    torch.export.save(program, folder / "model.pt2")
    return folder / "model.pt2"


def torch_script(folder):
    torch, net = torch_module()
    torch.jit.script(net).save(folder / "model.pt")
    return folder / "model.pt"


def saved_model(folder):
    import tensorflow as tf

    module = tf.Module()
    module.table = tf.Variable(TABLE)

    @tf.function(input_signature=[tf.TensorSpec(s.shape, s.dtype, n) for n, s in INPUTS.items()])
    def serve(x, ids):
        return {"y": x / 2 + 2, "found": tf.gather(module.table, ids)}

    tf.saved_model.save(module, str(folder), signatures=serve)
    return folder


@pytest.fixture(
    scope="module",
    params=[
        onnx,
        python,
        pytest.param(torch_export, marks=pytest.mark.frameworks),
        pytest.param(torch_script, marks=pytest.mark.frameworks),
        pytest.param(saved_model, marks=pytest.mark.frameworks),
    ],
)
def path(request, tmp_path_factory):
    return request.param(tmp_path_factory.mktemp("model é"))


@pytest.fixture
def own_copy(path, tmp_path):
    """The model, and its files, for a test that damages them."""
    copy = (shutil.copytree if path.is_dir() else shutil.copy)(path, tmp_path / path.name)
    return copy, [file for file in tmp_path.rglob("*") if file.is_file()]


@pytest.fixture
def session(path):
    with load(path, inputs=INPUTS, outputs=OUTPUTS) as loaded:
        yield loaded


def feeds(rows=3, start=0):
    x = np.arange(start, start + rows * 4, dtype=np.float32).reshape(rows, 4)
    return {"x": x, "ids": np.arange(rows) % 3}


def check(outputs, rows=3, start=0):
    given = feeds(rows, start)
    assert outputs.keys() == OUTPUTS.keys()
    np.testing.assert_array_equal(outputs["y"], given["x"] / 2 + 2, strict=True)
    np.testing.assert_array_equal(outputs["found"], TABLE[given["ids"]], strict=True)


def test_declares_its_signature(session):
    for found, expected in ((session.spec.inputs, INPUTS), (session.spec.outputs, OUTPUTS)):
        assert {n: (s.dtype, s.shape) for n, s in found.items()} == {
            n: (s.dtype, s.shape) for n, s in expected.items()
        }
    assert session.spec.why_not_batchable() is None


@pytest.mark.parametrize("rows", [0, 1, 2, 65])
def test_answers_any_number_of_rows(session, rows):
    check(session.run(feeds(rows)), rows)


def test_returns_only_what_is_fetched(session):
    assert list(session.run(feeds(), ["found"])) == ["found"]
    assert list(session.run(feeds(), ("found", "y"))) == ["found", "y"]
    check(session.run(feeds(), ()))


def test_takes_read_only_unaligned_feeds_and_leaves_them_alone(session):
    raw = {name: b"\0" + x.tobytes() for name, x in feeds().items()}
    given = {name: np.ndarray(x.shape, x.dtype, raw[name], 1) for name, x in feeds().items()}
    assert not given["x"].flags.aligned
    check(session.run(given))
    np.testing.assert_array_equal(given["x"], feeds()["x"])


def test_takes_strided_feeds(session):
    check(session.run({name: x[::-1].copy()[::-1] for name, x in feeds().items()}))


def test_says_whether_it_shares_memory(session):
    given = feeds()
    first = session.run(given)
    session.run(feeds(start=100))
    check(first)
    assert session.shares_memory == (not np.array_equal(given["x"], feeds()["x"]))


def test_blames_an_index_out_of_range_on_the_input_and_carries_on(session):
    with pytest.raises(InvalidInput):
        session.run({**feeds(), "ids": np.array([0, 1, 99])})
    check(session.run(feeds()))


def test_refuses_an_unknown_target(session):
    with pytest.raises(SessionError, match="unknown target 'nope'") as caught:
        session.run(feeds(), targets=["nope"])
    assert caught.value.code == Code.INVALID_ARGUMENT


def test_threads_get_their_own_answers(session):
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda start: session.run(feeds(start=start)), range(40)))
    for start, outputs in enumerate(answers):
        check(outputs, start=start)


def test_outputs_outlive_it_and_closing_twice_is_harmless(session):
    outputs = session.run(feeds())
    session.close()
    session.close()
    check(outputs)
    with pytest.raises(SessionClosed):
        session.run(feeds())


def test_loads_on_several_threads_at_once(path):
    with ThreadPoolExecutor(3) as pool:
        loading = [pool.submit(load, path, inputs=INPUTS, outputs=OUTPUTS) for _ in range(3)]
    for future in loading:
        with future.result() as session:
            check(session.run(feeds()))


def test_is_unaffected_by_a_copy_over_its_files(own_copy):
    path, files = own_copy
    with load(path, inputs=INPUTS, outputs=OUTPUTS) as session:
        for file in files:
            file.write_bytes(bytes(file.stat().st_size))
        check(session.run(feeds()))


@pytest.mark.parametrize("kept", [0, 0.3, 0.6])
def test_refuses_a_half_copied_model(own_copy, kept):
    path, files = own_copy
    for file in files:
        file.write_bytes(file.read_bytes()[: int(file.stat().st_size * kept)])
    assert any(file.name in load_error(path) or "Model" in load_error(path) for file in files)


def test_refuses_a_device_that_is_not_there(path):
    assert "device 'cuda:99' is not available" in load_error(path, device="cuda:99")
    assert "unknown device 'tpu'" in load_error(path, device="tpu")


def test_loads_in_a_spawned_process(path):
    options = LoadOptions(inputs=INPUTS, outputs=OUTPUTS)
    loader = pickle.dumps(functools.partial(backend_for(path).load, path, options))
    # The child cannot import this module, so its work is sent as source.
    work = f"__import__('pickle').loads(loader)()[{DEFAULT_SIGNATURE!r}].run(feeds)"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:
        check(child.submit(eval, work, {"loader": loader, "feeds": feeds()}).result())
