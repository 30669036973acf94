"""What an ONNX file says that ONNX Runtime does not pass on, and the removal of ZipMap."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from carpool_server.backends.onnx.external import external_files
from carpool_server.backends.options import LoadError
from carpool_server.backends.protobuf_wire import Message, encode

# Field numbers, from onnx.proto.
_MODEL_GRAPH = 7
_GRAPH_NODE, _GRAPH_INPUT, _GRAPH_OUTPUT, _GRAPH_VALUE_INFO = 1, 11, 12, 13
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP_TYPE, _NODE_ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_INTS, _ATTRIBUTE_STRINGS = 8, 9
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TYPE_SEQUENCE, _TYPE_OPTIONAL = 1, 4, 9
_ELEMENT_TYPE, _TENSOR_TYPE_SHAPE = 1, 2
_FLOAT = 1


@dataclass(frozen=True)
class OnnxFile:
    ranked: frozenset[str]
    """Inputs and outputs with a declared shape. ONNX Runtime shows the others as scalars."""
    external_files: frozenset[str]
    """Where weights are kept, relative to the model."""
    class_counts: Mapping[str, int]
    """The width of each output that came from a ZipMap."""
    rewritten: bytes | None
    """The model without its ZipMaps, if it had any."""


def read_onnx_file(path: Path) -> OnnxFile:
    try:
        return _read(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path.name} is not a whole ONNX model: {error}") from None


def _read(data: bytes) -> OnnxFile:
    model = Message(data)
    graph = model.child(_MODEL_GRAPH)
    if graph is None:
        raise ValueError("it has no graph")
    values = graph.children(_GRAPH_INPUT) + graph.children(_GRAPH_OUTPUT)
    has_sequences = any(value.child(_VALUE_TYPE, _TYPE_SEQUENCE) for value in values)
    class_counts = _zipped_values(graph) if has_sequences else {}
    return OnnxFile(
        ranked=frozenset(value.text(_VALUE_NAME) for value in values if _has_shape(value)),
        external_files=frozenset(external_files(io.BytesIO(data), len(data))),
        class_counts=class_counts,
        rewritten=(
            model.without(_MODEL_GRAPH) + encode(_MODEL_GRAPH, _unzipped(graph, class_counts))
            if class_counts
            else None
        ),
    )


def _has_shape(value: Message) -> bool:
    kind = value.child(_VALUE_TYPE, _TYPE_OPTIONAL, _ELEMENT_TYPE) or value.child(_VALUE_TYPE)
    return bool(kind and kind.child(_TYPE_TENSOR, _TENSOR_TYPE_SHAPE))


def _zipped_values(graph: Message) -> dict[str, int]:
    """Finds each ZipMap's result, and the copies of it, with the number of classes."""
    counts: dict[str, int] = {}
    for node in graph.children(_GRAPH_NODE):
        operator, result = node.text(_NODE_OP_TYPE), node.text(_NODE_OUTPUT)
        if operator == "ZipMap":
            counts[result] = sum(
                labels.count_integers(_ATTRIBUTE_INTS) + len(labels.values(_ATTRIBUTE_STRINGS))
                for labels in node.children(_NODE_ATTRIBUTE)
            )
        elif operator == "Identity" and node.text(_NODE_INPUT) in counts:
            counts[result] = counts[node.text(_NODE_INPUT)]
    return counts


def _unzipped(graph: Message, zipped: Mapping[str, int]) -> bytes:
    """Turns each ZipMap into an Identity, and the type of its result into a float tensor."""
    parts: list[bytes | memoryview] = []
    for field in graph.fields:
        replacement = None
        if field.number == _GRAPH_NODE:
            node = Message(field.value)
            if node.text(_NODE_OUTPUT) in zipped:
                replacement = (
                    encode(_NODE_INPUT, node.text(_NODE_INPUT))
                    + encode(_NODE_OUTPUT, node.text(_NODE_OUTPUT))
                    + encode(_NODE_OP_TYPE, "Identity")
                )
        elif field.number in (_GRAPH_OUTPUT, _GRAPH_VALUE_INFO):
            value = Message(field.value)
            if value.text(_VALUE_NAME) in zipped:
                floats = encode(_TYPE_TENSOR, encode(_ELEMENT_TYPE, _FLOAT))
                replacement = value.without(_VALUE_TYPE) + encode(_VALUE_TYPE, floats)
        parts.append(encode(field.number, replacement) if replacement else field.encoded)
    return b"".join(parts)
