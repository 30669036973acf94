"""How long a row is, for a session whose shapes do not show it, as with text and its tokens."""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from carpool_batching.core.dtypes import Array


class RowLength(NamedTuple):
    elements: int
    was_cut: bool = False
    """Whether the session will use only a part of the row."""


class Measure(NamedTuple):
    """A session that has one pads its rows itself, and takes any of them without the others."""

    lengths: Callable[[Mapping[str, Array], Mapping[str, object]], Iterable[RowLength]]
    """From feeds and parameters, row by row. It may be slow, and may raise `InvalidInput`."""
    piece_elements: int
    """How much of one request runs at a time. Other callers get their turn in between."""
