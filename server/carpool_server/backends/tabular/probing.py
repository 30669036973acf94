"""Settles the columns' types, and makes up rows that the model takes, by trying them on it."""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

import numpy as np
import pandas as pd

from carpool_batching.core.dtypes import NUMPY_DTYPES, Array
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.tabular.columns import DATES, Column, dtype_of
from carpool_server.backends.tabular.predictor import PREDICTION, PROBABILITIES, Predictor
from carpool_server.common.names import listed

_CANDIDATES = 64
_EXAMPLES = 16
_MOST_PAIRS = 256
# For text of which nothing is known.
TEXTS = (
    ("rain", "a ride", "to work"),
    ("2024-01-15", "2023-06-02", "2025-11-30"),
    ("1", "20", "3"),
)
# Where nothing says how large numbers are, and the first answers are all alike.
_SCALES = (1, 10, -1, 100, 1e4)


def settle_types(predictor: Predictor, options: LoadOptions) -> None:
    """Raises `LoadError` unless the model, the settings, a sample or trial runs give each one."""
    columns = [as_told(column, options) for column in predictor.columns]
    unsure = [c.name for c in columns if not c.is_dropped and (c.dtype is None or c.is_guess)]
    told = [name for name in unsure if _told(name, options)]
    unsure = [name for name in unsure if name not in told]
    if not predictor.has_names:  # A matrix has one dtype.
        is_text = any(column.is_text for column in columns)
        if is_text and not all(column.is_text or column.is_dropped for column in columns):
            raise LoadError(
                "the model takes both text and numbers, in columns that have no names; fit it on "
                "a DataFrame, or load it from a model.py"
            )
        columns, unsure, told = [replace(c, dtype=c.dtype or "float64") for c in columns], [], []
    if unsure or told:
        columns = _by_trial(predictor, columns, unsure, told, options)
    predictor.columns = columns


def in_other_forms(column: Column) -> list[Column]:
    """What else a column may be, if code that we cannot read gets it."""
    forms = [
        Column(column.name, "float64", is_guess=True),
        Column(column.name, "string", is_guess=True),
        Column(column.name, "string", is_guess=True, values=TEXTS[1], pandas_dtype=DATES),
        Column(column.name, "bool", is_guess=True),
    ]
    return [c for c in forms if (c.dtype, c.pandas_dtype) != (column.dtype, column.pandas_dtype)]


def find_examples(predictor: Predictor) -> dict[str, Array]:
    """Rows that it takes, with as many different answers among the first as can be found."""
    best: dict[str, Array] = {}
    most = 0
    for scale in _SCALES:
        for texts in TEXTS:
            rows = made_up(predictor.columns, _CANDIDATES, texts, scale)
            if answers := _accepted(predictor, rows):
                break
        seen: dict[str, int] = {}
        for row, answer in answers.items():
            seen.setdefault(answer, row)
        if len(seen) > most:
            order = list(dict.fromkeys([*seen.values(), *answers]))[:_EXAMPLES]
            best, most = {name: values[order] for name, values in rows.items()}, len(seen)
        if most != 1:
            break
    return best


def first_failure(predictor: Predictor) -> Exception | None:
    try:
        _predict(predictor, made_up(predictor.columns, 1, TEXTS[0]))
    except Exception as error:
        return error
    return None


def _told(name: str, options: LoadOptions) -> str | None:
    if name in options.inputs:
        return options.inputs[name].dtype
    return dtype_of([x for x in options.sample.get(name, ()) if not pd.isna(x)])


def as_told(column: Column, options: LoadOptions) -> Column:
    """Settings may also narrow what the model says, or keep a column that it drops."""
    dtype = _told(column.name, options)
    is_open = not column.is_dropped and (column.dtype is None or column.is_guess)
    if dtype is None or not (is_open or column.name in options.inputs):
        return column
    told = replace(column, dtype=dtype, is_dropped=False)
    if told.is_text == column.is_text:
        return told
    return replace(told, values=(), span=None) if is_open or column.is_dropped else column


def _by_trial(
    predictor: Predictor,
    columns: list[Column],
    unsure: Sequence[str],
    told: Sequence[str],
    options: LoadOptions,
) -> list[Column]:
    """A type counts if the model takes it, and either has categories of it or takes no other.

    Text that the user has `told` of may yet be dates, and numbers may have to be whole.
    """

    def works(candidate: Sequence[Column]) -> bool:
        predictor.columns = candidate
        return any(
            _answers(predictor, made_up(candidate, 2, texts) | _real(candidate, options, told, 2))
            for texts in TEXTS[:2]
        )

    def flipped(column: Column) -> Column:
        return Column(column.name, "float64" if column.is_text else "string", is_guess=True)

    def candidates() -> Iterator[list[Column]]:
        numbers, texts = (
            [c if c.dtype or c.is_dropped else Column(c.name, dtype, True) for c in columns]
            for dtype in ("float64", "string")
        )
        yield from (numbers, texts)
        changes = [
            other
            for c in numbers
            for other in in_other_forms(c)
            if c.name in unsure
            or (c.name in told and c.is_text and other.pandas_dtype)
            or (other.dtype == "bool" and c.name in told and _whole(c, options) == "bool")
        ]
        yield from (_with(numbers, change) for change in changes)
        for pair in islice(combinations(changes, 2), _MOST_PAIRS):
            yield _with(numbers, *pair)

    found = next(filter(works, candidates()), None)
    # That a later step gets numbers says little, since the code before it may have made them.
    unknown = [c.name for c in columns if c.name in unsure and not (c.dtype and c.values)]
    if found is not None:
        unknown = [c.name for c in found if c.name in unknown and works(_with(found, flipped(c)))]
        if not unknown:
            return _whole_where_it_matters(predictor, found, told, options)
    if not unsure:
        return columns
    raise LoadError(
        f"the model does not tell the type of {listed(unknown or unsure)}; in its settings, give "
        f'each a dtype, as in [inputs.{(unknown or unsure)[0]}] dtype = "string" (or "float64", '
        '"int64" or "bool"), or give a sample file of rows as warmup.samples'
    )


