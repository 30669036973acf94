import collections
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from carpool_batching import InvalidInput, RunOptions, SessionError, TensorSpec
from carpool_batching.core.dtypes import NUMPY_DTYPES
from support.backends import described, load, load_error, write_source

pytestmark = pytest.mark.frameworks
torch = pytest.importorskip("torch")
nn, Dim = torch.nn, torch.export.Dim

ROWS = TensorSpec("float32", (None, 2))
ANY = TensorSpec("float32", (None, None))
UNTRIED = {"inputs": {"x": ANY}, "outputs": {"output": ANY}, "stateful": True}
ONES = np.ones((1, 2), np.float32)


def module(forward, **members):
    """A module with `forward` as its method, and with these buffers and layers."""
    net = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        (net.add_module if isinstance(member, nn.Module) else net.register_buffer)(name, member)
    return net


@pytest.fixture
def exported(tmp_path):
    def save(net, *args, dynamic=None, **kwargs):
        program = torch.export.export(net, args, kwargs, dynamic_shapes=dynamic)
        torch.export.save(program, tmp_path / "model.pt2")
        return tmp_path / "model.pt2"

    return save


@pytest.fixture
def scripted(tmp_path):
    def save(net, *traced_with):
        script = torch.jit.trace(net, traced_with) if traced_with else torch.jit.script(net)
        script.save(tmp_path / "model.pt")
        return tmp_path / "model.pt"

    return save


def listed(outputs):
    return {name: array.tolist() for name, array in outputs.items()}


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize("shape", [(), (2, 3)])
def test_dtypes_and_scalars(exported, dtype, shape):
    example = torch.ones(shape, dtype=getattr(torch, dtype))
    session = load(exported(module(lambda self, x: x.clone()), example))
    assert session.spec.inputs["x"] == session.spec.outputs["output"] == TensorSpec(dtype, shape)
    x = np.full(shape, 3, NUMPY_DTYPES[dtype])
    np.testing.assert_array_equal(session.run({"x": x})["output"], x, strict=True)


def test_export_keeps_dimensions_their_bounds_and_their_guards(exported):
    dims = {0: Dim("batch"), 1: Dim("tokens", max=512)}
    net = module(lambda self, a, b: (a + b).sum(1))
    session = load(exported(net, torch.ones(2, 3), torch.ones(2, 3), dynamic=(dims, dims)))
    a, b = session.spec.inputs.values()
    assert a == b
    assert (a.shape, a.max_shape) == ((None, None), (None, 512))
    assert session.spec.outputs["output"].dims == a.dims[:1] != (None,)
    with pytest.raises(InvalidInput, match="Guard failed"):
        session.run({"a": ONES, "b": ONES[:, :1]})


@pytest.mark.parametrize(
    ("compute", "words"),
    [
        (lambda x: nn.functional.embedding(x.long(), torch.ones(3, 2)), "index out of range"),
        (lambda x: torch.ones(3)[x.long()], "out of bounds"),
        (lambda x: x @ torch.ones(2, 2), "cannot be multiplied"),
        (lambda x: x + torch.ones(2), "must match the size"),
        (lambda x: nn.functional.conv1d(x[..., None], torch.ones(1, 2, 1)), "channels"),
    ],
)
def test_what_an_operator_says_of_its_input_is_blamed_on_it(scripted, compute, words):
    path = scripted(module(lambda self, x: compute(x)), torch.ones(1, 2))
    session = load(path, **UNTRIED)
    with pytest.raises(InvalidInput, match=words):
        session.run({"x": np.full((1, 3), 9, np.float32)})


def test_a_failed_check_on_a_value_is_blamed_on_the_input(exported):
    def forward(self, x):
        torch._check((size := x[0].item()) < 5)
        return x + size

    session = load(exported(module(forward), torch.ones(1, dtype=torch.int64)))
    with pytest.raises(InvalidInput, match="Runtime assertion failed"):
        session.run({"x": np.array([9])})


def test_another_error_is_not_blamed_on_the_input(scripted):
    path = scripted(module(lambda self, x: torch.linalg.inv(x)), torch.eye(2))
    session = load(path, **UNTRIED)
    with pytest.raises(RuntimeError, match="singular"):
        session.run({"x": np.zeros((2, 2), np.float32)})


def test_export_with_automatic_dimensions_takes_one_row(exported):
    session = load(exported(nn.Linear(2, 5), torch.ones(4, 2), dynamic=({0: Dim.AUTO},)))
    assert session.run({"input": ONES})["output"].shape == (1, 5)


def test_export_with_nested_arguments_constants_and_results(exported):
    def forward(self, pair, times, *, bias):
        return {"sum": pair["a"] + pair["b"], "more": [bias * times, None, bias], "rows": 1}

    pair = {"a": torch.ones(1, 2), "b": torch.ones(1, 2)}
    session = load(exported(module(forward), pair, 3, bias=torch.ones(())))
    outputs = session.run({"pair_a": ONES, "pair_b": ONES * 2, "bias": np.array(2, np.float32)})
    assert listed(outputs) == {"sum": [[3, 3]], "more_0": 6, "more_2": 2, "rows": 1}


