"""Finds the columns of a pipeline that starts with code which we cannot read.

The steps after that code name what it gives them. It may have made some of those, and may need
others that it then drops, so it is run on made-up rows to see.
"""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from carpool_server.backends.tabular.columns import Column, as_frame
from carpool_server.backends.tabular.probing import TEXTS, in_other_forms, made_up

_ROWS = 16
_MOST_COLUMNS = 1024
_MOST_TRIES = 128
_QUOTED = re.compile(r"'([^']+)'")


class _Untouchable:
    """Code that gets past a column of these has not read it."""

    def _refuse(self, *others: object) -> NoReturn:
        raise RuntimeError("the column is read")

    __eq__ = __hash__ = __str__ = __float__ = __bool__ = _refuse


class OwnCode:
    """`used` names the columns that later steps read. `told` is a column as the user gave it."""

    def __init__(
        self, steps: Sequence[Any], used: Collection[str], told: Callable[[Column], Column]
    ) -> None:
        self._steps, self._used, self._told = steps, used, told

    def inputs(self, likely: Sequence[Column]) -> list[Column]:
        """`likely`, less the columns that are made or never read, and with those that it lacks."""
        known = {column.name: column for column in likely}
        found = self._grown([], known)
        if found is not None:
            passed = [c for c in likely if c.name in self._used and c.name not in found[1]]
            found = self._grown(found[0] + [self._typed(c) for c in passed], known)
        if found is None:
            return list(likely)
        needed, made = found
        frame = self._frame(needed)
        kept = [c for c in likely if c.name in frame or not self._is_spare(c, frame, made)]
        return kept + [Column(c.name) for c in needed if c.name not in known]

    def _grown(
        self, columns: list[Column], known: dict[str, Column]
    ) -> tuple[list[Column], pd.DataFrame] | None:
        """Adds the columns that it asks for, until it runs. Also gives what it made."""
        while len(columns) < _MOST_COLUMNS:
            names = [column.name for column in columns]
            # The newest change first, as the likeliest to be wrong.
            forms = product(*([c, *in_other_forms(c)] for c in columns))
            for tried in map(list, islice(forms, _MOST_TRIES)):
                made = self._run(self._frame(tried))
                if isinstance(made, pd.DataFrame):
                    return tried, made
                if asked := [name for name in _asked_for(made) if name not in names]:
                    columns = tried + [self._typed(known.get(n, Column(n))) for n in asked]
                    break
            else:
                return None
        return None

    def _is_spare(self, column: Column, frame: pd.DataFrame, made: pd.DataFrame) -> bool:
        def is_same_with(values: Any) -> bool | None:
            other = self._run(frame.assign(**{column.name: values}))
            if not isinstance(other, pd.DataFrame) or other.columns.has_duplicates:
                return None
            used = list(self._used)
            return bool(other.reindex(columns=used).equals(made.reindex(columns=used)))

        if column.name in made:  # It makes the column, but perhaps only where none is given.
            forms = [typed := self._typed(column), *in_other_forms(typed)]
            return False not in (is_same_with(self._frame([c])[c.name]) for c in forms)
        return bool(is_same_with([_Untouchable()] * _ROWS) and is_same_with(np.nan))

    def _typed(self, column: Column) -> Column:
        told = self._told(column)
        return replace(told, dtype=told.dtype or "float64", is_guess=True)

    def _frame(self, columns: Sequence[Column]) -> pd.DataFrame:
        frame = as_frame(columns, made_up(columns, _ROWS, TEXTS[1]), _ROWS)
        return frame.reindex(range(_ROWS))

    def _run(self, frame: pd.DataFrame) -> object:
        """What the code gives, or raises."""
        data = frame.copy()
        try:
            with np.errstate(all="ignore"):
                for step in self._steps:
                    data = step.transform(data)
        except Exception as error:
            return error
        return data


def _asked_for(outcome: object) -> list[str]:
    """The names in pandas' complaint that columns are not there."""
    if isinstance(outcome, AttributeError):
        is_table = isinstance(outcome.obj, pd.DataFrame)
        return _QUOTED.findall(str(outcome))[1:2] if is_table else []
    if not isinstance(outcome, KeyError) or not isinstance(
        text := next(iter(outcome.args), 0), str
    ):
        return []
    listed = re.search(r"\[('.*')\]", text, re.DOTALL)
    return list(dict.fromkeys(_QUOTED.findall(listed[1]))) if listed else [text]
