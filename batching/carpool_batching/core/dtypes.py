"""The element types of tensors, by name.

Numeric types have numpy's names. `string` is text and `bytes` is binary data; both are held in
object arrays, of `str` and of `bytes`, because numpy's fixed-width strings lose trailing NULs.
"""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from carpool_batching.core.errors import InvalidInput

Array: TypeAlias = npt.NDArray[Any]

STRING_DTYPES = frozenset({"string", "bytes"})
NUMPY_DTYPES: dict[str, np.dtype[Any]] = {
    **{
        name: np.dtype(name)
        for name in (
            *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
            *("float16", "float32", "float64", "complex64", "complex128"),
        )
    },
    "bfloat16": np.dtype(ml_dtypes.bfloat16),
    "string": np.dtype(object),
    "bytes": np.dtype(object),
}
_NUMERIC_NAMES = {dtype: name for name, dtype in NUMPY_DTYPES.items() if name not in STRING_DTYPES}


def as_array(value: npt.ArrayLike) -> Array:
    """Like `np.asarray`, but strings that are not yet in an array keep their trailing NULs."""
    array = np.asarray(value)
    return np.asarray(value, object) if array.dtype.kind in "US" and array is not value else array


def dtype_name(array: Array) -> str:
    """Names the element type of `array`. Strings are `string` if they start with a `str`."""
    if name := _NUMERIC_NAMES.get(array.dtype):
        return name
    kind = array.dtype.kind
    if kind in "UT" or (kind == "O" and array.size and isinstance(array.flat[0], str)):
        return "string"
    if kind in "SO":
        return "bytes"
    raise InvalidInput(f"dtype {array.dtype} is not supported")


def as_strings(name: str, array: Array, dtype: str) -> Array:
    """Returns an object array of `str` (dtype `string`) or `bytes`, converting through UTF-8."""
    items = array.ravel().tolist()
    wanted = str if dtype == "string" else bytes
    kinds = set(map(type, items))
    if kinds <= {wanted} and array.dtype.kind == "O":
        return array
    if stray := [kind for kind in kinds if not issubclass(kind, str | bytes)]:
        raise InvalidInput(f"tensor {name!r} holds {stray[0].__name__}, expected {dtype}")
    converted = np.empty(len(items), object)
    try:
        if wanted is str:
            converted[:] = [x.decode() if isinstance(x, bytes) else str(x) for x in items]
        else:
            converted[:] = [x.encode() if isinstance(x, str) else bytes(x) for x in items]
    except (UnicodeDecodeError, UnicodeEncodeError) as error:
        raise InvalidInput(f"tensor {name!r} is not valid UTF-8 text: {error.reason}") from None
    return converted.reshape(array.shape)
