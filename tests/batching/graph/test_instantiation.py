"""What a graph infers, and what it refuses, before any request."""

import numpy as np
import pytest

from carpool_batching import (
    Code,
    FunctionSession,
    GraphSession,
    QueuedSession,
    SessionError,
    SessionSpec,
    TensorSpec,
)
from carpool_batching.graph import Argument, Graph, GraphError, Node, Output
from support.graphs import A_AND_B_TO_Y, ROWS, X_TO_Y, batched, double, subtract
from support.sessions import Caller, RecordingSession, drain, floats, threadless


def session(spec=X_TO_Y, function=double):
    return QueuedSession(FunctionSession(function, spec), scheduler=threadless())


def taking(dtype, shape, **keywords):
    spec = TensorSpec(dtype, shape, **keywords)
    return session(SessionSpec({"x": spec}, {"y": spec}))


def instantiate(**parts):
    usual = {
        "arguments": {"x": Argument()},
        "nodes": {"a": Node(session(), {"x": "x"})},
        "results": {"y": "a.y"},
    }
    return GraphSession(Graph(**{**usual, **parts}))


def answer(graph, feeds):
    caller = Caller(graph, feeds)
    drain(graph.scheduler)
    return caller


def then(second, **inputs):
    return {"nodes": {"a": Node(session(), {"x": "x"}), "b": Node(second, inputs)}}


