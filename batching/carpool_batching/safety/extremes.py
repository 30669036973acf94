"""Rows that are as unlike an ordinary one as callers' rows can be unlike each other.

A statistic of the batch hardly moves among similar rows, so a model that depends on one would pass.
"""

import enum
from collections.abc import Callable, Iterator
from typing import TypeAlias

import numpy as np

from carpool_batching.core.dtypes import Array, as_strings, dtype_name
from carpool_batching.core.session import Tensors
from carpool_batching.safety.closeness import is_float


class Extremes(enum.Enum):
    """Which inputs may be given values that the model has not been seen to take."""

    NONE = enum.auto()
    FINITE_FLOATS = enum.auto()
    """For a GPU, where an index out of range ruins the process."""
    ALL = enum.auto()


# Each takes ordinary values and as many random numbers in [0, 1).
_Change: TypeAlias = Callable[[Array, Array], Array]

_FLOATS: tuple[_Change, ...] = (
    lambda x, noise: x * 1e3,
    lambda x, noise: x * 1e-4,
    lambda x, noise: -x,
    lambda x, noise: x * (noise - 0.5) * 30,
    lambda x, noise: x * 0,
    lambda x, noise: x + 100 + 100 * noise,
    lambda x, noise: x + 1e6 * (noise / noise.max()) ** 8,
    lambda x, noise: x * -1e3 * noise,
    lambda x, noise: x + 1 + 2 * noise,
    lambda x, noise: x * noise / 10,
    lambda x, noise: x * noise / 300,
)
# A gap, which a model may fill from the rest of the batch.
_GAP: _Change = lambda x, noise: np.where(noise == noise.max(), np.nan, x)  # noqa: E731
# They stay small, since a whole number may be a count of steps or a size to allocate.
_WHOLE_NUMBERS: tuple[_Change, ...] = (
    lambda x, noise: x + 1000 * noise,
    lambda x, noise: x + 2 + 6 * noise,
    lambda x, noise: -11 - x,
    lambda x, noise: x + 10 + 90 * noise,
    lambda x, noise: x * 0,
    lambda x, noise: x * 0 + x.max(),
)
_TEXTS = (
    "A much longer text, which goes on; and on! " * 8,
    "",
    "TERRIBLE. No, never again, the worst!",
    "Größe 大小 размер 🚗",
    "-12345.678",
    "Wonderful, thank you so much",
)


def extreme_rows(row: Tensors, extremes: Extremes) -> Iterator[list[Tensors]]:
    """For each way to be unlike `row`, some rows to try until the model accepts one.

    The first changes every input. The others change one each, as a mask may take no other values.
    """
    if extremes is Extremes.NONE:
        return
    random = np.random.default_rng(0)
    others = {name: _unlike(x, extremes, random) for name, x in row.items() if x.size}
    for way in range(max(map(len, others.values()), default=0)):
        changed = {name: each[way] for name, each in others.items() if way < len(each)}
        singly = [{**row, name: x} for name, x in changed.items()] if len(changed) > 1 else []
        yield [{**row, **changed}, *singly]


def _unlike(x: Array, extremes: Extremes, random: np.random.Generator) -> list[Array]:
    kind, dtype = x.dtype.kind, dtype_name(x)
    if kind == "b":
        return [~x, x | True, x & False]
    if kind == "O":
        return [as_strings("", np.full(x.shape, text, object), dtype) for text in _TEXTS]
    if is_float(x):
        changes = (*_FLOATS, _GAP) if extremes is Extremes.ALL else _FLOATS
        most = 6e4 if dtype == "float16" else 1e30
        least, wide = -most, x.astype(np.promote_types(x.dtype, np.float32))
    else:
        # Pixels are not indices.
        changes = _WHOLE_NUMBERS if extremes is Extremes.ALL or dtype == "uint8" else ()
        # Halved, because the largest 64-bit integers round up to a float that is out of range.
        least, most = (float(n >> (x.itemsize == 8)) for n in _range(x))
        wide = x.astype(np.float64)
    with np.errstate(all="ignore"):
        values = [change(wide, random.random(x.shape, np.float32)) for change in changes]
        return [np.clip(each, least, most).astype(x.dtype) for each in values]


def _range(x: Array) -> tuple[int, int]:
    limits = np.iinfo(x.dtype)
    return limits.min, limits.max
