"""Holds the inputs that index a table of weights, such as token ids, to the size of that table.

On the CPU, `Gather` refuses an index that is out of range. CUDA's answers it with zeros: see
`_GatherKernel` in onnxruntime/core/providers/cuda/tensor/gather_impl.cu.
"""

from collections.abc import Mapping

from carpool_batching import InvalidInput, Tensors
from carpool_server.backends.protobuf_wire import Message

# Field numbers, from onnx.proto.
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_INPUT = 1, 5, 11
_NODE_INPUT, _NODE_OUTPUT, _NODE_OP_TYPE, _NODE_ATTRIBUTE = 1, 2, 4, 5
_TENSOR_DIMS, _TENSOR_NAME = 1, 8
_VALUE_NAME, _ATTRIBUTE_INT = 1, 3
_INT32, _INT64 = 6, 7

_KEEP_EVERY_VALUE = {"Flatten", "Identity", "Reshape", "Squeeze", "Transpose", "Unsqueeze"}


def table_sizes(graph: Message) -> dict[str, int]:
    """For each input whose values all reach a `Gather` on weights, the smallest such table."""
    origins = {name: name for v in graph.children(_GRAPH_INPUT) for name in [v.text(_VALUE_NAME)]}
    tables = {
        tensor.text(_TENSOR_NAME): tensor.integers(_TENSOR_DIMS)
        for tensor in graph.children(_GRAPH_INITIALIZER)
        if tensor.text(_TENSOR_NAME) not in origins  # Or a caller may send a larger one.
    }
    sizes: dict[str, int] = {}
    for node in graph.children(_GRAPH_NODE):
        operator = node.text(_NODE_OP_TYPE)
        first, second, *_ = *(str(name, "utf-8") for name in node.values(_NODE_INPUT)), "", ""
        # A Gather's axis, or a Cast's type beside its flags, which are 0 or 1.
        numbers = [n for a in node.children(_NODE_ATTRIBUTE) for n in a.integers(_ATTRIBUTE_INT)]
        number = max(numbers, default=0)
        if operator == "Gather" and second in origins:
            dims, name = tables.get(first, []), origins[second]
            if -len(dims) <= number < len(dims):
                sizes[name] = min(dims[number], sizes.get(name, dims[number]))
        elif first in origins and (
            operator in _KEEP_EVERY_VALUE or (operator == "Cast" and number in (_INT32, _INT64))
        ):
            origins[node.text(_NODE_OUTPUT)] = origins[first]
    return sizes


def check_indices(feeds: Tensors, sizes: Mapping[str, int]) -> None:
    for name, size in sizes.items():
        if (indices := feeds.get(name)) is not None and indices.size and indices.dtype.kind != "O":
            for index in (indices.min().item(), indices.max().item()):
                if not -size - 1 < index < size:  # A cast rounds towards zero.
                    raise InvalidInput(
                        f"input {name!r} has the index {index}, which must be within "
                        f"[{-size}, {size - 1}]"
                    )
