"""Bounds on what a request may become once decoded, the same for every protocol."""

from collections.abc import Sized

from carpool_batching import Code, SessionError
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.layout import Layout
from carpool_protos.v1.inference_pb2 import LIMIT_NAMES_PER_REQUEST
from carpool_server.transports.detour import leave_lane

# About what a string costs in memory beyond its contents.
STRING_OVERHEAD_BYTES = 64
# More strings or fields than this, or more bytes to copy, take too long to decode on the lane.
LANE_OBJECTS = 2**12
LANE_BYTES = 2**24


def too_many(limit: int, what: str) -> SessionError:
    return SessionError(Code.RESOURCE_EXHAUSTED, f"the request has more than {limit} {what}")


def check_names(what: str, names: Sized) -> None:
    """Two bytes on the wire can become an object each, so call it before any is made."""
    if len(names) > LIMIT_NAMES_PER_REQUEST:
        message = f"the request has {len(names)} {what}; the most is {LIMIT_NAMES_PER_REQUEST}"
        raise SessionError(Code.RESOURCE_EXHAUSTED, message)


def check_decoded_size(layout: Layout, max_bytes: int, string_bytes: int = 0) -> None:
    """Call it before making tensors that can be far larger than the message that gives them.

    It leaves the lane if they will take long to make.
    """
    size, strings = string_bytes, 0
    for tensor in layout:
        if tensor.dtype in STRING_DTYPES:
            strings += tensor.size
        else:
            size += tensor.length
    size += strings * STRING_OVERHEAD_BYTES
    if size > max_bytes:
        name, dtype, shape = max(layout, key=lambda tensor: tensor.length)
        raise SessionError(
            Code.RESOURCE_EXHAUSTED,
            f"input {name!r} is {dtype}{list(shape)}, which makes the decoded request {size} "
            f"bytes, past the limit of {max_bytes} bytes",
        )
    if strings > LANE_OBJECTS or size > LANE_BYTES:
        leave_lane()
