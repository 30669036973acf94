"""What every protocol does with the tensors of a request once it has read them."""

from collections.abc import Iterable, Sequence

import numpy as np

from carpool_batching import InvalidInput
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.layout import Buffer, Layout, TensorInfo, make_layout


def arrange(tensors: Sequence[tuple[TensorInfo, Buffer]]) -> tuple[Layout, list[Buffer]]:
    """Puts tensors in the order of a layout, and checks each one's data against its shape."""
    layout = make_layout([tensor for tensor, _ in tensors])
    by_name = {tensor.name: buffer for tensor, buffer in tensors}
    buffers = [by_name[tensor.name] for tensor in layout]
    for tensor, buffer in zip(layout, buffers, strict=True):
        if len(buffer) != tensor.length:
            unit = "strings" if tensor.dtype in STRING_DTYPES else "bytes"
            raise InvalidInput(
                f"input {tensor.name!r} has {len(buffer)} {unit}, expected {tensor.length} for "
                f"{tensor.dtype}{list(tensor.shape)}"
            )
    return layout, buffers


def strings_buffer(items: Iterable[bytes | str]) -> Buffer:
    return np.fromiter(items, object)


def encoded_strings(buffer: Buffer) -> list[bytes]:
    """The elements of a `string` or `bytes` tensor, as they go on the wire."""
    return [x.encode(errors="replace") if isinstance(x, str) else x for x in buffer.tolist()]
