"""Parses a caller's protobuf message, within bounds on what it may become."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from carpool_batching import InvalidInput
from carpool_protos.wire import LENGTH_DELIMITED, walk
from carpool_protos.wire import field_start as field_start
from carpool_server.protocols.common.limits import LANE_BYTES, LANE_OBJECTS, too_many
from carpool_server.transports.choice import has_compiled_transport
from carpool_server.transports.detour import leave_lane

MessageT = TypeVar("MessageT", bound=Message)

# Parsed, a field of two bytes takes up to 70, and a packed integer of one byte takes up to 16.
MAX_FIELDS = 2**20
MAX_PACKED_INTEGERS = 2**25
# Whatever a message of this size holds is decoded in a few hundredths of a second.
_UNCOUNTED_BYTES = 2**16
_INTEGER_TYPES = {
    getattr(FieldDescriptor, f"TYPE_{name}")
    for name in ("INT32", "INT64", "UINT32", "UINT64", "SINT32", "SINT64", "ENUM", "BOOL")
}
_INTEGERS, _SHAPE = "integers", "shape"


def parse(message_class: type[MessageT], payload: bytes) -> MessageT:
    """Refuses a message of too many parts, and leaves the lane for one of many."""
    try:
        if len(payload) > _UNCOUNTED_BYTES:
            _check_counts(message_class.DESCRIPTOR, payload)
        return message_class.FromString(payload)
    except (DecodeError, ValueError):
        name = message_class.DESCRIPTOR.full_name
        raise InvalidInput(f"the request is not a valid {name} message") from None


def _check_counts(descriptor: Any, payload: bytes) -> None:
    count = _counter(descriptor)
    packed = count(payload, LANE_OBJECTS) if len(payload) <= LANE_BYTES else None
    if packed is None or packed[0] > _UNCOUNTED_BYTES:
        leave_lane()
    if len(payload) <= MAX_FIELDS:
        return
    if packed is None and (packed := count(payload, MAX_FIELDS)) is None:
        raise too_many(MAX_FIELDS, "strings, tensors, dimensions and other fields")
    if packed[1] > MAX_PACKED_INTEGERS:
        raise too_many(MAX_PACKED_INTEGERS, "integers in typed fields; send them as raw bytes")


@cache
def _counter(descriptor: Any) -> Callable[[bytes, int], tuple[int, int] | None]:
    if not has_compiled_transport():
        return partial(count_parts, fields_to_follow(descriptor))
    from carpool_server.transports.compiled import _front

    return _front.PartCounter(fields_to_follow(descriptor))


def count_parts(follow: dict[int, Any], payload: bytes, most_fields: int) -> tuple[int, int] | None:
    """The bytes of packed integers and their number, or `None` past `most_fields`.

    Raises `ValueError` for a message that is malformed.
    """
    size = integers = 0
    unwalked = [(follow, walk(payload, 0, len(payload), groups=True))]
    while unwalked:
        to_follow, fields = unwalked[-1]
        for number, kind, start, end in fields:
            inner = to_follow.get(number) if end > start and kind == LENGTH_DELIMITED else None
            most_fields -= 1 + end - start if inner is _SHAPE else 1
            if most_fields < 0:
                return None
            if inner is _INTEGERS:
                size += end - start
                ends = np.frombuffer(payload, np.uint8, end - start, start) < 0x80
                integers += int(np.count_nonzero(ends))
            elif inner is not None and inner is not _SHAPE:
                unwalked.append((inner, walk(payload, start, end, groups=True)))
                break
        else:
            unwalked.pop()
    return size, integers


@cache
def fields_to_follow(descriptor: Any) -> dict[int, Any]:
    """By number, those that hold more than one thing. No message of ours contains itself."""
    follow: dict[int, Any] = {}
    for field in descriptor.fields:
        if field.message_type:
            follow[field.number] = fields_to_follow(field.message_type)
        elif field.type in _INTEGER_TYPES:
            # Unlike a tensor's elements, each dimension becomes an object.
            follow[field.number] = _SHAPE if field.name == "shape" else _INTEGERS
    return follow
