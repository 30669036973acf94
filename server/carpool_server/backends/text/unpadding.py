"""Rewrites a transformer's graph so that it spends almost nothing on padding.

Outside attention, a transformer does the same to each token by itself, and that is nearly all of
its work. Those nodes are given the real tokens of all rows end to end. Any other node gets its
input back in rows, where a row's last token stands in for its padding. That is right only if the
model ignores what is masked, so whoever calls this must check the result.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper

_ELEMENTWISE = (
    *("Add", "Sub", "Mul", "Div", "Pow", "Sqrt"),
    *("Erf", "Gelu", "Relu", "Sigmoid", "Tanh"),
)
_REAL, _PLACES = "unpadded/real", "unpadded/places"


def skip_padding(graph: onnx.GraphProto) -> bool:
    """Returns whether it found any such node. It goes by `value_info`, and reads no weights."""
    rewrite = _Rewrite(graph)
    for node in graph.node:
        rewrite.add(node)
    for output in graph.output:
        rewrite.in_rows(output.name)
    del graph.node[:]
    graph.node.extend(rewrite.nodes)
    return bool(rewrite.flat)


class _Rewrite:
    def __init__(self, graph: onnx.GraphProto) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._ranks = {weight.name: len(weight.dims) for weight in graph.initializer}
        rows = {value.type.tensor_type.shape.dim[0].dim_param for value in graph.input} - {""}
        # Of the tensors that have a vector for each token.
        self._widths = {
            value.name: dims[2].dim_value
            for value in (*graph.value_info, *graph.output)
            if len(dims := value.type.tensor_type.shape.dim) == 3
            and dims[0].dim_param in rows
            and dims[1].dim_param
            and dims[2].dim_value
        }
        self.flat: dict[str, str] = {}
        """For a tensor, the name of its real tokens end to end."""
        self._only_flat: set[str] = set()
        self._index_the_mask()

    def add(self, node: onnx.NodeProto) -> None:
        added = onnx.NodeProto()
        added.CopyFrom(node)
        if self._is_per_token(node):
            added.input[:] = [self._flattened(x) if x in self._widths else x for x in node.input]
            added.output[0] = self.flat[node.output[0]] = f"{node.output[0]}/unpadded"
            self._only_flat.add(node.output[0])
        else:
            for name in node.input:
                self.in_rows(name)
        self.nodes.append(added)

    def in_rows(self, name: str) -> None:
        if name in self._only_flat:
            self._only_flat.remove(name)
            self._emit("Gather", [self.flat[name], _PLACES], name)

    def _is_per_token(self, node: onnx.NodeProto) -> bool:
        if node.domain or len(node.output) != 1 or node.output[0] not in self._widths:
            return False
        if node.op_type == "MatMul":
            return node.input[0] in self._widths and self._ranks.get(node.input[1]) == 2
        axis = next((each.i for each in node.attribute if each.name == "axis"), -1)
        return (
            (node.op_type in _ELEMENTWISE or (node.op_type, axis) == ("LayerNormalization", -1))
            and any(name in self.flat for name in node.input)
            and all(name in self._widths or self._ranks.get(name) in (0, 1) for name in node.input)
        )

    def _flattened(self, name: str) -> str:
        if name not in self.flat:
            shape = self._constant(f"{name}/unpadded/shape", [-1, self._widths[name]])
            padded = self._emit("Reshape", [name, shape], f"{name}/unpadded/all")
            self.flat[name] = self._emit("Gather", [padded, _REAL], f"{name}/unpadded")
        return self.flat[name]

    def _index_the_mask(self) -> None:
        """`_REAL` says where the real tokens are, and `_PLACES` which one each position gets."""
        zero, one = self._constant("unpadded/0", 0), self._constant("unpadded/1", 1)
        line = self._constant("unpadded/line", [-1])
        mask = self._emit("Reshape", ["attention_mask", line], "unpadded/mask")
        self._emit("Reshape", [self._emit("NonZero", [mask], "unpadded/found"), line], _REAL)
        counts = self._emit("CumSum", [mask, zero], "unpadded/counts")
        places = self._emit("Sub", [counts, one], "unpadded/latest")
        shape = self._emit("Shape", ["attention_mask"], "unpadded/rows")
        self._emit("Reshape", [places, shape], _PLACES)

    def _constant(self, name: str, value: int | list[int]) -> str:
        tensor = numpy_helper.from_array(np.array(value, np.int64))
        self.nodes.append(helper.make_node("Constant", [], [name], value=tensor))
        return name

    def _emit(self, operator: str, inputs: list[str], output: str) -> str:
        self.nodes.append(helper.make_node(operator, inputs, [output]))
        return output
