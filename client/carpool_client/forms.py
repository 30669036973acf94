"""Turns what people have in hand, such as a frame, records or a string, into arrays by name."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from carpool_batching import InvalidInput, SessionSpec
from carpool_batching.core.casting import cast, means_the_same
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array, as_array
from carpool_batching.core.tables import (
    MATRIX_INPUT,
    columns_of_records,
    fit_shape,
    inputs_of_table,
    match_columns,
    with_gaps,
)

UNKNOWN = SessionSpec({}, {})
"""Of a model that could not be described. A request goes anyway, and the server says why."""


def is_frame(value: object) -> bool:
    """Whether it is a pandas `DataFrame`, without importing pandas."""
    return hasattr(value, "iloc") and hasattr(value, "columns")


def as_arrays(feeds: Any, spec: SessionSpec, matrix: SessionSpec | None) -> dict[str, Array]:
    """`matrix` is the model's other way to take the same columns, if it has one."""
    if matrix and (values := _as_matrix(feeds, spec)) is not None:
        feeds, spec = {MATRIX_INPUT: values}, matrix
    elif not isinstance(feeds, dict | Mapping):
        feeds = _by_name(feeds, spec)
    elif spec.is_table:
        feeds = {name: feeds[key] for name, key in inputs_of_table(feeds, spec).items()}
    return {name: _array(name, value, spec) for name, value in feeds.items()}


def _as_matrix(feeds: Any, spec: SessionSpec) -> Any:
    if isinstance(feeds, Mapping):
        is_matrix = len(feeds) == 1 and MATRIX_INPUT not in spec.inputs
        return feeds.get(MATRIX_INPUT) if is_matrix else None
    if is_frame(feeds):
        is_unnamed = list(feeds.columns) == list(range(len(feeds.columns)))
        return _frame_matrix(feeds) if is_unnamed else None
    return feeds if isinstance(feeds, np.ndarray | list) and not _are_records(feeds) else None


def _by_name(feeds: Any, spec: SessionSpec) -> Mapping[str, Any]:
    if is_frame(feeds):
        return _of_frame(feeds, spec)
    if _are_records(feeds):
        return {} if spec is UNKNOWN else columns_of_records(feeds, spec)
    if spec.is_table and hasattr(feeds, "iloc") and match_columns(feeds.index, spec.inputs):
        return columns_of_records([feeds.to_dict()], spec)  # One row of a frame.
    values = [feeds] if isinstance(feeds, str | bytes) else feeds
    is_text = isinstance(values, list | tuple) and values and isinstance(values[0], str | bytes)
    is_numbers = isinstance(feeds, list) and feeds and isinstance(feeds[0], int | float | list)
    if not (is_text or is_numbers or (spec.is_table and isinstance(feeds, np.ndarray | list))):
        raise InvalidInput(
            f"feeds is a {type(feeds).__name__}, expected a dict of inputs by name, a DataFrame, "
            "a list of records or values, or text"
        )
    if spec is UNKNOWN:
        return {}
    if (name := spec.only_input) is None:
        raise InvalidInput(f"the model's inputs are {list(spec.inputs)}, so give values by name")
    return {name: feeds if spec.inputs[name].shape == () else values}


def _are_records(feeds: Any) -> bool:
    return isinstance(feeds, Sequence) and bool(feeds) and isinstance(feeds[0], Mapping)


def _of_frame(frame: Any, spec: SessionSpec) -> Mapping[str, Any]:
    if spec is UNKNOWN:
        return {}
    only = spec.only_input
    is_as_wide = only and (spec.inputs[only].shape or ())[1:] == frame.shape[1:]
    if only and is_as_wide and not match_columns(frame.columns, [only]):
        return {only: _frame_matrix(frame)}
    columns = {}
    for name, key in inputs_of_table(list(frame.columns), spec).items():
        if is_frame(column := frame[key]):
            raise InvalidInput(f"the frame has more than one column called {key!r}")
        columns[name] = _of_series(column)
    return columns


def _frame_matrix(frame: Any) -> Any:
    if all(isinstance(dtype, np.dtype) and dtype.kind == "f" for dtype in frame.dtypes):
        return frame.to_numpy()
    return frame.to_numpy(object, na_value=None).tolist()


def _of_series(column: Any) -> Any:
    """Its dtype was pandas' choice, so all but floats go as a list, which is cast by value."""
    if isinstance(column.dtype, np.dtype) and column.dtype.kind == "f":
        return column.to_numpy()
    values = column.astype(str) if column.dtype.kind == "M" else column
    gaps = column.array.isna().tolist()
    return [None if gap else x for x, gap in zip(values.tolist(), gaps, strict=True)]


def _array(name: str, value: Any, model: SessionSpec) -> Array:
    spec = model.inputs.get(name)
    if spec is None:
        return _undeclared(name, value)
    if not isinstance(value, list | np.ndarray) and hasattr(value, "iloc"):
        value = _frame_matrix(value) if is_frame(value) else _of_series(value)
    if value is None and not spec.has_rows:
        raise InvalidInput(f"input {name!r} holds NoneType, expected {spec.dtype}")
    if model.is_table:
        array = cast(name, with_gaps(value, spec.dtype), spec.dtype)
        if len(spec.shape or ()) == 1 and array.shape[1:] == (1,):
            array = array[:, 0]
    elif not hasattr(value, "dtype"):
        array = cast(name, value, spec.dtype)
    else:
        array = np.asarray(value)
        is_ready = array.dtype == NUMPY_DTYPES[spec.dtype] and spec.dtype not in STRING_DTYPES
        # The server is left to refuse the rest.
        if not is_ready and means_the_same(array.dtype, spec.dtype):
            array = cast(name, array, spec.dtype)
    return fit_shape(array, spec) if model.strict_shapes else array


def _undeclared(name: object, value: Any) -> Array:
    if not isinstance(name, str):
        raise InvalidInput(f"feeds has the key {name!r}, expected the name of an input")
    try:
        return as_array(value)
    except ValueError as error:
        raise InvalidInput(f"input {name!r} is not a usable array: {error}") from None
