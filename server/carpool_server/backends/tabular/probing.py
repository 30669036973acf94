"""Settles the columns' types, and makes up rows that the model takes, by trying them on it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from carpool_batching.core.dtypes import NUMPY_DTYPES, Array
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.tabular.columns import Column, dtype_of
from carpool_server.backends.tabular.predictor import PREDICTION, Predictor
from carpool_server.common.names import listed

_CANDIDATES = 64
_EXAMPLES = 16
# For text of which nothing is known.
_TEXTS = (
    ("rain", "a ride", "to work"),
    ("2024-01-15", "2023-06-02", "2025-11-30"),
    ("1", "20", "3"),
)
# Where nothing says how large numbers are, and the first answers are all alike.
_SCALES = (1, 10, -1, 100, 1e4)


def settle_types(predictor: Predictor, options: LoadOptions) -> None:
    """Raises `LoadError` unless the model, the settings, a sample or trial runs give each one."""
    columns = [_as_told(column, options) for column in predictor.columns]
    unsure = [c.name for c in columns if not c.is_dropped and (c.dtype is None or c.is_guess)]
    unsure = [name for name in unsure if not _told(name, options)]
    if not predictor.has_names:  # A matrix has one dtype.
        is_text = any(column.is_text for column in columns)
        if is_text and not all(column.is_text or column.is_dropped for column in columns):
            raise LoadError(
                "the model takes both text and numbers, in columns that have no names; fit it on "
                "a DataFrame, or load it from a model.py"
            )
        columns, unsure = [replace(c, dtype=c.dtype or "float64") for c in columns], []
    if unsure:
        columns = _by_trial(predictor, columns, unsure)
    predictor.columns = columns


def find_examples(predictor: Predictor) -> dict[str, Array]:
    """Rows that it takes, with as many different answers among the first as can be found."""
    best: dict[str, Array] = {}
    most = 0
    for scale in _SCALES:
        for texts in _TEXTS:
            rows = _made_up(predictor.columns, _CANDIDATES, texts, scale)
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
        _predict(predictor, _made_up(predictor.columns, 1, _TEXTS[0]))
    except Exception as error:
        return error
    return None


def _told(name: str, options: LoadOptions) -> str | None:
    if name in options.inputs:
        return options.inputs[name].dtype
    return dtype_of([x for x in options.sample.get(name, ()) if not pd.isna(x)])


def _as_told(column: Column, options: LoadOptions) -> Column:
    """Settings may also narrow what the model says, or keep a column that it drops."""
    dtype = _told(column.name, options)
    is_open = not column.is_dropped and (column.dtype is None or column.is_guess)
    if dtype is None or not (is_open or column.name in options.inputs):
        return column
    told = replace(column, dtype=dtype, is_dropped=False)
    if told.is_text == column.is_text:
        return told
    return replace(told, values=(), span=None) if is_open or column.is_dropped else column


def _by_trial(predictor: Predictor, columns: list[Column], unsure: Sequence[str]) -> list[Column]:
    """A type counts if the model takes it, and either has categories of it or takes no other."""

    def works(candidate: Sequence[Column]) -> bool:
        predictor.columns = candidate
        return any(_answers(predictor, _made_up(candidate, 2, texts)) for texts in _TEXTS[:2])

    def flipped(candidate: Sequence[Column], name: str) -> list[Column]:
        return [
            Column(name, "float64" if c.is_text else "string", is_guess=True)
            if c.name == name
            else c
            for c in candidate
        ]

    def candidates() -> Iterator[list[Column]]:
        numbers, texts = (
            [c if c.dtype or c.is_dropped else Column(c.name, dtype, True) for c in columns]
            for dtype in ("float64", "string")
        )
        yield from (numbers, texts)
        yield from (flipped(numbers, name) for name in unsure)

    found = next(filter(works, candidates()), None)
    # That a later step gets numbers says little, since the code before it may have made them.
    unknown = [c.name for c in columns if c.name in unsure and not (c.dtype and c.values)]
    if found is not None:
        unknown = [name for name in unknown if works(flipped(found, name))]
        if not unknown:
            return found
    raise LoadError(
        f"the model does not tell the type of {listed(unknown or unsure)}; in its settings, give "
        f'each a dtype, as in [inputs.{(unknown or unsure)[0]}] dtype = "string" (or "float64"), '
        "or give a sample file of rows as warmup.samples"
    )


def _made_up(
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


def _predict(predictor: Predictor, feeds: Mapping[str, Array]) -> Mapping[str, Any]:
    with np.errstate(all="ignore"):
        return predictor.predict(feeds, len(next(iter(feeds.values()))), [PREDICTION])


def _answers(predictor: Predictor, feeds: Mapping[str, Array]) -> list[str]:
    try:
        first = next(iter(_predict(predictor, feeds).values()))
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