FAULTS = {
    "the graph has no nodes": {"nodes": {}},
    "the graph has no results": {"results": {}},
    "node 'a.b' needs another name": {"nodes": {"a.b": Node(session(), {"x": "x"})}},
    "node 'attrs' needs another name": {"nodes": {"attrs": Node(session(), {"x": "x"})}},
    "node 'b' has no input 'z'; it has 'x'": then(session(), z="a.y"),
    "node 'b': input 'x' (float32[?]) has no source": then(session()),
    "node 'b': input 'x' reads 'c.y', which is neither an argument ('x') nor NODE.OUTPUT of a "
    "node ('a', 'b')": then(session(), x="c.y"),
    "node 'b': input 'x' reads 'a', which is neither": then(session(), x="a"),
    "node 'b': input 'x' reads output 'z' of node 'a', which has only 'y'": then(
        session(), x="a.z"
    ),
    "node 'b': input 'x' takes int64[?], but output 'y' of node 'a' is float32[?]": then(
        taking("int64", (None,)), x="a.y"
    ),
    "node 'b': input 'x' takes float32[?, 3], but output 'y' of node 'a' is float32[?]": then(
        taking("float32", (None, 3)), x="a.y"
    ),
    "node 'b': input 'x' takes int64[?], but argument 'x' is float32[?]": then(
        taking("int64", (None,)), x="x"
    ),
    "node 'a': input 'x' takes float32[4], but argument 'x' is any[3]": {
        "arguments": {"x": Argument(shape=[3])},
        "nodes": {"a": Node(taking("float32", (4,)), {"x": "x"})},
    },
    "cycle: 'b' -> 'b'": then(session(), x="b.y"),
    "cycle: 'a' -> 'b' -> 'a'": {
        "nodes": {"a": Node(session(), {"x": "b.y"}), "b": Node(session(), {"x": "a.y"})}
    },
    "result 'y' reads output 'z' of node 'a', which has only 'y'": {"results": {"y": "a.z"}},
    "result 'y' has no source": {"results": {"y": Output("")}},
    "result 'y' is declared as int32[...], but output 'y' of node 'a' is float32[?]": {
        "results": {"y": Output("a.y", "int32")}
    },
    "argument 'x': unknown dtype 'float'": {"arguments": {"x": Argument("float")}},
    "argument 'unread' needs a dtype": {"arguments": {"x": Argument(), "unread": Argument()}},
    "result 'y' needs a dtype": {
        "arguments": {"x": Argument("float32")},
        "nodes": {"a": Node(session(None), {"x": "x"})},
    },
    "node 'a': input 'x' is required, but argument 'x' is optional": {
        "arguments": {"x": Argument(optional=True)}
    },
    "result 'y' reads argument 'z', which callers may leave out": {
        "arguments": {"x": Argument(), "z": Argument("bool", optional=True)},
        "results": {"y": "z"},
    },
    "'a.y', which is both an argument and output 'y' of node 'a'": {
        "arguments": {"x": Argument(), "a.y": Argument("bool")}
    },
    "no node reads attribute 'k'": {"attrs": {"k": 1}},
    "result 'y' reads attribute 'k', which only a node can": {
        "attrs": {"k": 1},
        "results": {"y": "attrs.k"},
    },
    "node 'b': input 'x' reads 'attrs.k'; the attributes are none": then(session(), x="attrs.k"),
    "node 'b': with attribute 'k', input 'x' holds 0.5, which does not fit int64": {
        "attrs": {"k": 0.5},
        **then(taking("int64", ()), x="attrs.k"),
    },
    "node 'b': input 'x' takes float32[3], but attribute 'k' is float32[2]": {
        "attrs": {"k": [1, 2]},
        **then(taking("float32", (3,)), x="attrs.k"),
    },
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_named(message):
    with pytest.raises(GraphError) as raised:
        instantiate(**FAULTS[message])
    assert message in str(raised.value)


def test_an_argument_takes_the_narrowest_type_of_its_readers():
    nodes = {
        "a": Node(taking("int32", (None, 3, None)), {"x": "x"}),
        "b": Node(taking("int32", (None, None, 5)), {"x": "x"}),
    }
    spec = instantiate(nodes=nodes, results={"y": "a.y", "same": "x"}).spec
    assert spec.inputs == {"x": TensorSpec("int32", (None, 3, 5))}
    assert spec.outputs == {"y": TensorSpec("int32", (None, 3, None)), "same": spec.inputs["x"]}


def test_shapes_that_are_only_hints_bind_nothing():
    hinted = TensorSpec("float32", (1, 7))
    loose = session(SessionSpec({"x": hinted}, {"y": hinted}, strict_shapes=False))
    graph = instantiate(nodes={"a": Node(loose, {"x": "x"})})
    assert answer(graph, floats(1, 2)).y == [2, 4]


def test_a_graph_with_a_stateful_node_is_stateful():
    stateful = session(SessionSpec(X_TO_Y.inputs, X_TO_Y.outputs, stateful=True))
    assert instantiate(**then(stateful, x="x")).spec.stateful
    assert not instantiate().spec.stateful


def test_names_may_have_dots_and_colons():
    spec = SessionSpec({"in.0:0": ROWS}, {"out.1:0": ROWS})
    node = session(spec, lambda **feeds: {"out.1:0": feeds["in.0:0"] + 1})
    graph = instantiate(
        arguments={"input.1": Argument()},
        nodes={"a": Node(node, {"in.0:0": "input.1"}), "b": Node(node, {"in.0:0": "a.out.1:0"})},
        results={"y.z:0": "b.out.1:0"},
    )
    assert answer(graph, {"input.1": np.float32([1])}).result["y.z:0"].tolist() == [3]


def test_a_node_without_a_spec_is_checked_on_each_call():
    def graph(result):
        nodes = {"a": Node(session(None), {"x": "x"})}
        return instantiate(arguments={"x": Argument("float32")}, nodes=nodes, results={"y": result})

    assert answer(graph(Output("a.y", "float32")), floats(1)).y == [2]
    error = answer(graph(Output("a.y", "float32", [3])), floats(1)).error
    assert error.code is Code.FAILED_PRECONDITION
    assert error.message == (
        "result 'y' should be float32[3], but output 'y' of node 'a' is float32[1]"
    )
    error = answer(graph(Output("a.z", "float32")), floats(1)).error
    assert error.message.startswith("node 'a': ")
    assert "'z'" in error.message


def test_an_optional_argument_may_be_left_out():
    spec = SessionSpec({"a": ROWS, "b": TensorSpec("float32", (), optional=True)}, {"y": ROWS})
    graph = instantiate(
        arguments={"x": Argument(), "less": Argument(optional=True)},
        nodes={"a": Node(session(spec, lambda a, b=1: {"y": a - b}), {"a": "x", "b": "less"})},
    )
    assert answer(graph, floats(5)).y == [4]
    assert answer(graph, {**floats(5), "less": np.float32(3)}).y == [2]


def test_text_and_bytes_stand_in_for_each_other():
    spec = TensorSpec("string", (None,))
    upper = session(SessionSpec({"x": spec}, {"y": spec}), lambda x: {"y": [x[0].upper()]})
    graph = instantiate(
        arguments={"x": Argument("bytes")},
        nodes={"a": Node(upper, {"x": "x"})},
        results={"y": Output("a.y", "bytes")},
    )
    assert answer(graph, {"x": ["é"]}).y == ["É".encode()]


def test_an_attribute_is_cast_once_and_cannot_be_changed():
    def spoil(a, b):
        y = a - b
        b += 1
        return {"y": y}

    value = np.float32([1, 2])
    spec = SessionSpec({"a": ROWS, "b": TensorSpec("float32", (2,))}, {"y": ROWS})
    nodes = {"a": Node(session(spec, spoil), {"a": "x", "b": "attrs.k"})}
    graph = instantiate(nodes=nodes, attrs={"k": value})
    value += 10
    assert [answer(graph, floats(5, 5)).y for _ in range(2)] == [[4, 3], [4, 3]]


def test_an_attribute_is_repeated_for_each_row_so_that_its_node_can_batch():
    scheduler, model = threadless(), RecordingSession(subtract, A_AND_B_TO_Y)
    nodes = {"a": Node(batched(scheduler, model), {"a": "x", "b": "attrs.k"})}
    callers = [
        Caller(instantiate(nodes=nodes, attrs={"k": 1}), floats(10, 20)),
        Caller(instantiate(nodes=nodes, attrs={"k": 3}), floats(10)),
    ]
    drain(scheduler)
    assert [caller.y for caller in callers] == [[9, 19], [7]]
    assert model.fed("b") == [[1, 1, 3]]


def test_an_attribute_is_not_repeated_without_bound():
    spec = SessionSpec({"a": TensorSpec("float32", (None, None)), "b": ROWS}, {"y": ROWS})
    nodes = {"a": Node(session(spec), {"a": "x", "b": "attrs.k"})}
    with pytest.raises(SessionError) as raised:
        instantiate(nodes=nodes, attrs={"k": 1}).run({"x": np.empty((2**36, 0), np.float32)})
    assert raised.value.code is Code.RESOURCE_EXHAUSTED