def test_export_with_a_dynamic_integer(exported):
    net = module(lambda self, x, n: x * n)
    session = load(exported(net, torch.ones(1, 2), 3, dynamic=(None, Dim.DYNAMIC)))
    assert str(session.spec.inputs["n"]) == "int64[]"
    assert listed(session.run({"x": ONES, "n": np.array(5)})) == {"output": [[5, 5]]}


def counter():
    def forward(self, x):
        self.count[0].add_(1)
        return x + self.count

    return module(forward, count=torch.zeros(1))


@pytest.mark.parametrize("kind", ["export", "script"])
def test_a_model_that_changes_a_buffer_is_stateful_and_starts_fresh(exported, scripted, kind):
    session = load(
        exported(counter(), torch.ones(1, 2)) if kind == "export" else scripted(counter())
    )
    assert session.spec.stateful
    assert [session.run({"x": ONES})["output"][0, 0] for _ in range(2)] == [2, 3]


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Dropout(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    )


def test_a_traced_model_needs_no_settings_and_batches(scripted):
    net = convolutional().eval()
    session = load(scripted(net, torch.ones(1, 3, 8, 8)))
    assert described(session.spec.inputs) == {"input": "float32[?, 3, ?, ?]"}
    assert session.spec.why_not_batchable() is None
    x = torch.rand(5, 3, 9, 7)
    np.testing.assert_allclose(session.run({"input": x.numpy()})["output"], net(x).detach(), 1e-4)


def test_traced_inputs_keep_their_dtypes_and_grow_together(scripted):
    net = module(lambda self, ids, mask: self.table(ids).sum(2) * mask, table=nn.Embedding(9, 4))
    session = load(scripted(net, torch.ones(1, 5, dtype=torch.int32), torch.ones(1, 5).bool()))
    assert described(session.spec.inputs) == {"ids": "int32[?, ?]", "mask": "bool[?, ?]"}


@pytest.mark.parametrize("forward", [lambda self, x: x.sum(0), lambda self, x: x.squeeze()])
def test_a_traced_model_that_does_not_keep_rows_is_not_batched(scripted, forward):
    session = load(scripted(module(forward), torch.ones(3, 2)))
    assert session.spec.why_not_batchable()
    assert listed(session.run({"x": ONES})) == {"output": [1, 1]}


@pytest.mark.parametrize(
    ("build", "x"),
    [
        (lambda: nn.Linear(5, 2).double(), torch.rand(2, 3, 5).double()),
        (convolutional, torch.rand(2, 3, 6, 6)),
        (lambda: nn.Embedding(9, 4), torch.tensor([1, 8])),
    ],
)
def test_a_scripted_model_needs_no_settings_and_runs_in_eval_mode(scripted, build, x):
    net = build()
    session = load(scripted(net))
    assert session.spec.inputs == {"input": TensorSpec(x.numpy().dtype, None)}
    assert not session.spec.stateful
    expected = net.eval()(x).detach()
    np.testing.assert_allclose(session.run({"input": x.numpy()})["output"], expected, 1e-4)


def test_a_model_that_cannot_be_worked_out_asks_for_settings(scripted):
    def forward(self, x):
        return x.view(-1, 7, 11).argmax(1)

    path = scripted(module(forward))
    assert "[inputs.NAME]" in load_error(path)
    session = load(path, inputs={"x": TensorSpec("float32", (None, 77))})
    assert described(session.spec.outputs) == {"output": "int64[?, ?]"}


def test_script_arguments_that_are_not_tensors(scripted):
    def forward(self, words: list[str], suffix: str = "!", scale: int = 1):
        return [word + suffix for word in words], torch.tensor([len(w) * scale for w in words])

    session, words = load(scripted(module(forward))), np.array(["a", "bc"], object)
    assert described(session.spec.inputs) == {
        "words": "string[?]",
        "suffix": "string[]",
        "scale": "int64[]",
    }
    outputs = session.run({"words": words, "scale": np.array(2)})
    assert listed(outputs) == {"output_0": ["a!", "bc!"], "output_1": [2, 4]}


Pair = collections.namedtuple("Pair", "difference total")


def subtract(self, a, b):
    return Pair(a - b, a + b)


@pytest.mark.parametrize(
    ("three", "one", "inputs", "outputs"),
    [
        ("a", "b", ["b", "a"], {"total": 4, "difference": 2}),
        ("INPUT__0", "INPUT__1", ["INPUT__1", "INPUT__0"], {"OUTPUT__1": 4, "OUTPUT__0": 2}),
        ("left", "right", ["left", "right"], {"first": 2, "second": 4}),
        ("a", "b", ["a", "b"], {"sum__1": 4}),
    ],
)
def test_declared_names_match_by_name_index_or_order(scripted, three, one, inputs, outputs):
    path = scripted(module(subtract))
    session = load(path, inputs=dict.fromkeys(inputs, ROWS), outputs=dict.fromkeys(outputs, ROWS))
    found = session.run({three: ONES * 3, one: ONES})
    assert {name: array[0, 0] for name, array in found.items()} == outputs


