"""The inputs that are filled in for each step of a sequence: its state, and its controls."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array
from carpool_batching.core.errors import Code, InvalidInput, SessionError
from carpool_batching.core.layout import Buffer, TensorInfo, buffer_of
from carpool_batching.core.result import Result
from carpool_batching.core.session import Step
from carpool_batching.core.spec import SessionSpec, TensorSpec

Fed: TypeAlias = list[tuple[TensorInfo, Buffer]]


class Control(NamedTuple):
    kind: Literal["start", "end", "ready", "id"]
    values: Sequence[float] = (0, 1)
    """What stands for false and for true."""


@dataclass(frozen=True, kw_only=True)
class SequenceOptions:
    state: Mapping[str, str] = field(default_factory=dict)
    """Inputs, each with the output that feeds it at the next step."""
    initial: Mapping[str, Array] = field(default_factory=dict)
    """By input. Any other state starts as zeros, with 1 for each free dimension."""
    controls: Mapping[str, Control] = field(default_factory=dict)
    shown: Sequence[str] = ()
    """The outputs of `state` that callers get too."""
    one_row: bool = False
    """Whether a step must have one row, even if no state or control has rows."""
    slots: int | None = None
    """The most sequences on one instance. Further ones wait for a slot."""
    idle_timeout_s: float = 60.0
    max_sequences: int = 4096
    max_state_bytes: int = 2**30


class Feeding:
    """Raises `ValueError` if the options do not fit the model's spec."""

    def __init__(self, spec: SessionSpec, options: SequenceOptions) -> None:
        filled = [*options.state, *options.controls]
        _check_names(spec, options, filled)
        self._options = options
        self._inputs = spec.inputs
        hidden = set(options.state.values()) - set(options.shown)
        outputs = {name: x for name, x in spec.outputs.items() if name not in hidden}
        self.outer_spec = replace(
            spec.without(filled), outputs=outputs or spec.outputs, stateful=True
        )
        self.one_row = options.one_row or any(spec.inputs[name].has_rows for name in filled)
        self.first_state: Fed = [
            _fed(name, spec.inputs[name], options.initial.get(name)) for name in options.state
        ]
        self._flags = {
            name: [_filled(name, spec.inputs[name], value) for value in control.values]
            for name, control in options.controls.items()
            if control.kind != "id"
        }

    def fetches(self, asked: Sequence[str]) -> tuple[str, ...]:
        return tuple(dict.fromkeys([*asked, *self._options.state.values()]))

    def controls(self, step: Step) -> Fed:
        flags = {"start": step.start, "end": step.end, "ready": True}
        return [
            self._id(name, step.id) if kind == "id" else self._flags[name][flags[kind]]
            for name, (kind, _) in self._options.controls.items()
        ]

    def next_state(self, result: Result) -> Fed:
        """Copied, or one idle sequence would keep the outputs of its whole batch."""
        names = [tensor.name for tensor in result.layout]
        state = []
        for name, output in self._options.state.items():
            if output not in names:
                raise SessionError(Code.INTERNAL, f"the model gave no output {output!r}")
            place = names.index(output)
            (_, dtype, shape), buffer = result.layout[place], result.buffers[place]
            if not self._inputs[name].accepts_shape(shape):
                raise SessionError(
                    Code.INTERNAL,
                    f"output {output!r} has shape {list(shape)}, so it cannot feed input "
                    f"{name!r} ({self._inputs[name]})",
                )
            own = buffer.copy() if dtype in STRING_DTYPES else bytes(buffer)
            state.append((TensorInfo(name, dtype, shape), own))
        return state

    def _id(self, name: str, sequence_id: int | str) -> tuple[TensorInfo, Buffer]:
        spec = self._inputs[name]
        if spec.dtype in STRING_DTYPES:
            return _filled(name, spec, str(sequence_id))
        if isinstance(sequence_id, str) or sequence_id > np.iinfo(spec.dtype).max:
            raise InvalidInput(f"this model takes a sequence's id as {spec.dtype}")
        return _filled(name, spec, sequence_id)


def size_of(state: Fed) -> int:
    return sum(
        [sum(map(len, data)) if t.dtype in STRING_DTYPES else len(data) for t, data in state]
    )


def _check_names(spec: SessionSpec, options: SequenceOptions, filled: Sequence[str]) -> None:
    for names, kind, known in (
        (filled, "input", spec.inputs),
        (options.state.values(), "output", spec.outputs),
    ):
        for name in names:
            if name not in known:
                raise ValueError(f"sequence: there is no {kind} {name!r}, only {', '.join(known)}")
    for name, output in options.state.items():
        if not spec.inputs[name].accepts_dtype(spec.outputs[output].dtype):
            raise ValueError(
                f"sequence.state: output {output!r} ({spec.outputs[output]}) cannot feed input "
                f"{name!r} ({spec.inputs[name]})"
            )
    for name, control in options.controls.items():
        dtype = spec.inputs[name].dtype
        if control.kind == "id" and NUMPY_DTYPES[dtype].kind not in "iuO":
            raise ValueError(f"sequence.controls: input {name!r} is {dtype}, which holds no id")


def _filled(name: str, spec: TensorSpec, value: object) -> tuple[TensorInfo, Buffer]:
    shape = [1] if spec.shape is None else [1 if size is None else size for size in spec.shape]
    return _fed(name, spec, np.full(shape, value, NUMPY_DTYPES[spec.dtype]))


def _fed(name: str, spec: TensorSpec, array: Array | None) -> tuple[TensorInfo, Buffer]:
    if array is None:
        return _filled(name, spec, "" if spec.dtype in STRING_DTYPES else 0)
    if not spec.accepts_shape(array.shape):
        raise ValueError(f"the first state of {name!r} has shape {list(array.shape)}, not {spec}")
    return TensorInfo(name, spec.dtype, array.shape), buffer_of(array)
