"""Feeds from JSON that does not say its dtypes: by row (`instances`) or by column (`inputs`)."""

from collections.abc import Collection
from typing import Any

from carpool_batching import Code, InvalidInput, SessionError, SessionSpec
from carpool_batching.core.dtypes import Array
from carpool_batching.core.tables import (
    MATRIX_INPUT,
    columns_of_records,
    fit_shape,
    inputs_of_table,
)
from carpool_server.common.json_arrays import kind_of, to_array


def names_given(values: Any, by_row: bool) -> Collection[str]:
    """Enough of them to choose a signature by. Values with no name are texts, or a matrix."""
    named = values[0] if by_row and isinstance(values, list) and values else values
    if isinstance(named, dict):
        return named.keys()
    first = values[0] if isinstance(values, list) and values else values
    return ("text",) if isinstance(first, str) else (MATRIX_INPUT,)


def feeds_by_row(instances: Any, spec: SessionSpec, key: str = "instances") -> dict[str, Array]:
    return {name: _feed(name, x, spec, True) for name, x in _rows(instances, spec, key).items()}


def feeds_by_column(inputs: Any, spec: SessionSpec) -> dict[str, Array]:
    if not isinstance(inputs, dict):
        columns = {_only_input(spec, "'inputs'"): inputs}
    elif spec.is_table:
        columns = {name: inputs[key] for name, key in inputs_of_table(inputs, spec).items()}
    else:
        columns = {name: inputs[name] for name in spec.inputs if name in inputs}
    return {name: _feed(name, values, spec, False) for name, values in columns.items()}


def _rows(instances: Any, spec: SessionSpec, key: str) -> dict[str, Any]:
    if not isinstance(instances, list):
        raise InvalidInput(f"{key!r} is {kind_of(instances)}, expected a list")
    if not instances:
        raise InvalidInput(f"No values in {key!r} array")
    if not isinstance(first := instances[0], dict):
        return {_only_input(spec, f"each of {key!r}"): instances}
    if spec.is_table:
        return columns_of_records(instances, spec)
    if unknown := first.keys() - spec.inputs.keys():
        raise InvalidInput(f"unknown input {min(unknown)!r}; expected {list(spec.inputs)}")
    for index, instance in enumerate(instances):
        if not isinstance(instance, dict) or instance.keys() != first.keys():
            raise InvalidInput(
                f"instance {index} is not an object of the inputs {list(first)}, as the first is"
            )
    return {name: [instance[name] for instance in instances] for name in first}


def _only_input(spec: SessionSpec, what: str) -> str:
    if (name := spec.only_input) is None:
        names = list(spec.required or spec.inputs)
        raise InvalidInput(f"{what} must be an object, since the model's inputs are {names}")
    return name


def _feed(name: str, value: Any, spec: SessionSpec, by_row: bool) -> Array:
    wanted = spec.inputs[name]
    if wanted.dtype.startswith("complex"):
        raise SessionError(Code.UNIMPLEMENTED, f"JSON cannot hold input {name!r}, of {wanted}")
    array = to_array(name, value, wanted.dtype, spec.is_table)
    if spec.is_table and len(wanted.shape or ()) == 1 and array.shape[1:] == (1,):
        return array[:, 0]
    return fit_shape(array, wanted, by_row) if spec.strict_shapes else array
