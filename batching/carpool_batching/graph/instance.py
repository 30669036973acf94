"""A checked graph: it turns tensors into the requests of its nodes, and into its results."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from carpool_batching.core.dtypes import NUMPY_DTYPES, as_strings
from carpool_batching.core.errors import Code, InvalidInput, SessionError
from carpool_batching.core.layout import Buffer, Layout, TensorInfo, buffer_of
from carpool_batching.core.session import DEFAULT_OPTIONS
from carpool_batching.core.task import Plan
from carpool_batching.graph.definition import Graph, GraphError
from carpool_batching.graph.program import Program, program_for
from carpool_batching.graph.types import Types
from carpool_batching.graph.wiring import Origin, Wiring, listed, producers
from carpool_batching.scheduling.scheduled import ScheduledSession

# Callers choose shapes and fetches, so what is remembered about them needs a bound.
_MAX_REMEMBERED = 1024


class Value(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    buffer: Buffer


@dataclass(frozen=True, slots=True, eq=False, kw_only=True)
class GraphPlan(Plan):
    program: Program
    repeatable: bool = False


class Instance:
    """Any thread may use it: two that race to fill a cache only do the work twice."""

    def __init__(self, graph: Graph) -> None:
        self.nodes = graph.nodes
        self._wiring = Wiring(graph)
        self._types = Types(graph, self._wiring)
        self.spec = self._types.spec
        self._programs: dict[object, Program] = {}
        # Weak, so that a session that has been swapped out can be freed.
        self._plans: WeakKeyDictionary[ScheduledSession, dict[object, Plan]] = WeakKeyDictionary()

    def program(self, fetches: Sequence[str], targets: Sequence[str]) -> Program:
        for target in targets:
            if target not in self.nodes:
                raise InvalidInput(f"unknown target {target!r}; the nodes are {listed(self.nodes)}")
        key = (frozenset(fetches), frozenset(targets))
        if (program := self._programs.get(key)) is None:
            if len(self._programs) >= _MAX_REMEMBERED:
                self._programs.clear()
            program = self._programs[key] = program_for(self._wiring, fetches, targets)
        return program

    def with_constants(
        self, node: str, inputs: dict[str, Value], most_bytes: int
    ) -> dict[str, Value]:
        for name, (array, dtype, rows_from) in self._types.constants[node].items():
            if rows_from is not None:
                rows = next(iter(inputs[rows_from].shape), 1)
                # An empty tensor can have any number of rows.
                if rows * array.size * NUMPY_DTYPES[dtype].itemsize > most_bytes:
                    raise SessionError(
                        Code.RESOURCE_EXHAUSTED, f"input {name!r} is too large for {rows} rows"
                    )
                array = np.broadcast_to(array, (rows, *array.shape))
            inputs[name] = Value(dtype, array.shape, buffer_of(array))
        return inputs

    def request(
        self, node: str, session: ScheduledSession, inputs: Mapping[str, Value], caller: GraphPlan
    ) -> tuple[Plan, list[Buffer]]:
        names = sorted(inputs)
        layout = tuple(TensorInfo(name, inputs[name].dtype, inputs[name].shape) for name in names)
        outputs = caller.program.steps[node].outputs
        plans = self._plans.setdefault(session, {})
        asked = caller.asked or DEFAULT_OPTIONS
        key = (layout, outputs, caller.key)
        if asked.step or asked.caller_parameters:  # Callers choose these, so none is kept.
            plans = {}
        if (plan := plans.get(key)) is None:
            options = replace(asked, pool=caller.pool or None, parameters=caller.parameters)
            try:
                plan = session.prepare(layout, outputs, (), options)
            except InvalidInput:
                self._check_fit(node, session, outputs)
                raise
            if len(plans) >= _MAX_REMEMBERED:
                plans.clear()
            plans[key] = plan
        return plan, [inputs[name].buffer for name in names]

    def results(
        self, program: Program, values: Mapping[Origin, Value]
    ) -> tuple[Layout, list[Buffer]]:
        layout, buffers = [], []
        for name, source in program.results.items():
            (dtype, shape, buffer), spec = values[source], self.spec.outputs[name]
            if not (spec.accepts_dtype(dtype) and spec.accepts_shape(shape)):
                raise SessionError(
                    Code.FAILED_PRECONDITION,
                    f"result {name!r} should be {spec}, but {source} is {dtype}{list(shape)}",
                )
            layout.append(TensorInfo(name, spec.dtype, shape))
            buffers.append(buffer if dtype == spec.dtype else as_strings(name, buffer, spec.dtype))
        return tuple(layout), buffers

    def check(self) -> None:
        specs = {name: node.resolve().session.spec for name, node in self.nodes.items()}
        try:
            self._types.recheck_all(specs)
        except GraphError as error:
            raise _no_longer_fits(error) from None

    def _check_fit(self, node: str, session: ScheduledSession, outputs: Sequence[str]) -> None:
        """Tells a session that has changed, which is not the caller's fault, from bad input."""
        feeding = producers(self._wiring.inputs[node].values())
        specs = {name: self.nodes[name].resolve().session.spec for name in feeding}
        try:
            self._types.recheck(node, {**specs, node: session.spec}, outputs)
        except GraphError as error:
            raise _no_longer_fits(error) from None


def _no_longer_fits(error: GraphError) -> SessionError:
    return SessionError(
        Code.FAILED_PRECONDITION, f"a signature has changed and no longer fits: {error}"
    )
