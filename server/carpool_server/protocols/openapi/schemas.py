"""A signature's tensors as JSON Schema, and a request that it takes."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from carpool_batching import InvalidInput, SessionSpec, TensorSpec, made_up_feeds
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES
from carpool_server.common.json_arrays import array_json
from carpool_server.common.json_bytes import as_text_or_b64
from carpool_server.protocols.common.json_body import dumps

Json = dict[str, Any]

_MOST_EXAMPLE_VALUES = 2**20
# Past this, as for an image, floats are written as whole numbers, at a tenth of the length.
_MOST_EXACT_VALUES = 2**14
_B64 = {"type": "object", "properties": {"b64": {"type": "string"}}, "required": ["b64"]}


def record(properties: Mapping[str, Json], required: bool = True) -> Json:
    names = list(properties) if required else []
    return {"type": "object", "properties": dict(properties), "required": names}


def listing(items: Json, size: int | None = None) -> Json:
    bounds = {} if size is None else {"minItems": size, "maxItems": size}
    return {"type": "array", "items": items, **bounds}


def inputs_schema(spec: SessionSpec, by_row: bool) -> Json:
    properties = {n: _tensor(x, by_row, spec.is_table) for n, x in spec.inputs.items()}
    return record(properties) | {"required": list(spec.required)}


def outputs_schema(spec: SessionSpec, by_row: bool) -> Json:
    """The only output has no name."""
    properties = {name: _tensor(x, by_row, False) for name, x in spec.outputs.items()}
    for name, classes in spec.class_names.items():
        if name in properties:
            properties[name]["description"] += f", for the classes {', '.join(classes[:100])}"
    return properties.popitem()[1] if len(properties) == 1 else record(properties)


def example_columns(spec: SessionSpec) -> Json | None:
    """A request of one row, by input. `None` if there is none of a sensible size."""
    try:
        feeds = made_up_feeds(spec)
    except InvalidInput:
        return None
    if sum(x.size for x in feeds.values()) > _MOST_EXAMPLE_VALUES:
        return None
    return {name: _plain(name, array) for name, array in feeds.items()}


def _plain(name: str, array: Any) -> Any:
    if array.dtype.kind == "O":
        return np.fromiter(map(as_text_or_b64, array.flat), object).reshape(array.shape).tolist()
    if array.dtype.kind == "f" and array.size > _MOST_EXACT_VALUES:
        return np.nan_to_num(array).round().astype(int).tolist()
    return json.loads(dumps(array_json(name, array)), parse_constant=lambda _: None)


def _tensor(tensor: TensorSpec, by_row: bool, in_table: bool) -> Json:
    if tensor.shape is None:
        return {"description": str(tensor)}
    schema = _value(tensor.dtype, in_table)
    for size in reversed(tensor.shape[by_row:]):
        schema = listing(schema, size)
    return schema | {"description": str(tensor)}


def _value(dtype: str, in_table: bool) -> Json:
    if dtype == "bytes":
        return {"anyOf": [{"type": "string"}, _B64]}
    if dtype in STRING_DTYPES:
        return {"type": ["string", "null"] if in_table else "string"}
    kind = NUMPY_DTYPES[dtype].kind
    return {"type": "boolean" if kind == "b" else "integer" if kind in "iu" else ["number", "null"]}
