"""Checks a graph's wires against its nodes' specs, and infers the types that were left out."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import STRING_DTYPES, Array, as_array, dtype_name
from carpool_batching.core.errors import InvalidInput
from carpool_batching.core.spec import SessionSpec, TensorSpec
from carpool_batching.graph.definition import Graph, GraphError, Output
from carpool_batching.graph.wiring import ARGUMENTS, ATTRS, Origin, Wiring, listed


class _Type(NamedTuple):
    """As much as is known about a tensor."""

    dtype: str | None = None
    shape: tuple[int | None, ...] | None = None

    def fits(self, other: "_Type") -> bool:
        """Whether some tensor has both types."""
        dtypes = {self.dtype, other.dtype} - {None}
        if len(dtypes) > 1 and not dtypes <= STRING_DTYPES:
            return False
        if self.shape is None or other.shape is None:
            return True
        return len(self.shape) == len(other.shape) and all(
            a == b or None in (a, b) for a, b in zip(self.shape, other.shape, strict=True)
        )

    def narrowed(self, other: "_Type") -> "_Type":
        """Adds what `other`, which fits, knows."""
        shape = self.shape if other.shape is None else other.shape
        if self.shape and other.shape:
            pairs = zip(self.shape, other.shape, strict=True)
            shape = tuple(b if a is None else a for a, b in pairs)
        return _Type(self.dtype or other.dtype, shape)

    def __str__(self) -> str:
        return (self.dtype or "any") + TensorSpec("bool", self.shape).shape_text()


class Constant(NamedTuple):
    """An attribute, bound to one input of one node."""

    value: Array
    dtype: str
    rows_from: str | None = None
    """If it is repeated for each row: the node's input that says how many there are."""


