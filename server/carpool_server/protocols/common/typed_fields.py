"""Protobuf's repeated numeric fields to arrays and back, with no loop in Python.

A packed field of floats or doubles is already an array on the wire, so its bytes are used as they
are. Fields must be packed, which is the default in proto3.
"""

from typing import Any

import numpy as np
from google.protobuf.descriptor import FieldDescriptor

from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import Array
from carpool_protos import wire

# Integers go one by one through Python objects, in a call that keeps the GIL.
_PIECE_ELEMENTS = 2**14
_FIELD_DTYPES: dict[int, np.dtype[Any]] = {
    FieldDescriptor.TYPE_BOOL: np.dtype(bool),
    FieldDescriptor.TYPE_INT32: np.dtype(np.int32),
    FieldDescriptor.TYPE_INT64: np.dtype(np.int64),
    FieldDescriptor.TYPE_UINT32: np.dtype(np.uint32),
    FieldDescriptor.TYPE_UINT64: np.dtype(np.uint64),
    FieldDescriptor.TYPE_FLOAT: np.dtype(np.float32),
    FieldDescriptor.TYPE_DOUBLE: np.dtype(np.float64),
}


def read_field(name: str, message: Any, field: str, dtype: str) -> Array:
    """A field of input `name` as a flat array. A value that does not fit `dtype` is refused."""
    number, carried = _describe(message, field)
    values = getattr(message, field)
    if carried.kind != "f" or not values:
        array, unread = np.empty(len(values), carried), iter(values)
        for start in range(0, len(array), _PIECE_ELEMENTS):
            piece = array[start : start + _PIECE_ELEMENTS]
            piece[:] = np.fromiter(unread, carried, len(piece))
        return cast(name, array, dtype)
    payload = message.SerializeToString()
    fields = wire.delimited_fields(payload, 0, len(payload))
    start, end = next((start, end) for found, start, end in fields if found == number)
    return cast(name, np.frombuffer(payload[start:end], carried), dtype)


def write_field(message: Any, field: str, array: Array) -> None:
    """Appends the elements of `array`, whose dtype must fit the field's."""
    number, carried = _describe(message, field)
    if carried.kind == "f":
        data = array.astype(carried, copy=False).tobytes()
        message.MergeFromString(wire.field_start(number, len(data)) + data)
    else:
        values, flat = getattr(message, field), array.ravel()
        for start in range(0, len(flat), _PIECE_ELEMENTS):
            values.extend(flat[start : start + _PIECE_ELEMENTS].tolist())


def _describe(message: Any, field: str) -> tuple[int, np.dtype[Any]]:
    descriptor = message.DESCRIPTOR.fields_by_name[field]
    return descriptor.number, _FIELD_DTYPES[descriptor.type]
