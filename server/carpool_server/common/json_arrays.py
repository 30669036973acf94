"""JSON values to arrays, and arrays to JSON text.

No single call into rapidjson or numpy lets go of the GIL, so both are given their work in pieces.
"""

from collections.abc import Callable, Iterator
from itertools import chain
from types import NoneType
from typing import Any, TypeVar

import numpy as np
import rapidjson

from carpool_batching import InvalidInput
from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import STRING_DTYPES, Array
from carpool_batching.core.layout import MAX_RANK
from carpool_batching.core.tables import MISSING_TEXT

T = TypeVar("T")

_PIECE_ELEMENTS = 4096
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    bytes: "bytes",
    list: "a list",
    dict: "an object",
    NoneType: "null",
}


def kind_of(value: object) -> str:
    """Describes a JSON value for an error message, without quoting it."""
    return _KINDS[type(value)]


def to_array(name: str, value: Any, dtype: str, in_table: bool = False) -> Array:
    """A JSON value, nested to any rank, as an array of that shape. Errors name the input.

    Null is NaN among floats. In a table it is also a gap in text, and true and false are numbers.
    """
    if dtype == "float64" and type(value) is list and len(value) == 1 and type(value[0]) is float:
        return np.array(value)  # A column of one record, of which a request has many.
    shape, items, kinds = _flatten(name, value)
    wanted: set[type] = {str, bytes} if dtype in STRING_DTYPES else {int, float}
    if in_table and dtype in STRING_DTYPES and kinds & {NoneType, float}:
        items = [MISSING_TEXT if x is None or x != x else x for x in items]  # pandas writes NaN.
        kinds = _distinct(type, items)
    if dtype == "bool" or (in_table and dtype not in STRING_DTYPES):
        wanted.add(bool)
    if "float" in dtype:
        wanted.add(NoneType)
    # Checked before numpy sees them: it would widen every element to the longest string.
    if stray := kinds - wanted:
        found = min(_KINDS.get(kind, kind.__name__) for kind in stray)
        raise InvalidInput(f"input {name!r} holds {found}, expected {dtype}")
    pieces = [cast(name, piece, dtype) for piece in _in_pieces(items)] or [cast(name, [], dtype)]
    return np.concatenate(pieces).reshape(shape)


def array_json(name: str, array: Array) -> rapidjson.RawJSON:
    """An array as nested lists, for `dumps`. A float has the fewest digits that give it back."""
    try:
        return rapidjson.RawJSON(_array_text(array))
    except UnicodeError:
        raise InvalidInput(f"output {name!r} is not UTF-8 text, so JSON cannot hold it") from None


def _flatten(name: str, value: Any) -> tuple[list[int], list[Any], set[type]]:
    """The shape of nested lists, their elements, and the elements' types."""
    shape: list[int] = []
    items = [value]
    while list in (kinds := _distinct(type, items)):
        if len(kinds) > 1 or len(_distinct(len, items)) > 1:
            raise InvalidInput(f"input {name!r} is ragged: its rows differ in length")
        if len(shape) == MAX_RANK:
            raise InvalidInput(f"input {name!r} is nested more than {MAX_RANK} deep")
        shape.append(len(items[0]))
        items = items[0] if len(items) == 1 else _joined(items)
    return shape, items, kinds


def _distinct(describe: Callable[[Any], T], items: list[Any]) -> set[T]:
    return {found for piece in _in_pieces(items) for found in set(map(describe, piece))}


def _joined(rows: list[list[Any]]) -> list[Any]:
    items: list[Any] = []
    for piece in _in_pieces(rows):
        items += chain.from_iterable(piece)
    return items


def _in_pieces(items: list[Any]) -> Iterator[list[Any]]:
    return (items[i : i + _PIECE_ELEMENTS] for i in range(0, len(items), _PIECE_ELEMENTS))


def _array_text(array: Array) -> str:
    if array.size > _PIECE_ELEMENTS:
        step = _PIECE_ELEMENTS // (array.size // len(array))
        if not step:
            return f"[{','.join(map(_array_text, array))}]"
        rows = (_array_text(array[i : i + step])[1:-1] for i in range(0, len(array), step))
        return f"[{','.join(rows)}]"
    if array.dtype.name not in ("float16", "bfloat16", "float32"):
        return rapidjson.dumps(array.tolist(), ensure_ascii=False)
    # Python would print the 17 digits of the nearest float64.
    with np.errstate(invalid="ignore"):
        digits = array.astype(np.float32).astype(np.dtypes.StringDType())
    text = rapidjson.dumps(digits.tolist()).replace('"', "")
    return text.replace("nan", "NaN").replace("inf", "Infinity")
