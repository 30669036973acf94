"""A table's cells as values. The model's dtype decides: `007` is 7 only as a number."""

import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from carpool_batching import InvalidInput
from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array
from carpool_batching.core.tables import MISSING_TEXT

Faults = dict[int, InvalidInput]
"""By row."""

_GAPS = frozenset(("", "na", "n/a", "#n/a", "<na>", "nan", "null", "none", "\\n"))
_TRUTHS = {"true": 1, "false": 0}
_NUMBER = re.compile(r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[+-]?[0-9]{1,4})?|[+-]?inf(?:inity)?")
_OTHER = {".": ",", ",": "."}
# The mark may end the units or the thousands.
_EITHER = r"^[+-]?[1-9][0-9]{0,2}[.,][0-9]{3}$"
_GROUPED = {
    mark: re.compile(
        rf"[+-]?[1-9][0-9]{{0,2}}([{other} '\u2019])[0-9]{{3}}(\1[0-9]{{3}})*([{mark}][0-9]*)?"
    )
    for mark, other in _OTHER.items()
}
_PLAIN_SIGNS = str.maketrans("\u2212\u00a0\u202f", "-  ")


class Notation:
    """Whether `1.234` and `1,234` are about one or a thousand, as the file's other numbers show."""

    def __init__(self, delimiter: str = ",") -> None:
        self._is_continental = delimiter == ";"
        self._seen: set[str] = set()

    def learn(self, columns: Iterable[Any]) -> None:
        columns = list(columns)
        if not (self._is_continental or self._seen or any(_has(x, ",") for x in columns)):
            return
        for cells in columns:
            for mark in _OTHER.keys() - self._seen:
                if _has(cells, mark):
                    pattern = rf"^\s*[+-]?[0-9{_OTHER[mark]} ]*[{mark}][0-9]+([eE][+-]?[0-9]+)?\s*$"
                    telling = pc.filter(cells, pc.match_substring_regex(cells, pattern))
                    unsure = pc.match_substring_regex(pc.utf8_trim_whitespace(telling), _EITHER)
                    self._seen |= {mark} if pc.any(pc.invert(unsure)).as_py() else set()

    @property
    def mark(self) -> str | None:
        """The decimal mark. It is `None` in a file that has both."""
        if len(self._seen) == 2:
            return None
        return next(iter(self._seen), "," if self._is_continental else ".")

    def read(self, name: str, cell: str) -> Any:
        text = cell.strip().lower().translate(_PLAIN_SIGNS)
        if text in _GAPS or text in _TRUTHS:
            return _TRUTHS.get(text)
        marks = list(_OTHER)
        if re.match(_EITHER, text):
            if self.mark is None or not (self._seen or self.mark in text):
                raise InvalidInput(
                    f"input {name!r} holds {cell!r}, whose {text[-4]!r} may mark decimals or "
                    "thousands; save the file with decimal points, and no thousands separators"
                )
            marks = [self.mark]
        for mark in marks:
            grouped = _GROUPED[mark].fullmatch(text)
            bare = text.replace(grouped[1], "") if grouped else text
            if _OTHER[mark] not in bare and _NUMBER.fullmatch(bare := bare.replace(mark, ".")):
                exact = Decimal(bare)
                return int(exact) if abs(exact) < 2**64 and exact == int(exact) else float(exact)
        raise InvalidInput(f"input {name!r} holds {cell!r:.80}, expected a number")


def is_text(cells: Any) -> bool:
    return bool(pa.types.is_string(cells.type) or pa.types.is_large_string(cells.type))


def column_values(
    name: str, cells: Any, dtype: str, takes_gaps: bool, notation: Notation
) -> tuple[Array, Faults]:
    """One value for each cell. A cell that is null was left empty."""
    if dtype in STRING_DTYPES:
        return _texts(name, cells, dtype, takes_gaps), {}
    try:
        numbers = _all_at_once(cells, dtype, notation)
        if numbers.null_count == 0 or NUMPY_DTYPES[dtype].kind not in "biu":
            return cast(name, numbers.to_numpy(zero_copy_only=False), dtype), {}
    except (pa.ArrowException, InvalidInput):
        pass
    values, faults = np.zeros(len(cells), NUMPY_DTYPES[dtype]), Faults()
    for row, cell in enumerate(cells.to_pylist()):
        try:
            value = notation.read(name, cell) if isinstance(cell, str) else cell
            if value is None and values.dtype.kind in "biu":
                raise InvalidInput(f"input {name!r} has no value, and {dtype} cannot be missing")
            values[row] = cast(name, value, dtype)
        except InvalidInput as error:
            faults[row] = error
    return values, faults


def spaced_like(examples: Sequence[Any], cells: Any) -> Any:
    """A stray space would make a new category, as would a lost one that all the model's have."""
    texts = [text for text in examples if isinstance(text, str)]
    for start in ("", " ") if texts else ():
        if all(text == start + text.strip() for text in texts):
            bare = pc.utf8_trim_whitespace(cells)
            spaced = pc.utf8_replace_slice(bare, 0, 0, start) if start else bare
            return pc.if_else(pc.equal(bare, ""), cells, spaced)
    return cells


def nested_value(name: str, cell: Any) -> Any:
    """Of a cell that holds a list, which in a CSV is JSON."""
    try:
        return json.loads(cell) if isinstance(cell, str) else cell
    except (ValueError, RecursionError):
        raise InvalidInput(f"input {name!r} holds {cell!r:.80}, expected a JSON list") from None


def _has(cells: Any, mark: str) -> bool:
    return bool(pc.any(pc.match_substring(cells, mark)).as_py())


def _all_at_once(cells: Any, dtype: str, notation: Notation) -> Any:
    if pa.types.is_decimal(cells.type) or pa.types.is_null(cells.type):
        cells = cells.cast(pa.string())
        notation = Notation()
    if not is_text(cells):
        return cells
    if notation.mark != ".":
        if notation.mark is None or _has(cells, "."):
            raise InvalidInput("its marks need a closer look")
        cells = pc.replace_substring(cells, ",", ".")
    return cells.cast(pa.int64() if NUMPY_DTYPES[dtype].kind in "biu" else pa.float64())


def _texts(name: str, cells: Any, dtype: str, takes_gaps: bool) -> Array:
    if pa.types.is_temporal(cells.type) or cells.null_count == len(cells):
        cells = cells.cast(pa.string())
    if not (
        is_text(cells) or pa.types.is_binary(cells.type) or pa.types.is_large_binary(cells.type)
    ):
        raise InvalidInput(f"the column for {name!r} holds {cells.type}, expected text")
    filled = cells.fill_null(MISSING_TEXT if takes_gaps else "")
    return cast(name, filled.to_numpy(zero_copy_only=False), dtype)
