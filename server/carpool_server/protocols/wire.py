"""The little of protobuf's wire format that the hot methods handle themselves."""

from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, Message

from carpool_batching import Code, InvalidInput, SessionError
from carpool_protos.wire import field_start as field_start

MessageT = TypeVar("MessageT", bound=Message)

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5
_FIXED_BYTES = {_FIXED64: 8, _FIXED32: 4}
_MAX_VARINT_BYTES = 10
# Parsed, a field of two bytes takes up to 70, and a packed integer of one byte takes up to 16.
MAX_FIELDS = 2**20
MAX_PACKED_INTEGERS = 2**25
_INTEGER_TYPES = {
    getattr(FieldDescriptor, f"TYPE_{name}")
    for name in ("INT32", "INT64", "UINT32", "UINT64", "SINT32", "SINT64", "ENUM")
}


def parse(message_class: type[MessageT], payload: bytes) -> MessageT:
    try:
        if len(payload) > 2 * MAX_FIELDS:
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
        elif kind in (_FIXED64, _FIXED32):
            start += 8 if kind == _FIXED64 else 4
        else:
            raise ValueError("the message has a group")


def read_varint(payload: bytes, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := payload[position]) & 0x80:
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
    return value | byte << shift, position + 1


def _check_counts(descriptor: Any, payload: bytes) -> None:
    """Walks a message that may be malformed, to refuse what the parser would make too much of."""
    fields = integers = 0
    unwalked = [(descriptor, 0, len(payload))]
    while unwalked:
        descriptor, position, end = unwalked.pop()
        known = dict(descriptor.fields_by_number)
        while position < end:
            if (fields := fields + 1) > MAX_FIELDS:
                raise _too_many(MAX_FIELDS, "strings, tensors and other fields")
            tag, position = _read_any_varint(payload, position)
            if tag & 7 not in (_VARINT, _LENGTH_DELIMITED):
                position += _FIXED_BYTES.get(tag & 7, 0)
                continue
            length, start = _read_any_varint(payload, position)
            position = start if tag & 7 == _VARINT else start + length
            if position > end:
                raise DecodeError
            if position == start or (field := known.get(tag >> 3)) is None:
                continue
            if field.message_type:
                unwalked.append((field.message_type, start, position))
            elif field.type in _INTEGER_TYPES and len(payload) > MAX_PACKED_INTEGERS:
                packed = np.frombuffer(payload, np.uint8, length, start)
                integers += int(np.count_nonzero(packed < 0x80))
    if integers > MAX_PACKED_INTEGERS:
        raise _too_many(MAX_PACKED_INTEGERS, "integers in typed fields; send them as raw bytes")


def _read_any_varint(payload: bytes, position: int) -> tuple[int, int]:
    """Raises `IndexError` at one that is cut short or too long."""
    if (first := payload[position]) < 0x80:
        return first, position + 1
    value, length = read_varint(payload[position : position + _MAX_VARINT_BYTES], 0)
    return value, position + length


def _too_many(limit: int, what: str) -> SessionError:
    return SessionError(Code.RESOURCE_EXHAUSTED, f"the request has more than {limit} {what}")
