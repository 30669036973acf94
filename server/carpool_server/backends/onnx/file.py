"""What an ONNX file says that ONNX Runtime does not pass on, and what it could not run as is."""

import io
import math
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from carpool_server.backends.onnx.external import external_files
from carpool_server.backends.onnx.indices import table_sizes
from carpool_server.backends.options import LoadError
from carpool_server.backends.protobuf_wire import Message, encode

# Field numbers, from onnx.proto.
_MODEL_GRAPH, _MODEL_FUNCTION, _FUNCTION_NODE = 7, 25, 7
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT, _GRAPH_OUTPUT, _GRAPH_VALUE_INFO = 1, 5, 11, 12, 13
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP_TYPE, _NODE_ATTRIBUTE = 1, 2, 4, 5
_ATTRIBUTE_NAME, _ATTRIBUTE_STRING, _ATTRIBUTE_GRAPH = 1, 4, 6
_ATTRIBUTE_INTS, _ATTRIBUTE_STRINGS, _ATTRIBUTE_TYPE = 8, 9, 20
_TENSOR_DIMS, _TENSOR_DATA_TYPE = 1, 2
_VALUE_NAME, _VALUE_TYPE = 1, 2
_TYPE_TENSOR, _TYPE_SEQUENCE, _TYPE_OPTIONAL = 1, 4, 9
_ELEMENT_TYPE, _TENSOR_TYPE_SHAPE = 1, 2
_FLOAT, _STRING_ATTRIBUTE = 1, 3
# The size of each data type that is not one byte.
_ITEM_BYTES = {1: 4, 4: 2, 5: 2, 6: 4, 7: 8, 10: 2, 11: 8, 12: 4, 13: 8, 16: 2, 21: 0.5, 22: 0.5}

# The fields that lead to a node, as message -> number -> message.
_TO_NODES = {
    "model": {_MODEL_GRAPH: "graph", _MODEL_FUNCTION: "function"},
    "function": {_FUNCTION_NODE: "node"},
    "graph": {_GRAPH_NODE: "node"},
    "node": {_NODE_ATTRIBUTE: "attribute"},
    "attribute": {_ATTRIBUTE_GRAPH: "graph"},
}
# In glibc, only these languages change case by rules other than those of C.UTF-8.
_CASE_OF_ITS_OWN = re.compile(r"(az|crh|ku|tr|tt)(?![a-z])|(C|POSIX)$")


@dataclass(frozen=True)
class OnnxFile:
    ranked: frozenset[str]
    """Inputs and outputs with a declared shape. ONNX Runtime shows the others as scalars."""
    external_files: frozenset[str]
    """Where weights are kept, relative to the model."""
    class_counts: Mapping[str, int]
    """The width of each output that came from a ZipMap."""
    largest_tensor_bytes: float
    table_sizes: Mapping[str, int]
    """For each input that indexes weights, how many there are. Empty unless asked for."""
    rewritten: bytes | None
    """The model without its ZipMaps and locales, if it had any."""


def read_onnx_file(path: Path, with_table_sizes: bool = False) -> OnnxFile:
    try:
        return _read(path.read_bytes(), with_table_sizes)
    except (ValueError, RecursionError) as error:
        raise LoadError(f"{path.name} is not a whole ONNX model: {error}") from None


def _read(data: bytes, with_table_sizes: bool) -> OnnxFile:
    model = Message(data)
    graph = model.child(_MODEL_GRAPH)
    if graph is None:
        raise ValueError("it has no graph")
    values = graph.children(_GRAPH_INPUT) + graph.children(_GRAPH_OUTPUT)
    has_sequences = any(value.child(_VALUE_TYPE, _TYPE_SEQUENCE) for value in values)
    class_counts = _zipped_values(graph) if has_sequences else {}
    rewritten = None
    if class_counts:
        rewritten = model.without(_MODEL_GRAPH) + encode(
            _MODEL_GRAPH, _unzipped(graph, class_counts)
        )
    if sys.platform == "linux":
        rewritten = _in_the_plain_locale(memoryview(rewritten or data), "model") or rewritten
    return OnnxFile(
        ranked=frozenset(value.text(_VALUE_NAME) for value in values if _has_shape(value)),
        external_files=frozenset(external_files(io.BytesIO(data), len(data))),
        class_counts=class_counts,
        largest_tensor_bytes=max(map(_bytes_of, graph.children(_GRAPH_INITIALIZER)), default=0),
        table_sizes=table_sizes(graph) if with_table_sizes else {},
        rewritten=rewritten,
    )


def _bytes_of(tensor: Message) -> float:
    sizes = [_ITEM_BYTES.get(data_type, 1) for data_type in tensor.integers(_TENSOR_DATA_TYPE)]
    return math.prod([*tensor.integers(_TENSOR_DIMS), *sizes])


def _in_the_plain_locale(data: memoryview, kind: str) -> bytes | None:
    """Has each StringNormalizer use the one locale that every Linux has. `None` if it has none.

    Its default is en_US.UTF-8, which container images leave out.
    """
    if kind == "node" and not re.search(b"StringNormalizer", data):
        return None
    message = Message(data)
    if kind == "node" and message.text(_NODE_OP_TYPE) == "StringNormalizer":
        locales = (a for a in message.children(_NODE_ATTRIBUTE) if _is_locale(a))
        if any(_CASE_OF_ITS_OWN.match(locale.text(_ATTRIBUTE_STRING)) for locale in locales):
            return None
        others = (a for a in message.values(_NODE_ATTRIBUTE) if not _is_locale(Message(a)))
        locale = encode(_ATTRIBUTE_NAME, "locale") + encode(_ATTRIBUTE_STRING, "C.UTF-8")
        attributes = (*map(bytes, others), locale + encode(_ATTRIBUTE_TYPE, _STRING_ATTRIBUTE))
        encoded = (encode(_NODE_ATTRIBUTE, attribute) for attribute in attributes)
        return message.without(_NODE_ATTRIBUTE) + b"".join(encoded)
    changed = {
        place: encode(field.number, inner)
        for place, field in enumerate(message.fields)
        if field.number in _TO_NODES[kind]
        and (inner := _in_the_plain_locale(field.value, _TO_NODES[kind][field.number]))
    }
    parts = (changed.get(place, field.encoded) for place, field in enumerate(message.fields))
    return b"".join(parts) if changed else None


def _is_locale(attribute: Message) -> bool:
    return attribute.text(_ATTRIBUTE_NAME) == "locale"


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
                len(labels.integers(_ATTRIBUTE_INTS)) + len(labels.values(_ATTRIBUTE_STRINGS))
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
