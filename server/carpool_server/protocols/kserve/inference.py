"""What an inference request means, whether it came as protobuf or as JSON."""

import re
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import Any, NamedTuple, TypeAlias

from carpool_batching import InvalidInput
from carpool_batching.core.layout import Layout
from carpool_server.protocols.kserve.errors import unsupported
from carpool_server.serving.gateway import Header

Parameters: TypeAlias = Mapping[str, Any]

# Triton's levels count down in urgency from 1. Ours count up, and 0 is that of unmarked requests.
_UNMARKED_LEVEL = 2
_LAST_LEVEL = 2**16
_SEQUENCE_PARAMETERS = ("sequence_id", "sequence_start", "sequence_end")
PARAMETER_NAMES = (
    *_SEQUENCE_PARAMETERS,
    *("classification", "priority", "shared_memory_region", "signature", "timeout"),
)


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
    """Parameters that mean nothing here are ignored, as they are by most of Triton's backends."""
    for name in _SEQUENCE_PARAMETERS:
        if parameters.get(name):
            raise unsupported(f"parameter {name!r} is not supported: there is no sequence batching")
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
    return Inference(header, whole_number(parameters, "timeout") / 1e6, classes)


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
