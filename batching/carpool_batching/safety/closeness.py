"""How far apart two sets of answers are, in units of what rounding alone can explain."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from carpool_batching.core.dtypes import Array

# The relative error to expect when a deep model adds its numbers up in another order. That of
# float64 allows for models that compute in float32 and widen the result.
_TOLERANCES = {
    "bfloat16": 6e-2,
    "float16": 1e-2,
    "float32": 1e-4,
    "complex64": 1e-4,
    "float64": 1e-5,
    "complex128": 1e-5,
}
# An output of nothing but rounding error, such as the mean of a normalised row, has no scale.
_SMALLEST_SCALE = 1e-2
# Among many labels, a few are near ties that rounding decides.
_TIED_SHARE = 0.005


class Gap(NamedTuple):
    size: float
    """Up to 1 is rounding."""
    text: str = ""
    """Ends the sentence "The output ..."."""


def is_float(array: Array) -> bool:
    return array.dtype.name in _TOLERANCES


def tolerance(dtypes: Iterable[str]) -> float:
    """That of the coarsest of these."""
    return max(_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)


def gap(expected: Sequence[Array], actual: Sequence[Array], least_tolerance: float = 0.0) -> Gap:
    """Compares one output of several requests."""
    for one, other in zip(expected, actual, strict=True):
        if one.shape != other.shape:
            return Gap(math.inf, f"has shape {list(other.shape)}, not {list(one.shape)}")
    if all(np.array_equal(one, other) for one, other in zip(expected, actual, strict=True)):
        return Gap(0.0)
    before, after = (np.concatenate([x.ravel() for x in side]) for side in (expected, actual))
    if not is_float(before):
        changed = int(np.count_nonzero(before != after))
        size = changed / (before.size or 1) / _TIED_SHARE
        return Gap(size, f"changes in {changed} of {before.size} values")
    allowed = max(least_tolerance, tolerance([before.dtype.name]))
    wide = np.promote_types(before.dtype, np.float32)
    return _float_gap(before.astype(wide, copy=False), after.astype(wide, copy=False), allowed)


def _float_gap(before: Array, after: Array, allowed: float) -> Gap:
    finite = np.isfinite(before) & np.isfinite(after)
    if not np.array_equal(before[~finite], after[~finite], equal_nan=True):
        return Gap(math.inf, "has NaN or infinity in other places")
    before, after = before[finite], after[finite]
    if np.array_equal(before, after):
        return Gap(0.0)
    sizes = np.maximum(np.abs(before), np.abs(after))
    # A value near zero is what is left of larger ones, and carries their error. The median says
    # how large those are, and a few huge values, such as masked logits, do not move it.
    typical = float(np.median(sizes[sizes > 0]))
    with np.errstate(over="ignore"):
        errors = np.abs(after - before)
        size = float((errors / (sizes + max(typical, _SMALLEST_SCALE))).max()) / allowed
    return Gap(size, f"changes by up to {errors.max():.2g}")
