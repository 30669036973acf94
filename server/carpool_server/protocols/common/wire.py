"""The little of protobuf's wire format that the hot methods handle themselves."""

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from carpool_batching import InvalidInput
from carpool_protos.wire import field_start as field_start
from carpool_server.protocols.common.limits import LANE_BYTES, LANE_OBJECTS, too_many
from carpool_server.transports.detour import leave_lane

MessageT = TypeVar("MessageT", bound=Message)

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIXED_BYTES = {_FIXED64: 8, _FIXED32: 4}
_MAX_VARINT_BYTES = 10
# Parsed, a field of two bytes takes up to 70, and a packed integer of one byte takes up to 16.
MAX_FIELDS = 2**20
MAX_PACKED_INTEGERS = 2**25
# Whatever a message of this size holds is decoded in a few hundredths of a second.
_UNCOUNTED_BYTES = 2**16
_INTEGER_TYPES = {
    getattr(FieldDescriptor, f"TYPE_{name}")
    for name in ("INT32", "INT64", "UINT32", "UINT64", "SINT32", "SINT64", "ENUM", "BOOL")
}
_INTEGERS, _SHAPE = object(), object()


def parse(message_class: type[MessageT], payload: bytes) -> MessageT:
    """Refuses a message of too many parts, and leaves the lane for one of many."""
    try:
        if len(payload) > _UNCOUNTED_BYTES:
            _check_counts(message_class.DESCRIPTOR, payload)
        return message_class.FromString(payload)
    except (DecodeError, IndexError):
        name = message_class.DESCRIPTOR.full_name
        raise InvalidInput(f"the request is not a valid {name} message") from None


def delimited_fields(payload: bytes, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each string, bytes or message field of a valid message.

    Raises `ValueError` at a group, which none of our protocols has.
    """
    while start < end:
        tag, start = read_varint(payload, start)
        kind = tag & 7
        if kind == _LENGTH_DELIMITED:
            length, start = read_varint(payload, start)
            yield tag >> 3, start, start + length
            start += length
        elif kind == _VARINT:
            _, start = read_varint(payload, start)
        elif kind in _FIXED_BYTES:
            start += _FIXED_BYTES[kind]
        else:
            raise ValueError("the message has a group")


def read_varint(payload: bytes, position: int) -> tuple[int, int]:
    """Its value and its end. Raises `IndexError` at one that is cut short or too long."""
    value = shift = 0
    while (byte := payload[position]) & 0x80:
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if shift == 7 * _MAX_VARINT_BYTES:
            raise IndexError
    return value | byte << shift, position + 1


def _check_counts(descriptor: Any, payload: bytes) -> None:
    packed = _packed_integers(descriptor, payload, LANE_OBJECTS)
    if packed is None or sum(map(len, packed)) > _UNCOUNTED_BYTES or len(payload) > LANE_BYTES:
        leave_lane()
    if len(payload) <= MAX_FIELDS:
        return
    if packed is None and (packed := _packed_integers(descriptor, payload, MAX_FIELDS)) is None:
        raise too_many(MAX_FIELDS, "strings, tensors, dimensions and other fields")
    if sum(map(len, packed)) > MAX_PACKED_INTEGERS:
        ends = (np.frombuffer(payload, np.uint8, len(span), span.start) < 0x80 for span in packed)
        if sum(map(np.count_nonzero, ends)) > MAX_PACKED_INTEGERS:
            raise too_many(MAX_PACKED_INTEGERS, "integers in typed fields; send them as raw bytes")


def _packed_integers(descriptor: Any, payload: bytes, most_fields: int) -> list[range] | None:
    """Where they are in a message that may be malformed, or `None` past `most_fields`.

    A refusal waits for a million turns of this loop, so it makes no call for a short field.
    """
    packed = []
    unwalked = [(_fields_to_follow(descriptor), 0, len(payload))]
    while unwalked:
        to_follow, position, end = unwalked.pop()
        while position < end:
            tag, position = payload[position], position + 1
            if tag >= 0x80:
                tag, position = read_varint(payload, position - 1)
            if (kind := tag & 7) in (_LENGTH_DELIMITED, _VARINT):
                length, start = payload[position], position + 1
                if length >= 0x80:
                    length, start = read_varint(payload, position)
                position = start if kind == _VARINT else start + length
                if position > end:
                    raise DecodeError
                if position > start and (inner := to_follow.get(tag >> 3)) is not None:
                    if inner is _INTEGERS:
                        packed.append(range(start, position))
                    elif inner is _SHAPE:
                        most_fields -= length
                    else:
                        unwalked.append((to_follow, position, end))
                        to_follow, position, end = inner, start, position
            else:
                position += _FIXED_BYTES.get(kind, 0)
            if (most_fields := most_fields - 1) < 0:
                return None
    return packed


@cache
def _fields_to_follow(descriptor: Any) -> dict[int, Any]:
    """By number, those that hold more than one thing. No message of ours contains itself."""
    follow: dict[int, Any] = {}
    for field in descriptor.fields:
        if field.message_type:
            follow[field.number] = _fields_to_follow(field.message_type)
        elif field.type in _INTEGER_TYPES:
            # Unlike a tensor's elements, each dimension becomes an object.
            follow[field.number] = _SHAPE if field.name == "shape" else _INTEGERS
    return follow
