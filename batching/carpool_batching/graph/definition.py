"""A graph as its author writes it. Nothing is checked until it becomes a `GraphSession`.

A source is a string: the name of an argument, `NODE.OUTPUT` or `attrs.NAME`. Only a node's name
cannot have dots, so `encoder.hidden.0:1` is the output `hidden.0:1` of `encoder`.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from carpool_batching.core.task import Outcome
from carpool_batching.scheduling.scheduled import ScheduledSession


class GraphError(ValueError):
    """The parts of a graph do not fit together. The message names the part at fault."""


@dataclass(frozen=True)
class Argument:
    """What callers send. A `dtype` or `shape` that is left out is that of the inputs it feeds."""

    dtype: str | None = None
    shape: Sequence[int | None] | None = None
    optional: bool = False


@dataclass(frozen=True)
class Output:
    """A result with a declared type. A `dtype` or `shape` that is left out is its source's."""

    source: str
    dtype: str | None = None
    shape: Sequence[int | None] | None = None


class Callee(NamedTuple):
    """A session, and who is to hear the outcome and the seconds of each of a node's calls to it."""

    session: ScheduledSession
    on_done: Callable[[Outcome, float], object] | None = None
    rival: Callable[[], ScheduledSession] | None = None
    """Makes a session that may answer in this one's place, if no other node must agree with it."""


class Pin(NamedTuple):
    """Fixes what a node calls for a whole request, although it may be replaced meanwhile.

    A request calls `hold` as it is admitted, once for each `key` in its graph and in those nested
    in it, and gives the result to each such node's `callee`, and to `release` when it ends. None of
    them may block. `hold` and `callee` may raise `SessionError`. `hold` is told whether the request
    is `repeatable`.
    """

    key: Hashable
    hold: Callable[[bool], Any]
    callee: Callable[[Any], Callee]
    release: Callable[[Any], object]


@dataclass(frozen=True)
class Node:
    """One call to a session, with the source of each of its inputs.

    `session` may be a function, which is asked on every call, and again if the session that it
    gave has closed. It must not block, and may raise `SessionError`. With a `pin`, requests use
    that instead, and `session` only gives the node's types.
    """

    session: ScheduledSession | Callable[[], ScheduledSession | Callee]
    inputs: Mapping[str, str] = field(default_factory=dict)
    pin: Pin | None = None

    def resolve(self) -> Callee:
        found = self.session() if callable(self.session) else self.session
        return found if isinstance(found, Callee) else Callee(found)


@dataclass(frozen=True, kw_only=True)
class Graph:
    arguments: Mapping[str, Argument]
    nodes: Mapping[str, Node]
    results: Mapping[str, str | Output]
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """Constants. Each is cast to the dtype of the input that it feeds, and repeated for each row
    if that input has one more dimension."""
