"""Small graphs over sessions that a test can watch and step."""

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    GraphSession,
    SessionSpec,
    TensorSpec,
)
from carpool_batching.graph import Argument, Graph, Node
from support.sessions import RecordingSession

ROWS = TensorSpec("float32", (None,))
X_TO_Y = SessionSpec({"x": ROWS}, {"y": ROWS})
A_AND_B_TO_Y = SessionSpec({"a": ROWS, "b": ROWS}, {"y": ROWS})


def double(x):
    return {"y": x * 2}


def subtract(a, b):
    return {"y": a - b}


def batched(scheduler, model=None, **options):
    """`model`, or one that doubles, behind a queue that does not wait for more."""
    options = BatchingOptions(batch_timeout_ms=0, **options)
    return BatchingSession(model or RecordingSession(double, X_TO_Y), options, scheduler=scheduler)


def chain(*sessions, **keywords):
    """x -> n0 -> n1 ... -> y, over sessions or functions that find one."""
    nodes, source = {}, "x"
    for place, session in enumerate(sessions):
        nodes[f"n{place}"] = Node(session, {"x": source})
        source = f"n{place}.y"
    graph = Graph(arguments={"x": Argument()}, nodes=nodes, results={"y": source})
    return GraphSession(graph, **keywords)


def diamond(left, right, join):
    """y = join(left(x), right(x)), with each side as a result too."""
    nodes = {
        "join": Node(join, {"a": "left.y", "b": "right.y"}),
        "left": Node(left, {"x": "x"}),
        "right": Node(right, {"x": "x"}),
    }
    results = {"y": "join.y", "left": "left.y", "right": "right.y", "x": "x"}
    return GraphSession(Graph(arguments={"x": Argument()}, nodes=nodes, results=results))
