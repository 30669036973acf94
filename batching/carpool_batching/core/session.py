"""The one abstraction: named tensors in, named tensors out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self, TypeAlias

import numpy.typing as npt

from carpool_batching.core.cancellation import CancellationToken
from carpool_batching.core.dtypes import Array, as_array
from carpool_batching.core.errors import Code, SessionError
from carpool_batching.core.spec import SessionSpec

Tensors: TypeAlias = Mapping[str, Array]


class Step(NamedTuple):
    """A request's place in a sequence."""

    id: int | str
    start: bool = False
    end: bool = False
    owner: bytes = b""
    """Who sent it, where callers are told apart. It goes with the step to any node."""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """How one request is to be run.

    A batch's options have the latest deadline and the highest priority in it. Requests share a
    batch only if their `pool` and `parameters` are equal.
    """

    deadline: float | None = None
    """When the answer stops being useful, in seconds of `time.monotonic`."""
    priority: int = 0
    """Higher goes first."""
    cancellation: CancellationToken | None = None
    pool: str | None = None
    """The thread pool to run on, in place of the session's own."""
    parameters: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    """Passed to the wrapped session as they are."""
    intra_op_threads: int | None = None
    """The most threads that one run should use. The scheduler fills it in from the pool."""
    step: Step | None = None
    """A `SequenceSession` heeds it, and a graph passes it to its nodes."""
    streamed: bool = False
    """Whether the caller can take an `Opening`, and so any number of replies."""
    caller_parameters: str = ""
    """A JSON object, for a model that is given each request by itself. It splits no batch."""
    repeatable: bool = False
    """Whether a graph's nodes are to call the same for every such request. See `Pin`."""


DEFAULT_OPTIONS = RunOptions()


class Session(ABC):
    """Takes named inputs (feeds) and returns the outputs asked for (fetches)."""

    spec: SessionSpec | None = None
    """What the session takes and gives. Without one, nothing is checked before it runs."""

    shares_memory = True
    """Whether `run` may write to its feeds or reuse the memory of its outputs.

    Wrappers copy both unless a session turns this off.
    """

    @abstractmethod
    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        """Blocks until the outputs are ready. No `fetches` means all outputs.

        `targets` are nodes to run for their effects. Raises `InvalidInput` to blame the feeds.
        """

    def close(self) -> None:  # noqa: B027 (most sessions have nothing to free)
        """Frees what the session holds. Repeating it is harmless."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def refuse_targets(targets: Sequence[str]) -> None:
    """For a session that has no nodes to run for their effects."""
    if targets:
        raise SessionError(
            Code.INVALID_ARGUMENT, f"unknown target {targets[0]!r}; this model has no target nodes"
        )


class FunctionSession(Session):
    """A function as a session: it takes the feeds as keywords and returns a dict of outputs."""

    def __init__(
        self, function: Callable[..., Mapping[str, npt.ArrayLike]], spec: SessionSpec | None = None
    ) -> None:
        self._function = function
        self.spec = spec

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        refuse_targets(targets)
        outputs = self._function(**feeds)
        if not isinstance(outputs, Mapping):
            raise SessionError(
                Code.INTERNAL,
                f"the model returned {type(outputs).__name__}, expected a dict of outputs by name",
            )
        return {name: as_array(outputs[name]) for name in fetches or outputs if name in outputs}
