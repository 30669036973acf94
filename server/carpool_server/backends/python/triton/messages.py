"""What the server and such a model's worker say to each other.

A run's feeds are those of its requests end to end, with a list of `Entry` under the name `NOTES`.
Its outputs are those of the responses end to end, if they are all alike. Otherwise each has its
request's place before its name, and `NOTES` has each request's error or null.

All else goes over the worker's side channel at any time, as a JSON list that starts with its kind.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from carpool_batching import Code, SessionError, Tensors
from carpool_batching.core.dtypes import Array
from carpool_batching.process.channel import encode

NOTES = ""
# A decoupled model may be this far ahead of a request's reader, who reports each half of it.
MOST_UNREAD_REPLIES, MOST_UNREAD_BYTES = 4096, 16 * 2**20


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


def error_fields(error: SessionError | None) -> tuple[str, str] | None:
    return (error.code.name, error.message) if error else None


def error_from(fields: Sequence[str]) -> SessionError:
    return SessionError(Code[fields[0]], fields[1])


def weight(tensors: Tensors) -> int:
    """The same on both sides."""
    return sum(sum(map(len, x.flat)) if x.dtype.hasobject else x.nbytes for x in tensors.values())
