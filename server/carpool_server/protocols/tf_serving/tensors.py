"""`TensorProto` to a layout and buffers, and back."""

from collections.abc import Mapping
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from carpool_batching import InvalidInput
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array
from carpool_batching.core.layout import Buffer, Layout, TensorInfo, buffer_of, make_layout
from carpool_server.protocols.common import wire
from carpool_server.protocols.common.buffers import encoded_strings, strings_buffer
from carpool_server.protocols.common.lending import Redeem, as_it_is
from carpool_server.protocols.common.limits import check_decoded_size, check_names
from carpool_server.protocols.common.typed_fields import read_field, write_field
from carpool_server.protocols.tf_serving.messages import TensorProto

_MAX_LENGTH_VARINT_BYTES = 5


class _Type(NamedTuple):
    name: str
    field: str
    """The typed field that holds its elements."""
    element: str
    """What that field's values are: the dtype itself, its bits, or its real and imaginary parts."""


_TYPES = {
    "bool": _Type("DT_BOOL", "bool_val", "bool"),
    "int8": _Type("DT_INT8", "int_val", "int8"),
    "int16": _Type("DT_INT16", "int_val", "int16"),
    "int32": _Type("DT_INT32", "int_val", "int32"),
    "int64": _Type("DT_INT64", "int64_val", "int64"),
    "uint8": _Type("DT_UINT8", "int_val", "uint8"),
    "uint16": _Type("DT_UINT16", "int_val", "uint16"),
    "uint32": _Type("DT_UINT32", "uint32_val", "uint32"),
    "uint64": _Type("DT_UINT64", "uint64_val", "uint64"),
    "float16": _Type("DT_HALF", "half_val", "uint16"),
    "bfloat16": _Type("DT_BFLOAT16", "half_val", "uint16"),
    "float32": _Type("DT_FLOAT", "float_val", "float32"),
    "float64": _Type("DT_DOUBLE", "double_val", "float64"),
    "complex64": _Type("DT_COMPLEX64", "scomplex_val", "float32"),
    "complex128": _Type("DT_COMPLEX128", "dcomplex_val", "float64"),
    "string": _Type("DT_STRING", "string_val", "bytes"),
    "bytes": _Type("DT_STRING", "string_val", "bytes"),
}
_FIELDS = TensorProto.DESCRIPTOR.fields_by_name
_DATA_TYPE = _FIELDS["dtype"].enum_type
# DT_STRING comes in as the later of its two, `bytes`.
_DTYPES = {_DATA_TYPE.values_by_name[kind.name].number: dtype for dtype, kind in _TYPES.items()}

CONTENT_FIELD: int = _FIELDS["tensor_content"].number
FLOATS_FIELD: int = _FIELDS["float_val"].number


def data_type(dtype: str) -> str:
    return _TYPES[dtype].name


def dtype_word(dtype: str) -> str:
    """As TensorFlow's messages spell it: `float` for float32."""
    return data_type(dtype).removeprefix("DT_").lower()


def read_tensors(
    tensors: Mapping[str, Any], max_bytes: int, redeem: Redeem = as_it_is
) -> tuple[Layout, list[Buffer]]:
    """A buffer is `bytes` only if it is a tensor's one source of data, whole and unchanged."""
    check_names("inputs", tensors)
    layout = make_layout([_describe(name, tensor) for name, tensor in tensors.items()])
    pairs = [(info, tensors[info.name]) for info in layout]
    check_decoded_size(layout, max_bytes, sum(_filled_string_bytes(*pair) for pair in pairs))
    buffers = []
    for info, tensor in pairs:
        try:
            buffers.append(_read_data(info, tensor, redeem(tensor.tensor_content)))
        except InvalidInput as error:
            raise _unreadable(info.name, error.message) from None
    return layout, buffers


def raw_field(dtype: str, as_content: bool) -> int | None:
    """The number of the field that takes a tensor's buffer just as it is, if there is one."""
    kind = _TYPES[dtype]
    if as_content and dtype not in STRING_DTYPES:
        return CONTENT_FIELD
    return _FIELDS[kind.field].number if kind.element.startswith("float") else None


