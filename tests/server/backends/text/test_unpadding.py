"""The rewrite that skips padding, on a small transformer that is written out by hand."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from carpool_server.backends.text.unpadding import skip_padding

WIDTH = 6


def transformer():
    random, node = np.random.default_rng(0), helper.make_node
    shapes = {"words": (50, WIDTH), "up": (WIDTH, 9), "bias": (9,), "down": (9, WIDTH)}
    shapes |= {"query": (WIDTH, WIDTH), "scale": (WIDTH,)}
    constants = {name: random.normal(size=x).astype(np.float32) for name, x in shapes.items()}
    constants |= {"axis": np.array([1]), "hidden": np.float32(-1e30)}
    nodes = [
        node("Gather", ["words", "input_ids"], ["x"]),
        node("MatMul", ["x", "query"], ["queries"]),
        node("Transpose", ["x"], ["keys"], perm=[0, 2, 1]),
        node("MatMul", ["queries", "keys"], ["scores"]),
        node("Cast", ["attention_mask"], ["flags"], to=TensorProto.BOOL),
        node("Unsqueeze", ["flags", "axis"], ["seen"]),
        node("Where", ["seen", "scores", "hidden"], ["masked"]),
        node("Softmax", ["masked"], ["weights"]),
        node("MatMul", ["weights", "x"], ["attended"]),
        node("MatMul", ["attended", "up"], ["wide"]),
        node("Add", ["wide", "bias"], ["biased"]),
        node("Tanh", ["biased"], ["active"]),
        node("MatMul", ["active", "down"], ["narrow"]),
        node("Add", ["narrow", "x"], ["sum"]),
        node("LayerNormalization", ["sum", "scale"], ["states"]),
    ]
    value, names = helper.make_tensor_value_info, ("input_ids", "attention_mask")
    graph = helper.make_graph(
        nodes,
        "small",
        [value(name, TensorProto.INT64, ["rows", "tokens"]) for name in names],
        [value("states", TensorProto.FLOAT, ["rows", "tokens", WIDTH])],
        [numpy_helper.from_array(np.asarray(x), name) for name, x in constants.items()],
    )
    model = helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)])
    return onnx.shape_inference.infer_shapes(model)


def test_real_tokens_get_the_same_states_and_only_they_pass_the_weights():
    plain, rewritten = transformer(), transformer()
    assert skip_padding(rewritten.graph)
    rewritten.graph.output.add(name="wide/unpadded")
    before, after = (
        onnxruntime.InferenceSession(x.SerializeToString()) for x in (plain, rewritten)
    )
    random = np.random.default_rng(1)
    for rows in (1, 2, 7, 20):
        lengths = random.integers(1, 12, rows)
        mask = np.arange(lengths.max()) < lengths[:, None]
        feeds = {"input_ids": random.integers(0, 50, mask.shape), "attention_mask": mask * 1}
        states, wide = after.run(None, feeds)
        np.testing.assert_allclose(states[mask], before.run(None, feeds)[0][mask], atol=1e-5)
        assert wide.shape == (lengths.sum(), 9)


def test_without_shapes_nothing_is_found():
    model = transformer()
    del model.graph.value_info[:]
    assert not skip_padding(model.graph)
