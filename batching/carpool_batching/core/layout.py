"""A request's tensors as a layout plus buffers.

The layout (names, dtypes, shapes) is the same for most requests, so it is checked once and shared.
The buffers are each request's own. Only a merged batch needs to become arrays.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt

from carpool_batching.core.dtypes import (
    NUMPY_DTYPES,
    STRING_DTYPES,
    Array,
    as_array,
    as_strings,
    dtype_name,
)
from carpool_batching.core.errors import InvalidInput

MAX_RANK = 32

# Row-major little-endian bytes as `bytes` or a flat `memoryview`; for strings, a flat object array.
Buffer: TypeAlias = Any


class TensorInfo(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def length(self) -> int:
        """What `len` of this tensor's buffer is: bytes, or elements for strings."""
        if self.dtype in STRING_DTYPES:
            return self.size
        return self.size * NUMPY_DTYPES[self.dtype].itemsize

    def view(self, buffer: Buffer) -> Array:
        """Returns `buffer` as an array, without a copy."""
        if self.dtype in STRING_DTYPES:
            strings: Array = buffer
            return strings.reshape(self.shape)
        return np.ndarray(self.shape, NUMPY_DTYPES[self.dtype], buffer)


# Tensors in the order of their names. A request's buffers are in the same order.
Layout: TypeAlias = tuple[TensorInfo, ...]


def make_layout(tensors: Iterable[TensorInfo]) -> Layout:
    """Sorts tensors that a caller described into a layout, refusing impossible ones."""
    layout = tuple(sorted(tensors))
    previous = None
    for name, _, shape in layout:
        if name == previous:
            raise InvalidInput(f"input {name!r} is given twice")
        if len(shape) > MAX_RANK:
            raise InvalidInput(
                f"input {name!r} has {len(shape)} dimensions; the most is {MAX_RANK}"
            )
        if shape and min(shape) < 0:
            raise InvalidInput(f"input {name!r} has a negative dimension in shape {list(shape)}")
        # An empty tensor has no bytes to bound its other dimensions, which numpy multiplies too.
        if 0 in shape and math.prod(filter(None, shape)) >= 2**40:
            raise InvalidInput(f"input {name!r} has an impossibly large shape {list(shape)}")
        previous = name
    return layout


def with_rows(layout: Layout, rows: int) -> Layout:
    return tuple([TensorInfo(name, dtype, (rows, *shape[1:])) for name, dtype, shape in layout])


def rows_of(buffer: Buffer, rows: int, start: int, stop: int) -> Buffer:
    """Part of a buffer that holds `rows`, without a copy."""
    stride = len(buffer) // rows
    whole = memoryview(buffer) if isinstance(buffer, bytes) else buffer
    return whole[start * stride : stop * stride]


def buffer_of(array: Array) -> Buffer:
    """Returns the buffer of an array; it shares the array's memory if that is contiguous."""
    flat = array.ravel()
    return flat if flat.dtype.kind == "O" else flat.view(np.uint8).data


def flatten(tensors: Mapping[str, npt.ArrayLike]) -> tuple[Layout, list[Buffer]]:
    """Takes arrays apart into a layout and its buffers."""
    layout, buffers = [], []
    for name in sorted(tensors):
        try:
            array = as_array(tensors[name])
            if not array.dtype.isnative:
                array = array.astype(array.dtype.newbyteorder("="))
            dtype = dtype_name(array)
        except (TypeError, ValueError, InvalidInput) as error:
            raise InvalidInput(f"tensor {name!r} is not a usable array: {error}") from None
        if dtype in STRING_DTYPES:
            array = as_strings(name, array, dtype)
        layout.append(TensorInfo(name, dtype, array.shape))
        buffers.append(buffer_of(array))
    return tuple(layout), buffers


def unflatten(layout: Layout, buffers: Sequence[Buffer]) -> dict[str, Array]:
    """Puts a layout and its buffers together as arrays, without a copy."""
    return {info.name: info.view(buffer) for info, buffer in zip(layout, buffers, strict=True)}
