"""Functions whose steps are other sessions.

`definition` is what an author writes. `wiring` checks its names and cycles, and `types` its
dtypes and shapes. `program` picks the steps that a request needs, `run` takes one request through
them, `pins` keeps what those steps call fixed, and `session` admits and drains requests.
"""

from carpool_batching.graph.definition import Argument, Callee, Graph, GraphError, Node, Output, Pin
from carpool_batching.graph.session import GraphSession

__all__ = ["Argument", "Callee", "Graph", "GraphError", "GraphSession", "Node", "Output", "Pin"]