@pytest.mark.parametrize(
    "names", [["a"], ["b", "typo"], ["I__0", "I__2"], ["I__0", "J__0"], ["x", "y", "z"]]
)
def test_declared_inputs_that_do_not_match(scripted, names):
    message = load_error(scripted(module(subtract)), inputs=dict.fromkeys(names, ROWS))
    assert "do not match forward(a, b)" in message


def test_a_declared_output_that_the_model_lacks(scripted):
    path = scripted(module(subtract))
    session = load(path, inputs={"a": ROWS, "b": ROWS}, outputs={"OUTPUT__2": ROWS})
    with pytest.raises(SessionError, match="no output 'OUTPUT__2'"):
        session.run({"a": ONES, "b": ONES})


def test_a_dict_of_tensors(scripted):
    def forward(self, batch: dict[str, torch.Tensor]):
        return {"y": batch["x"] * 2}

    path = scripted(module(forward))
    assert "[inputs.NAME]" in load_error(path)
    assert listed(load(path, inputs={"x": ROWS}).run({"x": ONES})) == {"y": [[2, 2]]}


def test_runs_in_inference_mode_with_the_threads_that_it_is_given(scripted):
    def forward(self, x):
        return torch.tensor([torch.is_grad_enabled()])

    session = load(scripted(module(forward)), intra_op_threads=3)

    def threads_after_run(limit):
        assert not session.run({"x": ONES}, options=RunOptions(intra_op_threads=limit))["output"]
        return torch.get_num_threads()

    with ThreadPoolExecutor(1) as pool:
        assert list(pool.map(threads_after_run, [None, 1])) == [3, 3]


def test_a_module_without_forward(scripted):
    assert "has no `forward`" in load_error(scripted(nn.LSTM(2, 2)))


def test_the_wrong_kind_of_file(tmp_path, exported, scripted):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "weights.pt")
    assert "checkpoint from torch.save" in load_error(tmp_path / "weights.pt")
    misnamed = exported(nn.Linear(2, 2), torch.ones(1, 2)).rename(tmp_path / "export.pt")
    assert "rename it to end in .pt2" in load_error(misnamed)
    misnamed = scripted(nn.Linear(2, 2)).rename(tmp_path / "script.pt2")
    assert "rename it to end in .pt" in load_error(misnamed)


class Tally(nn.Module):
    """Its state is in no buffer."""

    def __init__(self, least=0):
        super().__init__()
        self.count, self.least = 0, least

    def forward(self, x):
        assert bool(x.min() >= self.least)
        self.count += 1
        return x * 0 + self.count + 1


@pytest.mark.parametrize("build", [counter, Tally, lambda: Tally(least=50)])
def test_a_declared_script_is_checked_for_state_on_a_spare_copy(scripted, build):
    session = load(scripted(build()), inputs={"x": ROWS}, outputs={"y": ROWS})
    assert session.spec.stateful
    x = ONES if build is counter else ONES * 50
    assert [session.run({"x": x})["y"][0, 0] for _ in range(2)] == [2, 3]


@pytest.mark.parametrize("width", [2, 3])
def test_a_declared_script_without_state_is_not_stateful_even_if_the_run_fails(scripted, width):
    net = nn.Sequential(nn.Linear(width, 2), nn.BatchNorm1d(2), nn.Dropout())
    assert not load(scripted(net), inputs={"x": ROWS}, outputs={"y": ROWS}).spec.stateful


@pytest.mark.parametrize("stateful", [False, True])
def test_a_script_that_is_said_to_be_stateful_is_not_tried(scripted, capfd, stateful):
    def forward(self, x):
        print("ran")
        return x

    path = scripted(module(forward))
    session = load(path, inputs={"x": ROWS}, outputs={"y": ROWS}, stateful=stateful)
    assert session.spec.stateful is stateful
    assert ("ran" in capfd.readouterr().out) is not stateful


def test_an_unregistered_output_type_names_the_module_to_import(tmp_path, monkeypatch):
    """As with the `ModelOutput` of transformers."""
    write_source(
        tmp_path / "model_outputs.py",
        """
        import dataclasses, torch

        @dataclasses.dataclass
        class Scores:
            logits: torch.Tensor

        torch.export.register_dataclass(Scores, serialized_type_name="model_outputs.Scores")
        """,
    )
    export = """
import torch, model_outputs
net = type("Net", (torch.nn.Module,), {"forward": lambda self, x: model_outputs.Scores(x * 2)})()
torch.export.save(torch.export.export(net, (torch.ones(1, 2),)), "model.pt2")
"""
    subprocess.run([sys.executable, "-c", export], cwd=tmp_path, check=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert 'set imports = ["model_outputs"]' in load_error(tmp_path / "model.pt2")
    [y] = load(tmp_path / "model.pt2", imports=("model_outputs",)).run({"x": ONES}).values()
    assert y.tolist() == [[2, 2]]
