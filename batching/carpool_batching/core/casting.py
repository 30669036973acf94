"""Casts what people write (lists, float64) to a model's dtype, where no meaning is lost."""

from types import NoneType
from typing import Any

import numpy as np

from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array, as_strings
from carpool_batching.core.errors import InvalidInput


def cast(name: str, value: Any, dtype: str) -> Array:
    """Returns `value` as an array of `dtype`, or raises `InvalidInput` naming the tensor.

    Rounding to a narrower float is allowed. Overflow, a lost fraction and a lost sign are not.
    Among floats, `None` is NaN.
    """
    try:
        array = np.asarray(value, object if dtype in STRING_DTYPES else None)
    except ValueError:
        raise InvalidInput(f"input {name!r} is ragged: its rows differ in length") from None
    if dtype in STRING_DTYPES:
        return as_strings(name, array, dtype)
    target = NUMPY_DTYPES[dtype]
    if array.dtype == target:
        return array
    if array.dtype == NUMPY_DTYPES["bfloat16"]:
        array = array.astype(np.float32)
    elif array.dtype.kind == "O":
        array = _numbers_in(name, array, dtype)
    if array.dtype.kind not in ("biufc" if target.kind == "c" else "biuf"):
        found = "text" if array.dtype.kind in "UST" else array.dtype.name
        raise InvalidInput(f"input {name!r} holds {found}, expected {dtype}")
    if target.kind in "biu":
        return _to_whole_numbers(name, value, array, dtype)
    with np.errstate(over="ignore"):
        rounded = array.astype(target)
    _refuse_any(name, array, np.isfinite(array) & ~np.isfinite(rounded), dtype)
    return rounded


def means_the_same(given: np.dtype[Any], dtype: str) -> bool:
    """Whether an array that someone has made with the `given` dtype may be cast for them.

    Integer pixels for a float model usually mean a skipped step. float64 is only numpy's default,
    and says nothing of what was meant.
    """
    kinds = {given.kind, NUMPY_DTYPES[dtype].kind}
    is_alike = any(kinds <= set(family) for family in ("biu", "fV", "OSTU"))
    return is_alike or given.name in (dtype, "float64", "object")


def _numbers_in(name: str, array: Array, dtype: str) -> Array:
    """Numpy makes an object array of integers past 64 bits, and of what is no number at all."""
    kinds = set(map(type, array.flat))
    for kind in kinds - ({NoneType} if NUMPY_DTYPES[dtype].kind in "fV" else set()):
        if issubclass(kind, str):
            raise InvalidInput(f"input {name!r} holds text, expected {dtype}")
        if not issubclass(kind, int | float | np.bool | np.integer | np.floating):
            raise InvalidInput(f"input {name!r} holds {kind.__name__}, expected {dtype}")
    try:
        return array.astype(np.float64)
    except OverflowError:
        raise InvalidInput(f"input {name!r} holds a number that does not fit {dtype}") from None


def _to_whole_numbers(name: str, value: Any, array: Array, dtype: str) -> Array:
    target = NUMPY_DTYPES[dtype]
    if array.dtype.kind == "f":
        _refuse_any(name, array, ~np.isfinite(array) | (array != np.trunc(array)), dtype)
        # A list of large integers becomes float64 if it has one float in it. Objects stay exact.
        if array.size and float(np.abs(array).max()) >= 2**53:
            array = np.asarray(value, object)
    least, most = (0, 1) if dtype == "bool" else (np.iinfo(target).min, np.iinfo(target).max)
    if array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not least <= extreme <= most:
                raise InvalidInput(f"input {name!r} holds {extreme}, which does not fit {dtype}")
    return array.astype(target)


def _refuse_any(name: str, array: Array, lost: Array, dtype: str) -> None:
    if lost.any():
        raise InvalidInput(f"input {name!r} holds {array[lost][0]}, which does not fit {dtype}")
