"""Small ONNX models, built where a test needs them."""

from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from carpool_batching.core.dtypes import NUMPY_DTYPES


def tensor(name, dtype, shape):
    """Declares an input or output. In `shape`, None or a string is a free dimension."""
    element = helper.np_dtype_to_tensor_dtype(NUMPY_DTYPES[dtype])
    return helper.make_tensor_value_info(name, element, shape)


def save_graph(path, nodes, inputs, outputs, initializers=None, **save_options):
    """Writes a model, making its folder if need be. `initializers` maps names to arrays."""
    weights = [numpy_helper.from_array(np.asarray(x), n) for n, x in (initializers or {}).items()]
    graph = helper.make_graph(nodes, "test", inputs, outputs, weights)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 3)]
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path, **save_options)
    return path


def half_plus_two(path, width=16, scale=0.5):
    """y = x * scale + 2, for float32 x[None, width]."""
    return save_graph(
        path,
        [
            helper.make_node("Mul", ["x", "scale"], ["scaled"]),
            helper.make_node("Add", ["scaled", "two"], ["y"]),
        ],
        [tensor("x", "float32", (None, width))],
        [tensor("y", "float32", (None, width))],
        {"scale": np.float32(scale), "two": np.float32(2)},
    )


def identity(path, dtype, shape):
    """y = x. A `shape` of None has any rank."""
    nodes = [helper.make_node("Identity", ["x"], ["y"])]
    return save_graph(path, nodes, [tensor("x", dtype, shape)], [tensor("y", dtype, shape)])


def lookup(path, table, **save_options):
    """y = table[ids], for int64 ids[None]. An id past the table is the caller's fault."""
    return save_graph(
        path,
        [helper.make_node("Gather", ["table", "ids"], ["y"])],
        [tensor("ids", "int64", (None,))],
        [tensor("y", table.dtype.name, (None, *table.shape[1:]))],
        {"table": table},
        **save_options,
    )
