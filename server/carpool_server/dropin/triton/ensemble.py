"""Reads the steps of a Triton ensemble as the `[graph]` table of a pipeline.

An ensemble joins its steps through named tensors, where a graph names the node that gives each.
"""

from collections.abc import Iterable, Mapping
from typing import Any

from carpool_batching.graph.wiring import ATTRS

_Table = dict[str, Any]


def as_pipeline(config: Any, tables: _Table) -> _Table:
    """`tables` are the settings that `config` would give a plain model. Raises `ValueError`."""
    for field in ("instance_group", "model_warmup"):
        if getattr(config, field):
            raise ValueError(f"an ensemble has no {field}; give it to the models of its steps")
    inputs, outputs = tables["inputs"], tables["outputs"]
    for name, declared in (*inputs.items(), *outputs.items()):
        if "reshape" in declared:
            raise ValueError(f"an ensemble cannot reshape {name!r}; do that in its step's model")
    graph = _graph(config.ensemble_scheduling.step, inputs, outputs)
    return {**tables, "inputs": {}, "outputs": {}, "execution": {}, "graph": graph}


def _graph(steps: Iterable[Any], inputs: _Table, outputs: _Table) -> _Table:
    nodes = _named(steps, inputs)
    sources = {name: name for name in inputs}
    for node, step in nodes.items():
        for output, tensor in sorted(step.output_map.items()):
            if tensor in sources:
                raise ValueError(
                    f"tensor {tensor!r} comes from both {node}.{output} and "
                    + ("the ensemble's input" if tensor in inputs else sources[tensor])
                )
            sources[tensor] = f"{node}.{output}"
    return {
        "arguments": inputs,
        "nodes": {node: _node(node, step, sources) for node, step in nodes.items()},
        "results": {
            name: {**declared, "source": _source(name, sources, "the ensemble's output is")}
            for name, declared in outputs.items()
        },
    }


def _named(steps: Iterable[Any], inputs: Iterable[str]) -> dict[str, Any]:
    """Names each step for its model, as far as that leaves every source with one meaning."""
    taken = {ATTRS, *(name.partition(".")[0] for name in inputs if "." in name)}
    nodes: dict[str, Any] = {}
    for number, step in enumerate(steps, 1):
        if not step.model_name:
            raise ValueError(f"step {number} has no model_name")
        name = step.model_name.replace(".", "_")
        while name in taken or name in nodes:
            name += f"_{number}"
        nodes[name] = step
    return nodes


def _node(name: str, step: Any, sources: Mapping[str, str]) -> _Table:
    if step.model_namespace:
        raise ValueError(f"step {name!r} has a model_namespace, and Carpool has no namespaces")
    node = {
        "model": step.model_name,
        "inputs": {
            own: _source(tensor, sources, f"step {name!r} reads")
            for own, tensor in sorted(step.input_map.items())
        },
    }
    # -1 is Triton's "latest". A step that names no version reads as 0.
    if step.model_version > 0:
        node["version"] = step.model_version
    return node


def _source(tensor: str, sources: Mapping[str, str], reader: str) -> str:
    if tensor not in sources:
        raise ValueError(
            f"{reader} {tensor!r}, which is neither an input of the ensemble nor a value in a "
            "step's output_map"
        )
    return sources[tensor]
