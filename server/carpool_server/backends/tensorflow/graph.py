"""What running part of a TensorFlow graph would do, read from its GraphDef."""

import re
from collections.abc import Collection, Iterable
from typing import Any

_WRITES_STATE = re.compile(
    r"Assign.*|(Resource)?(StridedSliceAssign|CountUpTo|(Sparse)?Apply.*|Scatter(?!Nd$).*)"
    r"|DestroyResourceOp|InitializeTable.*|LookupTable(Insert|Import|Remove).*"
    r"|Queue(Enqueue|Dequeue|Close).*|(Ordered)?(Map)?(Stage|Unstage).*"
    r"|IteratorGetNext.*|ReaderRead.*|Rng.*Skip|Stateful(?!PartitionedCall).*"
    r"|WriteFile|Save(V2|Slices)?"
)
_CHECKPOINTS = re.compile(r"(Save|Restore)(V2|Slices?)?|MergeV2Checkpoints")


class GraphIndex:
    """Keeps each node's operator and edges, and none of the weights."""

    def __init__(self, graph_def: Any) -> None:
        self._nodes = {
            node.name: (_operators(node), tuple(map(_tensor_name, node.input)))
            for node in graph_def.node
        }
        self._functions = {
            function.signature.name: {op for node in function.node_def for op in _operators(node)}
            for function in graph_def.library.function
        }

    def __contains__(self, node: str) -> bool:
        return node in self._nodes

    def writes_state(self, fetches: Iterable[str], feeds: Collection[str]) -> bool:
        return any(map(_WRITES_STATE.fullmatch, self._operators_for(fetches, feeds)))

    def uses_checkpoints(self, node: str) -> bool:
        return any(map(_CHECKPOINTS.fullmatch, self._operators_for([node], ())))

    def _operators_for(self, fetches: Iterable[str], feeds: Collection[str]) -> set[str]:
        """The operators that would run, in the graph and in the functions that it calls."""
        seen, pending = set(map(_tensor_name, feeds)), list(map(_tensor_name, fetches))
        called: list[str] = []
        while pending:
            if (tensor := pending.pop()) not in seen:
                seen.add(tensor)
                own, inputs = self._nodes[tensor.lstrip("^").partition(":")[0]]
                called += own
                pending += inputs
        operators: set[str] = set()
        while called:
            if (name := called.pop()) not in operators:
                operators.add(name)
                called += self._functions.get(name, ())
        return operators - self._functions.keys()


def _operators(node: Any) -> tuple[str, ...]:
    """The node's own operator, and the functions that it calls, such as a loop's body."""
    functions = [f.name for attr in node.attr.values() for f in (attr.func, *attr.list.func)]
    return (node.op, *filter(None, functions))


def _tensor_name(name: str) -> str:
    return name.removesuffix(":0")
