"""What a caller gets back: its own rows, and how they came about."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from carpool_batching.core.dtypes import Array
from carpool_batching.core.layout import Buffer, Layout


class CloseReason(enum.IntEnum):
    """Why a batch held no more than it did. The numbers are those of the wire protocol."""

    UNBATCHED = 0
    """The request could not be merged, or batching is off."""
    IDLE = 1
    """It took all that was waiting, and waiting for more would not have paid."""
    FULL = 2
    """It reached the limit on rows or on bytes."""
    TIMEOUT = 3
    """It waited for more requests for as long as it was allowed to."""
    BEST_RATE = 4
    """More was waiting, but a larger batch would have served fewer rows a second."""
    DEADLINE = 5
    """A larger batch would have missed a deadline."""
    LENGTH = 6
    """The other requests were too different in length to be worth padding."""
    PROBE = 7
    """The policy was measuring what this size costs."""
    DRAIN = 8
    """The session was closing."""


class RunMetadata(NamedTuple):
    """How one request was run. For a request run in pieces, see `combine`."""

    queue_seconds: float
    compute_seconds: float
    """The time of the model run that the request was in."""
    cost_seconds: float
    """This request's share of `compute_seconds`, by its share of the input."""
    batch_size: int
    """The callers' rows in that run."""
    padding_rows: int
    """Rows added to that run to reach an allowed batch size."""
    reruns: int
    """How many batches with this request in them failed first."""
    close_reason: CloseReason

    @staticmethod
    def combine(pieces: Sequence["RunMetadata"]) -> "RunMetadata":
        """The first piece's wait and reason, the largest batch, and the sum of everything else."""
        return RunMetadata(
            queue_seconds=pieces[0].queue_seconds,
            compute_seconds=sum(piece.compute_seconds for piece in pieces),
            cost_seconds=sum(piece.cost_seconds for piece in pieces),
            batch_size=max(piece.batch_size for piece in pieces),
            padding_rows=sum(piece.padding_rows for piece in pieces),
            reruns=sum(piece.reruns for piece in pieces),
            close_reason=pieces[0].close_reason,
        )


class Result(Mapping[str, Array]):
    """A request's outputs by name, in the order that it asked for them.

    Arrays are made on access, so a server can send `buffers` without making any.
    """

    __slots__ = ("buffers", "layout", "metadata", "names")

    parameters = ""
    """A JSON object that the model gave beside the outputs. Only an `AnnotatedResult` has one."""

    def __init__(
        self, layout: Layout, buffers: Sequence[Buffer], names: Sequence[str], metadata: RunMetadata
    ) -> None:
        self.layout = layout
        self.buffers = buffers
        self.names = names or tuple(tensor.name for tensor in layout)
        self.metadata = metadata

    def only(self, names: Sequence[str]) -> "Result":
        """Those of these outputs that it has."""
        kept = [place for place, tensor in enumerate(self.layout) if tensor.name in names]
        layout = tuple([self.layout[place] for place in kept])
        if len(kept) < len(names):
            names = tuple(name for name in names if any(t.name == name for t in layout))
        return Result(layout, [self.buffers[place] for place in kept], names, self.metadata)

    def annotated(self, parameters: str) -> "Result":
        if not parameters:
            return self
        result = AnnotatedResult(self.layout, self.buffers, self.names, self.metadata)
        result.parameters = parameters
        return result

    def __getitem__(self, name: str) -> Array:
        for tensor, buffer in zip(self.layout, self.buffers, strict=True):
            if tensor.name == name:
                return tensor.view(buffer)
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __repr__(self) -> str:
        return f"Result({dict(self)}, {self.metadata})"


class AnnotatedResult(Result):
    __slots__ = ("parameters",)
