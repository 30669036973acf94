"""What an inference request means, whether it came as protobuf or as JSON."""

import json
import re
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

from carpool_batching import InvalidInput
from carpool_batching.core.layout import Layout
from carpool_batching.core.session import Step
from carpool_server.protocols.kserve.errors import unsupported
from carpool_server.serving.gateway import Header
from carpool_server.serving.sequences import checked_step

Parameters: TypeAlias = Mapping[str, Any]

# Triton's levels count down in urgency from 1. Ours count up, and 0 is that of unmarked requests.
_UNMARKED_LEVEL = 2
_LAST_LEVEL = 2**16
_EMPTY_FINAL = "triton_enable_empty_final_response"
_SERVERS_OWN = {
    *("sequence_id", "sequence_start", "sequence_end", _EMPTY_FINAL),
    *("binary_data_output", "priority", "timeout"),
}


class Target(NamedTuple):
    """The arguments of `Registry.resolve`."""

    model: str
    version: int | None = None
    label: str = ""


class Inference(NamedTuple):
    """All of a request but its data and its id."""

    header: Header
    timeout_seconds: float
    """Zero if there is none."""
    classes: Mapping[str, int]
    """The outputs that are wanted as their top classes, and how many."""
    typed_reply: bool = False
    empty_final: bool = False
    """Whether the end of a model's replies is told by a message of its own."""

    def deadline(self, of_the_call: float) -> float:
        if not self.timeout_seconds:
            return of_the_call
        return min(of_the_call, monotonic() + self.timeout_seconds)


def target(model: str, version: str) -> Target:
    """A version is text here, so one that is not a number can be a label."""
    if re.fullmatch("[0-9]{1,19}", version):
        return Target(model, int(version))
    return Target(model, label=version)


def interpret(
    api: str,
    to: Target,
    layout: Layout,
    parameters: Parameters,
    outputs: Sequence[tuple[str, Parameters]],
) -> Inference:
    """Parameters that mean nothing here are for a model of Triton's Python backend alone."""
    signature = parameters.get("signature", "")
    if not isinstance(signature, str):
        raise InvalidInput("parameter 'signature' must be text")
    classes = {}
    for name, of_output in outputs:
        refuse_shared_memory(name, of_output)
        if count := whole_number(of_output, "classification"):
            classes[name] = count
    level = min(whole_number(parameters, "priority"), _LAST_LEVEL) or _UNMARKED_LEVEL
    fetches = tuple(name for name, _ in outputs)
    header = Header(
        api, to.model, layout, to.version, to.label, signature, fetches, (), _UNMARKED_LEVEL - level
    )
    if any(tensor.shape[-1:] == (1,) and len(tensor.shape) < 3 for tensor in layout):
        header = header._replace(spare_ones=True)
    if parameters:
        header = header._replace(step=_step(parameters), caller_parameters=_others(parameters))
    timeout, empty_final = whole_number(parameters, "timeout"), parameters.get(_EMPTY_FINAL)
    return Inference(header, timeout / 1e6, classes, empty_final=empty_final is True)


def _step(parameters: Parameters) -> Step | None:
    flags = (parameters.get(f"sequence_{flag}", False) for flag in ("start", "end"))
    return checked_step(parameters.get("sequence_id", 0), *flags)


def _others(parameters: Parameters) -> str:
    others = {
        name: value
        for name, value in sorted(parameters.items())
        if name not in _SERVERS_OWN and isinstance(value, str | int | float)
    }
    return json.dumps(others, separators=(",", ":")) if others else ""


def refuse_shared_memory(tensor: str, parameters: Parameters) -> None:
    if "shared_memory_region" in parameters:
        raise unsupported(
            f"tensor {tensor!r} has the parameter 'shared_memory_region', and shared memory is "
            "not supported"
        )


def whole_number(parameters: Parameters, name: str) -> int:
    """Zero if it is not given."""
    value = parameters.get(name, 0)
    if type(value) is not int or not 0 <= value < 2**64:
        raise InvalidInput(f"parameter {name!r} must be a whole number that is not negative")
    return value
