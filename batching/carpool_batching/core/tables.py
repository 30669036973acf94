"""How records and columns, as people have them, meet a model's inputs."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from carpool_batching.core.dtypes import STRING_DTYPES, Array
from carpool_batching.core.errors import InvalidInput
from carpool_batching.core.spec import SessionSpec, TensorSpec

MISSING_TEXT = "\0"
"""A gap in a table's column of text, as NaN is among numbers. Empty text is a value."""
MATRIX_INPUT = "features"
MATRIX_SIGNATURE = "matrix"
"""Of a table whose named columns are all numbers. It takes them as one input, in their order."""

_SEPARATORS = re.compile(r"[\s_]+")


def loosely(name: object) -> str:
    """LightGBM puts underscores for the spaces in a name, and people change its case."""
    return _SEPARATORS.sub("_", unicodedata.normalize("NFC", str(name)).strip()).casefold()


def match_columns(given: Iterable[Any], inputs: Collection[str]) -> dict[str, Any]:
    """For each input that has one, its column: of its very name, or else of one like it."""
    given = list(given)
    exact = set(given)
    found = {name: name for name in inputs if name in exact}
    if len(found) == len(inputs):
        return found
    others: dict[str, list[Any]] = {}
    for column in given:
        if column not in found:
            others.setdefault(loosely(column), []).append(column)
    for name in inputs:
        if name not in found and (alike := others.pop(loosely(name), None)):
            if len(alike) > 1:
                raise InvalidInput(f"{alike[0]!r:.80} and {alike[1]!r:.80} could both be {name!r}")
            found[name] = alike[0]
    return found


def inputs_of_table(given: Collection[Any], spec: SessionSpec) -> dict[str, Any]:
    """`match_columns`, where other columns, such as an id, are left out.

    While an input is absent they are refused, since one may be that input, misspelt.
    """
    found = match_columns(given, spec.inputs)
    if not found and len(given) == 1 and _takes_documents(spec):
        return {MATRIX_INPUT: next(iter(given))}
    absent = [name for name in spec.inputs if name not in found]
    taken = set(found.values()) if absent else given
    others = ", ".join([f"{name!r:.80}" for name in given if name not in taken][:10])
    if missing := [name for name in absent if not spec.inputs[name].optional]:
        unknown = f"; it has no input {others}" if others else ""
        names = ", ".join(map(repr, missing[:10]))
        raise InvalidInput(f"the model needs {names}, which is missing{unknown}")
    if others:
        raise InvalidInput(f"unknown input {others}; expected {list(spec.inputs)}")
    return found


def columns_of_records(records: Sequence[Any], spec: SessionSpec) -> dict[str, list[Any]]:
    """In a table, a key that only some records lack is a gap in those, as pandas has it."""
    names: dict[Any, Any] = {}
    for index, record in enumerate(records):
        if not isinstance(record, dict | Mapping):
            raise InvalidInput(f"record {index} does not have values by name, as the first does")
        if not spec.is_table and record.keys() != records[0].keys():
            raise InvalidInput(f"record {index} lacks the names {list(records[0])} of the first")
        names.update(record)
    inputs = inputs_of_table(names, spec)
    if any(len(record) < len(names) for record in records):
        _refuse_second_spellings(names, inputs)
    return {name: [record.get(key) for record in records] for name, key in inputs.items()}


def _refuse_second_spellings(given: Iterable[Any], inputs: Mapping[str, Any]) -> None:
    """The records that use one would seem to have a gap."""
    taken = set(inputs.values())
    alike = {loosely(column): column for column in taken}
    for name in given:
        if name not in taken and (other := alike.get(loosely(name))):
            raise InvalidInput(f"the records have both {other!r:.80} and {name!r:.80}; use one")


def _takes_documents(spec: SessionSpec) -> bool:
    """Such a model never had a name for its one column."""
    only = spec.inputs.get(MATRIX_INPUT) if spec.is_table and len(spec.inputs) == 1 else None
    return only is not None and only.dtype == "string" and only.shape == (None,)


def with_gaps(values: Any, dtype: str) -> Any:
    """Marks `None` and NaN in a table's column of text."""
    if dtype not in STRING_DTYPES:
        return values
    array = np.array(values, object)
    flat = array.reshape(-1)
    flat[[x is None or (isinstance(x, float) and math.isnan(x)) for x in flat]] = MISSING_TEXT
    return array


def fit_shape(array: Array, wanted: TensorSpec, by_row: bool = False) -> Array:
    """Gives a flat tensor, or flat rows, the model's shape, if they can take only one."""
    kept = array.shape[:by_row]
    if wanted.shape is None or array.ndim >= len(wanted.shape) or array.ndim > len(kept) + 1:
        return array
    rest = wanted.shape[len(kept) :]
    size, fixed = math.prod(array.shape[len(kept) :]), math.prod(filter(None, rest))
    shape = (*kept, *(size // fixed if dim is None else dim for dim in rest))
    fits = rest.count(None) <= 1 and math.prod(shape) == array.size
    return array.reshape(shape) if fits else array
