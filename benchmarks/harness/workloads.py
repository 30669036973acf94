"""The models and their inputs, and the bare model that servers are checked and timed against."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.harness import BenchmarkError, machine
from benchmarks.harness.rounds import Contender, Sample

Tensors: TypeAlias = Mapping[str, np.ndarray]
Shape: TypeAlias = Sequence[int | str]

MINILM_REPOSITORY = "Xenova/all-MiniLM-L6-v2"
PADDING_TABLE = {
    "batching.pad.input_ids": 0,
    "batching.pad.attention_mask": 0,
    "batching.pad.token_type_ids": 0,
    "batching.trim.last_hidden_state": "input_ids",
}
# The most that an answer may differ from the bare model's. Outputs here are of the order of 1.
ROUNDING = 1e-4


@dataclass(frozen=True)
class Workload:
    path: Path
    feeds: Tensors
    batch_sizes: Sequence[int] = (16, 32, 64, 128, 256)
    """Where to look for the bare model's best rate."""
    slowness: float = 1
    """How much longer a round must be to hold enough batches."""

    @cached_property
    def _session(self) -> onnxruntime.InferenceSession:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        return onnxruntime.InferenceSession(self.path, options)

    def answer(self, feeds: Tensors) -> Tensors:
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, feeds), strict=True))

    def bare(self, batches: Sequence[Tensors], seconds: float) -> Sample:
        """Rows a second with no server, on the server's core, in whole passes over `batches`."""
        rows = sum(len(next(iter(batch.values()))) for batch in batches)

        def one_pass() -> None:
            for batch in batches:
                self._session.run(None, batch)

        with machine.pinned(machine.SERVER_CORE):
            return Sample(rows * calls_a_second(one_pass, seconds))

    def bare_by_size(self) -> dict[str, Contender]:
        return {
            f"bare model, batch {size}": partial(
                self.bare, [{name: row.repeat(size, 0) for name, row in self.feeds.items()}]
            )
            for size in self.batch_sizes
        }


def calls_a_second(function: Callable[[], object], seconds: float) -> float:
    began, calls, elapsed = time.perf_counter(), 0, 0.0
    while elapsed < seconds:
        function()
        calls, elapsed = calls + 1, time.perf_counter() - began
    return calls / elapsed


def check(got: Tensors, expected: Tensors, tolerance: float = ROUNDING) -> float:
    """Returns the largest difference, and raises if it is more than rounding."""
    shapes, wanted = ({name: a.shape for name, a in side.items()} for side in (got, expected))
    if shapes != wanted:
        raise BenchmarkError(f"an answer has {shapes}, and the bare model's has {wanted}")
    largest = float(
        np.max([np.abs(got[name] - expected[name]).max() for name in expected], initial=0)
    )
    if not largest <= tolerance:
        raise BenchmarkError(f"an answer is {largest:.3g} from the bare model's")
    return largest


def floats(*shape: int) -> Tensors:
    return {"x": np.random.default_rng(shape).standard_normal(shape, np.float32)}


def tokens(ids: Sequence[int], padded_length: int = 0) -> Tensors:
    row = np.zeros((1, max(len(ids), padded_length)), np.int64)
    row[0, : len(ids)] = ids
    mask = (np.arange(row.size) < len(ids)).astype(np.int64)[None]
    return {"input_ids": row, "attention_mask": mask, "token_type_ids": np.zeros_like(row)}


def random_tokens(random: np.random.Generator, length: int) -> Tensors:
    return tokens(random.integers(1000, 30000, length))


@cache
def tiny(width: int | str = 16) -> Workload:
    """x/2 + 2. A name in place of the width leaves it free."""
    nodes = [
        helper.make_node("Mul", ["x", "half"], ["halved"]),
        helper.make_node("Add", ["halved", "two"], ["y"]),
    ]
    constants = {"half": np.array(0.5, np.float32), "two": np.array(2, np.float32)}
    return Workload(_save(nodes, constants, [width], [width]), floats(1, 16))


@cache
def mlp() -> Workload:
    random, nodes, weights, last = np.random.default_rng(0), [], {}, "x"
    for layer, shape in enumerate(itertools.pairwise((256, 1024, 1024, 1024, 16))):
        if layer:
            nodes.append(helper.make_node("Relu", [last], [last := f"hidden{layer}"]))
        weights[f"w{layer}"] = random.standard_normal(shape, np.float32) / shape[0] ** 0.5
        nodes.append(helper.make_node("MatMul", [last, f"w{layer}"], [last := f"product{layer}"]))
    nodes[-1].output[0] = "y"
    return Workload(_save(nodes, weights, [256], [16]), floats(1, 256))


@cache
def image() -> Workload:
    mean = helper.make_node("ReduceMean", ["x", "axes"], ["y"], keepdims=0)
    path = _save([mean], {"axes": np.array([2, 3])}, [3, 224, 224], [3])
    return Workload(path, floats(1, 3, 224, 224), batch_sizes=(1, 4, 16))


@cache
def minilm() -> Workload:
    feeds = random_tokens(np.random.default_rng(0), 32)
    return Workload(from_minilm("onnx/model.onnx"), feeds, (2, 4, 8, 16, 32), slowness=2)


def from_minilm(filename: str) -> Path:
    from huggingface_hub import hf_hub_download  # Slow to import, and most parts do without.

    return Path(hf_hub_download(MINILM_REPOSITORY, filename))


def _save(nodes: Sequence[onnx.NodeProto], constants: Tensors, x_row: Shape, y_row: Shape) -> Path:
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", *row])
        for name, row in (("x", x_row), ("y", y_row))
    )
    initializers = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "workload", [x], [y], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    onnx.save(model, path := machine.new_folder() / "model.onnx")
    return path