def without_data(info: TensorInfo) -> Any:
    shape = {"dim": [{"size": size} for size in info.shape]}
    return TensorProto(dtype=data_type(info.dtype), tensor_shape=shape)


def with_typed_data(info: TensorInfo, buffer: Buffer) -> Any:
    tensor, kind = without_data(info), _TYPES[info.dtype]
    if info.dtype in STRING_DTYPES:
        tensor.string_val.extend(encoded_strings(buffer))
    else:
        write_field(tensor, kind.field, np.frombuffer(buffer, kind.element))
    return tensor


def _describe(name: str, tensor: Any) -> TensorInfo:
    if tensor.dtype not in _DTYPES:
        known = _DATA_TYPE.values_by_number.get(tensor.dtype)
        raise _unreadable(name, f"dtype {known.name if known else tensor.dtype} is not supported")
    if tensor.tensor_shape.unknown_rank:
        raise _unreadable(name, "its shape is of unknown rank")
    return TensorInfo(name, _DTYPES[tensor.dtype], tuple([d.size for d in tensor.tensor_shape.dim]))


def _unreadable(name: str, reason: str) -> InvalidInput:
    return InvalidInput(f"tensor parsing error: {name} ({reason})")


def _filled_string_bytes(info: TensorInfo, tensor: Any) -> int:
    if info.dtype not in STRING_DTYPES or not (values := tensor.string_val):
        return 0
    return max(0, info.size - len(values)) * len(values[-1])


def _read_data(info: TensorInfo, tensor: Any, content: bytes | memoryview) -> Buffer:
    if info.dtype in STRING_DTYPES:
        is_packed = content and info.size
        strings = _split_strings(bytes(content), info.size) if is_packed else tensor.string_val
        return _filled(strings_buffer(strings), info.size, b"")
    if not info.size:
        return b""
    if not content:
        values = _typed_values(info, tensor)
        if info.dtype == "float32" and len(values) == info.size:
            return values.tobytes()
        return buffer_of(_filled(values, info.size, 0))
    if len(content) != info.length:
        raise InvalidInput(
            f"it has {len(content)} bytes, expected {info.length} for "
            f"{info.dtype}{list(info.shape)}"
        )
    if info.dtype == "bool":
        return buffer_of(np.frombuffer(content, np.uint8) != 0)
    return memoryview(content) if tensor.float_val else content


def _typed_values(info: TensorInfo, tensor: Any) -> Array:
    kind, dtype = _TYPES[info.dtype], NUMPY_DTYPES[info.dtype]
    values = read_field(info.name, tensor, kind.field, kind.element)
    if values.nbytes % dtype.itemsize:
        raise InvalidInput(f"{kind.field} ends with half of a complex number")
    return values.view(dtype)


def _filled(values: Array, size: int, zero: object) -> Array:
    """TensorFlow's rule: the last value stands for any that are missing, and extras are dropped."""
    if len(values) >= size:
        return values[:size]
    filled = np.empty(size, values.dtype)
    filled[: len(values)] = values
    filled[len(values) :] = values[-1:] if len(values) else zero
    return filled


def _split_strings(content: bytes, count: int) -> list[bytes]:
    """The content is `count` lengths as varints, then all the bytes."""
    head = np.frombuffer(content, np.uint8)[: count * _MAX_LENGTH_VARINT_BYTES]
    varint_ends = np.flatnonzero(head < 0x80)
    if len(varint_ends) >= count:
        start = int(varint_ends[count - 1]) + 1
        # Varints in a row are a packed field, which protobuf reads in one call.
        packed = wire.field_start(_FIELDS["uint64_val"].number, start) + content[:start]
        edges = list(accumulate(wire.parse(TensorProto, packed).uint64_val, initial=start))
        if edges[-1] == len(content):
            return [content[begin:end] for begin, end in pairwise(edges)]
    raise InvalidInput(f"tensor_content does not hold {count} strings")