def _whole_where_it_matters(
    predictor: Predictor, columns: list[Column], told: Sequence[str], options: LoadOptions
) -> list[Column]:
    """A sample's whole numbers are floats, unless the model tells 10 from 10.0, as `str` does."""

    def answers(candidate: Sequence[Column]) -> list[str]:
        predictor.columns = candidate
        real = _real(candidate, options, options.sample, _CANDIDATES)
        feeds = made_up(candidate, _CANDIDATES, TEXTS[1]) | real
        return _answers(predictor, feeds, predictor.has_probabilities)

    for column in columns:
        if column.name in told and column.dtype == "float64" and (dtype := _whole(column, options)):
            whole = _with(columns, replace(column, dtype=dtype))
            if answers(whole) not in ([], answers(columns)):
                columns = whole
    return columns


def _whole(column: Column, options: LoadOptions) -> str | None:
    """The dtype that pandas would give the sample's column, if that has no gaps."""
    kinds = set(map(type, options.sample.get(column.name, ())))
    if column.name in options.inputs:
        return None
    return "bool" if kinds == {bool} else "int64" if kinds == {int} else None


def _real(
    columns: Sequence[Column], options: LoadOptions, names: Collection[str], rows: int
) -> dict[str, Array]:
    """The sample's values, for those of `names` that it has some of."""
    feeds = {}
    for column in (c for c in columns if c.name in names and c.dtype and not c.is_dropped):
        values = [x for x in options.sample.get(column.name, ()) if not pd.isna(x)]
        if values and (dtype_of(values) == "string") == column.is_text:
            values = list(map(str, values)) if column.is_text else values
            feeds[column.name] = np.resize(np.array(values, NUMPY_DTYPES[column.dtype or ""]), rows)
    return feeds


def _with(columns: Sequence[Column], *changed: Column) -> list[Column]:
    by_name = {column.name: column for column in changed}
    return [by_name.get(column.name, column) for column in columns]


def made_up(
    columns: Sequence[Column], rows: int, texts: Sequence[str], scale: float = 1
) -> dict[str, Array]:
    random = np.random.default_rng(0)
    feeds = {}
    for column in columns:
        if column.is_dropped:
            continue
        dtype = NUMPY_DTYPES[column.dtype or "float64"]
        known = [x for x in column.values if isinstance(x, str) == column.is_text]
        if column.is_text:
            known = [x for x in known if "\0" not in x] or list(texts)
        if known or dtype.kind == "b":
            feeds[column.name] = random.choice(np.array(known or [0, 1], dtype), rows)
            continue
        low, high = column.span or (0, scale)
        if not math.isfinite(high - low):
            low, high = 0, scale
        margin = (high - low) / 8 or 1
        values = low + (high - low + margin) * random.random(rows) - margin / 2 * (low != 0)
        # Few digits, since people are shown them.
        feeds[column.name] = np.array([float(f"{x:.3g}") for x in values]).round(9).astype(dtype)
    return feeds


def _predict(
    predictor: Predictor, feeds: Mapping[str, Array], output: str = PREDICTION
) -> Mapping[str, Any]:
    with np.errstate(all="ignore"):
        return predictor.predict(feeds, len(next(iter(feeds.values()))), [output])


def _answers(predictor: Predictor, feeds: Mapping[str, Array], as_odds: bool = False) -> list[str]:
    try:
        first = next(
            iter(_predict(predictor, feeds, PROBABILITIES if as_odds else PREDICTION).values())
        )
        return [repr(answer) for answer in np.asarray(first).tolist()]
    except Exception:
        return []


def _accepted(predictor: Predictor, feeds: Mapping[str, Array]) -> dict[int, str]:
    """The answers by row. If the model refuses the lot, the first few are tried alone."""
    if answers := _answers(predictor, feeds):
        return dict(enumerate(answers[:_CANDIDATES]))
    alone = (
        (row, _answers(predictor, {name: x[row : row + 1] for name, x in feeds.items()}))
        for row in range(_EXAMPLES)
    )
    return {row: answer[0] for row, answer in alone if answer}
