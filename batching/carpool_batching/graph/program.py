"""The part of a graph that a request's fetches and targets need. Requests share it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from carpool_batching.graph.wiring import ATTRS, Origin, Wiring, producers


@dataclass(frozen=True, slots=True)
class NodeWork:
    inputs: Mapping[str, Origin]
    """All but the constants."""
    outputs: tuple[str, ...]
    """Those that something reads."""
    followers: tuple[str, ...]
    """The nodes that read them."""


@dataclass(frozen=True, slots=True)
class Program:
    steps: Mapping[str, NodeWork]
    waits: Mapping[str, int]
    """For how many nodes each node waits."""
    readers: Mapping[Origin, int]
    """How many inputs and results read each tensor."""
    results: Mapping[str, Origin]
    """In the order of their names, as in a layout."""


def program_for(wiring: Wiring, fetches: Sequence[str], targets: Sequence[str]) -> Program:
    results = {name: wiring.results[name] for name in sorted(fetches)}
    readers = Counter(results.values())
    followers: dict[str, list[str]] = {node: [] for node in (*producers(readers), *targets)}
    steps: dict[str, NodeWork] = {}
    for node in reversed(wiring.inputs):  # So that all of a node's readers come before it.
        if node not in followers:
            continue
        inputs = {name: s for name, s in wiring.inputs[node].items() if s.owner != ATTRS}
        outputs = sorted(source.name for source in readers if source.owner == node)
        steps[node] = NodeWork(inputs, tuple(outputs), tuple(reversed(followers[node])))
        readers.update(inputs.values())
        for producer in producers(inputs.values()):
            followers.setdefault(producer, []).append(node)
    waits = {node: len(producers(steps[node].inputs.values())) for node in reversed(steps)}
    return Program(steps, waits, dict(readers), results)
