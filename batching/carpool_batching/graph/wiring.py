"""What feeds what in a graph, and in which order its nodes can run. It looks at no session."""

from collections.abc import Iterable
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from carpool_batching.graph.definition import Graph, GraphError, Output

ARGUMENTS = ""
ATTRS = "attrs"


class Origin(NamedTuple):
    owner: str
    """A node, `ARGUMENTS` or `ATTRS`."""
    name: str

    @property
    def is_node(self) -> bool:
        return self.owner not in (ARGUMENTS, ATTRS)

    def __str__(self) -> str:
        if self.is_node:
            return f"output {self.name!r} of node {self.owner!r}"
        return f"{'attribute' if self.owner == ATTRS else 'argument'} {self.name!r}"


class Wiring:
    """`inputs` has the source of each input of each node, with producers before their readers."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._check_parts()
        inputs = {
            node: {
                name: self._source(text, f"node {node!r}: input {name!r}")
                for name, text in definition.inputs.items()
            }
            for node, definition in graph.nodes.items()
        }
        self.inputs = {node: inputs[node] for node in _in_order(inputs)}
        self.results = {name: self._result(name, given) for name, given in graph.results.items()}
        read = {source for sources in inputs.values() for source in sources.values()}
        for name in graph.attrs:
            if Origin(ATTRS, name) not in read:
                raise GraphError(f"no node reads attribute {name!r}; its source is 'attrs.{name}'")

    def _check_parts(self) -> None:
        if not self._graph.nodes:
            raise GraphError("the graph has no nodes")
        if not self._graph.results:
            raise GraphError("the graph has no results")
        for node in self._graph.nodes:
            if "." in node or node in (ARGUMENTS, ATTRS):
                raise GraphError(
                    f"node {node!r} needs another name: one without dots, and not {ATTRS!r}"
                )

    def _result(self, name: str, given: str | Output) -> Origin:
        text = given.source if isinstance(given, Output) else given
        if not text:
            raise GraphError(f"result {name!r} has no source")
        source = self._source(text, f"result {name!r}")
        if source.owner == ATTRS:
            raise GraphError(f"result {name!r} reads {source}, which only a node can")
        if source.owner == ARGUMENTS and self._graph.arguments[source.name].optional:
            raise GraphError(f"result {name!r} reads {source}, which callers may leave out")
        return source

    def _source(self, text: str, reader: str) -> Origin:
        graph = self._graph
        owner, _, name = text.partition(".")
        dotted = (owner in graph.nodes and name) or (owner == ATTRS and name in graph.attrs)
        if dotted and text in graph.arguments:
            raise GraphError(
                f"{reader} reads {text!r}, which is both an argument and {Origin(owner, name)}; "
                "rename one"
            )
        if dotted:
            return Origin(owner, name)
        if text in graph.arguments:
            return Origin(ARGUMENTS, text)
        if owner == ATTRS:
            raise GraphError(f"{reader} reads {text!r}; the attributes are {listed(graph.attrs)}")
        raise GraphError(
            f"{reader} reads {text!r}, which is neither an argument ({listed(graph.arguments)}) "
            f"nor NODE.OUTPUT of a node ({listed(graph.nodes)})"
        )


def producers(sources: Iterable[Origin]) -> list[str]:
    return list(dict.fromkeys(source.owner for source in sources if source.is_node))


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _in_order(inputs: dict[str, dict[str, Origin]]) -> list[str]:
    needs = {node: producers(sources.values()) for node, sources in inputs.items()}
    try:
        return list(TopologicalSorter(needs).static_order())
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise GraphError(f"nodes feed each other in a cycle: {cycle}") from None
