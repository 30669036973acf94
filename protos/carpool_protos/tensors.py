"""Numpy arrays as `carpool.v1.Tensor` messages, and back."""

from functools import lru_cache
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from carpool_protos.v1.inference_pb2 import DATA_TYPE_BYTES, DATA_TYPE_STRING, DataType, Tensor
from carpool_protos.wire import field_start

# Dtypes by name. Apart from `string` and `bytes`, the names are numpy's.
DTYPE_NUMBERS: dict[str, DataType.ValueType] = {
    name.removeprefix("DATA_TYPE_").lower(): number for name, number in DataType.items() if number
}
DTYPE_NAMES = {number: name for name, number in DTYPE_NUMBERS.items()}

_NUMPY_DTYPES = {
    number: np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    for name, number in DTYPE_NUMBERS.items()
    if number not in (DATA_TYPE_STRING, DATA_TYPE_BYTES)
}
_NUMBERS = {dtype: number for number, dtype in _NUMPY_DTYPES.items()}


def to_tensor(name: str, array: npt.NDArray[Any]) -> Tensor:
    """Raises `ValueError` for an array that holds neither numbers nor strings."""
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if number := _NUMBERS.get(array.dtype):
        return Tensor(name=name, dtype=number, shape=array.shape, data=array.tobytes())
    items = array.ravel().tolist()
    if array.dtype.kind not in "OSUT" or not all(isinstance(x, str | bytes) for x in items):
        raise ValueError(
            f"tensor {name!r} of dtype {array.dtype} holds neither numbers nor strings"
        )
    is_text = all(isinstance(item, str) for item in items)
    try:
        strings = [item.encode() if isinstance(item, str) else item for item in items]
    except UnicodeEncodeError as error:
        raise ValueError(f"tensor {name!r} is not valid UTF-8 text: {error.reason}") from None
    dtype = DATA_TYPE_STRING if is_text else DATA_TYPE_BYTES
    return Tensor(name=name, dtype=dtype, shape=array.shape, strings=strings)


def encode_tensor(field: int, name: str, array: npt.NDArray[Any]) -> tuple[bytes, Any]:
    """`to_tensor` as a field of a message, in two pieces to be joined. Numbers are not copied."""
    if number := _NUMBERS.get(array.dtype):
        start = tensor_start(field, name, number, array.shape, array.nbytes)
        return start, array.ravel().view(np.uint8)
    encoded = to_tensor(name, array).SerializeToString()
    return field_start(field, len(encoded)), encoded


@lru_cache(maxsize=1024)
def tensor_start(
    field: int, name: str, dtype: DataType.ValueType, shape: tuple[int, ...], data_length: int
) -> bytes:
    """All of a message's `Tensor` field that goes before the data."""
    head = Tensor(name=name, dtype=dtype, shape=shape).SerializeToString()
    head += field_start(Tensor.DATA_FIELD_NUMBER, data_length)
    return field_start(field, len(head) + data_length) + head


def from_tensor(tensor: Tensor) -> npt.NDArray[Any]:
    """Returns a writable array. Strings come as an object array of `str` or of `bytes`."""
    shape = tensor.shape[:]
    if (dtype := _NUMPY_DTYPES.get(tensor.dtype)) is not None:
        return np.frombuffer(bytearray(tensor.data), dtype).reshape(shape)
    if tensor.dtype == DATA_TYPE_STRING:
        return np.array([item.decode() for item in tensor.strings], object).reshape(shape)
    if tensor.dtype == DATA_TYPE_BYTES:
        return np.array(list(tensor.strings), object).reshape(shape)
    raise ValueError(f"tensor {tensor.name!r} has unknown dtype {tensor.dtype}")
