"""How long a row is, for a session whose shapes do not show it, as with text and its tokens."""

from collections.abc import Callable, Iterable, Mapping, Sequence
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
    padding_cost: float = 1.0
    """As in `BatchingOptions`."""


def cut_by_length(
    widths: Sequence[int], most_rows: int, most_elements: int, most_padding: float
) -> list[list[int]]:
    """The rows of each piece, shortest first."""
    pieces: list[list[int]] = []
    elements = 0
    for row in sorted(range(len(widths)), key=widths.__getitem__):
        rows = len(pieces[-1]) + 1 if pieces else most_rows + 1
        padded, elements = rows * widths[row], elements + widths[row]
        if rows > most_rows or padded > most_elements or padded - elements > most_padding:
            pieces.append([])
            elements = widths[row]
        pieces[-1].append(row)
    return pieces
