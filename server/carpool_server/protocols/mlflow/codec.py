"""The bodies of `/invocations`."""

import io
from typing import Any

import numpy as np

from carpool_batching import InvalidInput, Result, SessionSpec, Tensors
from carpool_batching.core.dtypes import Array
from carpool_batching.core.tables import MATRIX_INPUT, inputs_of_table, match_columns
from carpool_server.common.json_arrays import array_json, kind_of
from carpool_server.common.json_bytes import as_text_or_b64, decode_b64
from carpool_server.common.names import listed
from carpool_server.feeds.form import RowForm
from carpool_server.feeds.reading import csv_rows
from carpool_server.protocols.common.json_body import parse_object
from carpool_server.protocols.common.json_feeds import feeds_by_column, feeds_by_row, names_given
from carpool_server.protocols.common.uploads import upload_feeds, upload_spec
from carpool_server.serving.served import ServedVersion

_FORMS = ("dataframe_records", "dataframe_split", "instances", "inputs")
_PREDICTION = "prediction"


def is_csv(content_type: str) -> bool:
    return content_type.partition(";")[0].strip().lower() in ("text/csv", "application/csv")


def read_feeds(content_type: str, body: bytes, version: ServedVersion) -> Tensors:
    spec = version.signature().spec
    if is_csv(content_type):
        return _of_csv(body, spec)
    if upload_spec(version, content_type, body):
        return upload_feeds(content_type, body, spec)
    request = parse_object(body, decode_b64 if b"b64" in body else None)
    given = [key for key in _FORMS if key in request]
    if len(given) != 1:
        raise InvalidInput(f"the body needs exactly one of {listed(_FORMS)}, or the type text/csv")
    if request.get("params"):
        raise InvalidInput("`params` are not passed to the model; leave them out")
    key, values = given[0], request[given[0]]
    if key == "dataframe_split":
        return _of_split(values, version)
    if key == "dataframe_records" and isinstance(values, list) and values:
        return _of_records(values, version)
    by_row = isinstance(values, list) and bool(values) and (key != "inputs" or _are_objects(values))
    spec = version.signature(version.signature_for("", names_given(values, by_row))).spec
    return feeds_by_row(values, spec, key) if by_row else feeds_by_column(values, spec)


def fetches(spec: SessionSpec) -> tuple[str, ...]:
    """MLflow answers with what `predict` gives, and nothing else."""
    return (_PREDICTION,) if spec.is_table and _PREDICTION in spec.outputs else ()


def gives_a_frame(result: Result, spec: SessionSpec) -> bool:
    return spec.is_table and _PREDICTION not in result.names


def predictions(result: Result, spec: SessionSpec) -> dict[str, Any]:
    outputs = {name: _json_ready(name, array) for name, array in result.items()}
    if gives_a_frame(result, spec):
        rows = range(max(map(len, outputs.values())))
        records = [{n: array_json(n, x[row, ...]) for n, x in outputs.items()} for row in rows]
        return {"predictions": records}
    named = {name: array_json(name, array) for name, array in outputs.items()}
    return {"predictions": named.popitem()[1] if len(named) == 1 else named}


def _of_csv(body: bytes, spec: SessionSpec) -> Tensors:
    parts = []
    try:
        for block in csv_rows(io.BytesIO(body), RowForm(spec)).each:
            if isinstance(block.feeds, InvalidInput):
                raise InvalidInput(f"line {block.lines[0]}: {block.feeds}")
            parts.append(block.feeds)
    except UnicodeDecodeError:
        raise InvalidInput("the CSV is not UTF-8 text; save it as UTF-8") from None
    except InvalidInput as error:
        raise InvalidInput(f"the CSV cannot be used: {error}") from None
    if len(parts) <= 1:
        if not parts:
            raise InvalidInput("the CSV has no rows")
        return parts[0]
    try:
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    except ValueError:
        raise InvalidInput("the CSV's rows differ in shape, so they are not one request") from None


def _of_records(records: list[Any], version: ServedVersion) -> Tensors:
    spec = version.signature().spec
    if not _are_objects(records):
        return _of_split({"data": records}, version)
    if _takes_them_in_order(list(records[0]), spec):
        if any(record.keys() != records[0].keys() for record in records):
            raise InvalidInput("the model takes columns by their order, so each record needs all")
        return feeds_by_row([[record[key] for key in records[0]] for record in records], spec)
    return feeds_by_row(records, spec, "dataframe_records")


def _of_split(frame: Any, version: ServedVersion) -> Tensors:
    rows = frame.get("data") if isinstance(frame, dict) else None
    if not isinstance(rows, list):
        raise InvalidInput("'dataframe_split' needs `data`, a list of rows, and their `columns`")
    spec, columns = version.signature().spec, frame.get("columns")
    if not isinstance(columns, list | None):
        raise InvalidInput(f"`columns` is {kind_of(columns)}, expected a list of names")
    names = list(map(str, columns or ()))
    is_unnamed = columns is None or columns == list(range(len(columns)))
    if (is_unnamed and not match_columns(names, spec.inputs)) or _takes_them_in_order(names, spec):
        spec = version.signature(version.signature_for("", [MATRIX_INPUT])).spec
        return feeds_by_row(rows, spec, "data")
    for number, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != len(names):
            raise InvalidInput(f"row {number} of `data` is not a list of {len(names)} values")
    inputs = inputs_of_table(names, spec)
    if twice := [column for column in inputs.values() if names.count(column) > 1]:
        raise InvalidInput(f"`columns` has {twice[0]!r} twice")
    places = {name: names.index(column) for name, column in inputs.items()}
    return feeds_by_column({name: [row[n] for row in rows] for name, n in places.items()}, spec)


def _takes_them_in_order(columns: list[str], spec: SessionSpec) -> bool:
    """Whether the model has no names for its columns, and as many as these."""
    shapes = [(tensor.shape or ())[1:] for tensor in spec.inputs.values()]
    return shapes == [(len(columns),)] and not match_columns(columns, spec.inputs)


def _are_objects(values: list[Any]) -> bool:
    return all(isinstance(value, dict) for value in values)


def _json_ready(name: str, array: Array) -> Array:
    if array.dtype.kind == "c":
        raise InvalidInput(f"JSON cannot hold output {name!r}, of {array.dtype}")
    if array.dtype.kind != "O":
        return array
    return np.fromiter(map(as_text_or_b64, array.flat), object).reshape(array.shape)
