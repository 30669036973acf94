"""What the server and such a model's worker say to each other.

A run's feeds are those of its requests end to end, with a list of `Entry` under the name `NOTES`.
Its outputs are those of the responses end to end, if they are all alike. Otherwise each has its
request's place before its name, and `NOTES` has each request's `Remark`. A decoupled
model's run has no outputs, or a null remark for each request if `execute` raised.

All else goes over the worker's side channel at any time, as a JSON list that starts with its kind.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from carpool_batching import Code, SessionError, Tensors
from carpool_batching.core.dtypes import Array
from carpool_batching.process.channel import encode

NOTES = ""
# A decoupled model may be this far ahead of a request's reader, who reports each sixteenth of it.
MOST_UNREAD_BYTES = 16 * 2**20
_BYTES_FOR_A_REPLY = 512  # About what the objects that hold one take.

Answer: TypeAlias = Tensors | SessionError | None
"""None stands for the end of a decoupled model's responses."""
Remark: TypeAlias = tuple[str, str] | str | None
"""What goes with an answer's tensors: an error's code and message, or the parameters, if any."""


class Annotated(dict[str, Array]):
    """The outputs of a response that has parameters."""

    parameters: str


def annotated(outputs: Tensors, parameters: str) -> Tensors:
    if parameters:
        outputs = Annotated(outputs)
        outputs.parameters = parameters
    return outputs


def parameters_of(answer: Answer) -> str:
    return answer.parameters if isinstance(answer, Annotated) else ""


class Entry(NamedTuple):
    """Requests that differ only in their data and their ids."""

    number: int
    """Of the first. The others follow."""
    ids: Sequence[str]
    rows: int | None
    """Of each, if the model has rows."""
    fetches: Sequence[str]
    parameters: str
    timeout_microseconds: int = 0
    sequence_id: int | str = 0
    flags: int = 0
    slot: int | None = None


def as_tensor(notes: object) -> Array:
    return np.frombuffer(json.dumps(notes).encode(), np.uint8)


def from_tensor(notes: Array) -> Any:
    return json.loads(notes.tobytes())


def aside(head: Sequence[object], tensors: Tensors | None = None) -> bytes:
    """It shares no memory with the tensors."""
    return b"".join(encode(json.dumps(head).encode(), tensors or {}))


def remark_on(answer: Answer) -> Remark:
    if isinstance(answer, SessionError):
        return answer.code.name, answer.message
    return None if answer is None else parameters_of(answer)


def answer_from(remark: Remark, tensors: Tensors) -> Answer:
    if isinstance(remark, str):
        return annotated(tensors, remark)
    return SessionError(Code[remark[0]], remark[1]) if remark else None


def tensors_of(answer: Answer) -> Tensors:
    return {} if answer is None or isinstance(answer, SessionError) else answer


def weight(answer: Answer) -> int:
    """The same on both sides."""
    arrays = tensors_of(answer).values()
    size = sum(sum(map(len, x.flat)) if x.dtype.hasobject else x.nbytes for x in arrays)
    return size + sum(map(len, remark_on(answer) or ())) + _BYTES_FOR_A_REPLY