class Types:
    """The graph's own `spec`, and its `constants` by node and input. Raises `GraphError`."""

    def __init__(self, graph: Graph, wiring: Wiring) -> None:
        self._graph = graph
        self._wiring = wiring
        self.constants: dict[str, dict[str, Constant]] = {node: {} for node in graph.nodes}
        self._arguments = {
            name: _declared(f"argument {name!r}", argument.dtype, argument.shape)
            for name, argument in graph.arguments.items()
        }
        specs = {name: node.resolve().session.spec for name, node in graph.nodes.items()}
        for node, sources in wiring.inputs.items():
            self._check_names(node, specs[node])
            for name, source in sources.items():
                if source.owner == ATTRS:
                    self.constants[node][name] = self._bind(node, name, specs[node])
                given = self._check_wire(node, name, specs)
                if source.owner == ARGUMENTS:
                    self._arguments[source.name] = given
        self.spec = SessionSpec(
            {
                name: _complete(f"argument {name!r}", known, graph.arguments[name].optional)
                for name, known in self._arguments.items()
            },
            {name: self._result(name, specs) for name in graph.results},
            stateful=any(spec.stateful for spec in specs.values() if spec),
        )

    def recheck(
        self, node: str, specs: Mapping[str, SessionSpec | None], outputs: Sequence[str]
    ) -> None:
        """Raises if `node` does not fit, now that it and its producers have these `specs`."""
        self._check_names(node, specs[node])
        for name in self._wiring.inputs[node]:
            self._check_wire(node, name, specs)
        for name in outputs:
            self._type_of(Origin(node, name), "the graph", specs)

    def recheck_all(self, specs: Mapping[str, SessionSpec | None]) -> None:
        for node in self._wiring.inputs:
            self.recheck(node, specs, ())
        for name, source in self._wiring.results.items():
            reader, promised = f"result {name!r}", self.spec.outputs[name]
            given = self._type_of(source, reader, specs)
            if not given.fits(_Type(promised.dtype, promised.shape)):
                raise GraphError(f"{reader} should be {promised}, but {source} is {given}")

    def _check_names(self, node: str, spec: SessionSpec | None) -> None:
        if spec is None:
            return
        sources = self._wiring.inputs[node]
        for name in sources:
            if name not in spec.inputs:
                raise GraphError(
                    f"node {node!r} has no input {name!r}; it has {listed(spec.inputs)}"
                )
        for name, tensor in spec.inputs.items():
            if tensor.optional:
                continue
            if name not in sources:
                raise GraphError(f"node {node!r}: input {name!r} ({tensor}) has no source")
            if self._may_be_absent(sources[name]):
                raise GraphError(
                    f"node {node!r}: input {name!r} is required, but {sources[name]} is optional"
                )

    def _may_be_absent(self, source: Origin) -> bool:
        return source.owner == ARGUMENTS and self._graph.arguments[source.name].optional

    def _check_wire(self, node: str, name: str, specs: Mapping[str, SessionSpec | None]) -> _Type:
        reader, source = f"node {node!r}: input {name!r}", self._wiring.inputs[node][name]
        spec = specs[node]
        wanted = _known(spec, spec.inputs[name]) if spec else _Type()
        if source.owner == ATTRS:
            value, dtype, rows_from = self.constants[node][name]
            given = _Type(dtype, value.shape if rows_from is None else (None, *value.shape))
        else:
            given = self._type_of(source, reader, specs)
        if not given.fits(wanted):
            raise GraphError(f"{reader} takes {wanted}, but {source} is {given}")
        return given.narrowed(wanted)

    def _type_of(
        self, source: Origin, reader: str, specs: Mapping[str, SessionSpec | None]
    ) -> _Type:
        if source.owner == ARGUMENTS:
            return self._arguments[source.name]
        if (spec := specs[source.owner]) is None:
            return _Type()
        if source.name not in spec.outputs:
            raise GraphError(f"{reader} reads {source}, which has only {listed(spec.outputs)}")
        return _known(spec, spec.outputs[source.name])

    def _result(self, name: str, specs: Mapping[str, SessionSpec | None]) -> TensorSpec:
        reader, source = f"result {name!r}", self._wiring.results[name]
        result, given = self._graph.results[name], self._type_of(source, reader, specs)
        wanted = _Type()
        if isinstance(result, Output):
            wanted = _declared(reader, result.dtype, result.shape)
        if not given.fits(wanted):
            raise GraphError(f"{reader} is declared as {wanted}, but {source} is {given}")
        return _complete(reader, wanted.narrowed(given))

    def _bind(self, node: str, name: str, spec: SessionSpec | None) -> Constant:
        sources = self._wiring.inputs[node]
        value: Any = self._graph.attrs[sources[name].name]
        try:
            dtype = spec.inputs[name].dtype if spec else dtype_name(as_array(value))
            array = cast(name, value, dtype).copy()
        except (InvalidInput, ValueError) as error:
            raise GraphError(f"node {node!r}: with {sources[name]}, {error}") from None
        if spec is None or not spec.inputs[name].has_rows:
            return Constant(array, dtype)
        if array.ndim + 1 != len(spec.inputs[name].shape or ()):
            return Constant(array, dtype)
        for other, source in sources.items():
            always_there = source.owner != ATTRS and not self._may_be_absent(source)
            if always_there and spec.inputs[other].has_rows:
                return Constant(array, dtype, rows_from=other)
        return Constant(array, dtype)


def _known(spec: SessionSpec, tensor: TensorSpec) -> _Type:
    return _Type(tensor.dtype, tensor.shape if spec.strict_shapes else None)


def _declared(what: str, dtype: str | None, shape: Sequence[int | None] | None) -> _Type:
    try:
        checked = TensorSpec(dtype or "bool", shape)
    except ValueError as error:
        raise GraphError(f"{what}: {error}") from None
    return _Type(dtype and checked.dtype, checked.shape)


def _complete(what: str, known: _Type, optional: bool = False) -> TensorSpec:
    if known.dtype is None:
        raise GraphError(f"{what} needs a dtype, since no node gives it one")
    return TensorSpec(known.dtype, known.shape, optional=optional)
