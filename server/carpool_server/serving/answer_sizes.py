"""How large an answer will be, so that room can be kept for it before its request runs."""

import math
from collections.abc import Iterable

from carpool_batching import SessionSpec
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES
from carpool_server.serving.served import ServedVersion

# For an answer whose size is not declared, until some have been seen.
GUESSED_BYTES = 2 * 2**20


def declared_bytes(spec: SessionSpec, fetches: Iterable[str], rows: int) -> int | None:
    """`None` if an output has strings, or a free dimension other than its first."""
    size = 0
    for output in map(spec.outputs.get, fetches):
        if output is None or output.shape is None or output.dtype in STRING_DTYPES:
            return None
        if None in output.shape[1:]:
            return None
        elements = math.prod(rows if each is None else each for each in output.shape)
        size += elements * NUMPY_DTYPES[output.dtype].itemsize
    return size


def largest_for_one_row(versions: Iterable[ServedVersion]) -> int:
    specs = (signature.spec for version in versions for signature in version.signatures.values())
    sizes = (declared_bytes(spec, spec.outputs, 1) for spec in specs)
    return max((GUESSED_BYTES if size is None else size for size in sizes), default=0)
