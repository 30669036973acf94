"""What is known of a model's columns, and how a batch of them becomes its library's input."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from carpool_batching import InvalidInput
from carpool_batching.core.dtypes import STRING_DTYPES, Array
from carpool_batching.core.tables import MISSING_TEXT

# Unlike `object`, it is still text in a batch that has only gaps.
_PANDAS_TEXT = pd.StringDtype("python", na_value=np.nan)
CODES = object()
"""In place of a pandas dtype, for categories whose names are not all known."""
DATES = "datetime"
"""In place of a pandas dtype, for dates that come as text."""


class CutShort(str):
    """The start of a category whose end is lost, filled to its length with NUL."""

    __slots__ = ()


@dataclass(frozen=True)
class Column:
    name: str
    dtype: str | None = None
    """`None` while it is unknown."""
    is_guess: bool = False
    """Whether code that we cannot read gets the column before the step that gave its dtype."""
    is_dropped: bool = False
    values: tuple[Any, ...] = ()
    """Some that it is known to take."""
    span: tuple[float, float] | None = None
    """Where its ordinary numbers lie."""
    gap: Any = np.nan
    """What the model has for missing text."""
    pandas_dtype: Any = None
    """What the library must find in the frame, where that is not the tensor's own dtype."""
    refuses_new: bool = False
    """XGBoost means to refuse a new category, but takes most for the next in the alphabet."""

    @classmethod
    def of_categories(cls, name: str, categories: Iterable[Any], **rest: Any) -> Self:
        categories = [x.item() if isinstance(x, np.generic) else x for x in categories]
        values = tuple(x for x in categories if not pd.isna(x))
        gap = None if any(x is None for x in categories) else np.nan
        return cls(name, dtype_of(values), values=values, gap=gap, **rest)

    @property
    def is_text(self) -> bool:
        return self.dtype in STRING_DTYPES

    def codes(self, values: Array) -> Array:
        """The place of each among the categories. To LightGBM a new category is a gap."""
        items, known = values.tolist(), self._codes
        codes = np.array([known.get(item, np.nan) for item in items])
        for row in np.flatnonzero(np.isnan(codes)) if self.refuses_new else ():
            if items[row] != MISSING_TEXT and not pd.isna(items[row]):
                codes[row] = self._code_if_cut_short(items[row])
        return codes

    @cached_property
    def _codes(self) -> dict[Any, float]:
        return {x: float(n) for n, x in enumerate(self.values) if not isinstance(x, CutShort)}

    def _code_if_cut_short(self, value: Any) -> int:
        cut = {code: x for code, x in enumerate(self.values) if isinstance(x, CutShort)}
        for code, known in cut.items():
            if (
                (start := known.rstrip("\0"))
                and value.startswith(start)
                and len(value) == len(known)
            ):
                return code
        raise InvalidInput(
            f"input {self.name!r} holds {value!r:.80}, which is not a category of the model's"
            + (", unless XGBoost lost it: up to 3.2 it saves only ASCII names whole" if cut else "")
        )


def dtype_of(values: Sequence[Any]) -> str | None:
    """Whole numbers are floats wherever that keeps them apart, since only a float has gaps."""
    kinds = {type(value) for value in values}
    if kinds and kinds <= {int, float, bool}:
        return "int64" if kinds == {int} and max(map(abs, values)) > 2**53 else "float64"
    return "string" if any(issubclass(kind, str | date) for kind in kinds) else None


def as_frame(columns: Sequence[Column], feeds: Mapping[str, Array], rows: int) -> pd.DataFrame:
    """The columns are in the model's order, whatever that of the feeds."""
    gaps = np.full(rows, np.nan)
    series = {c.name: _series(c, feeds[c.name]) if c.name in feeds else gaps for c in columns}
    return pd.DataFrame(series, copy=False)


def _series(column: Column, values: Array) -> Any:
    wanted = column.pandas_dtype
    if wanted is CODES:
        return column.codes(values)
    if column.is_text and not isinstance(wanted, pd.CategoricalDtype):
        # Compared as an object, since numpy's own strings drop a trailing NUL.
        values = np.where(values == np.array(MISSING_TEXT, object), column.gap, values)
        wanted = wanted or (_PANDAS_TEXT if column.is_guess else object)
    if isinstance(wanted, pd.CategoricalDtype):
        return pd.Categorical.from_codes(
            np.nan_to_num(column.codes(values), nan=-1).astype(int), dtype=wanted
        )
    if wanted == DATES:
        return pd.to_datetime(values, format="ISO8601")
    return values if wanted is None else pd.Series(values, dtype=wanted, copy=False)
