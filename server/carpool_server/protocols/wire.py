"""The little of protobuf's wire format that the hot methods handle themselves."""

from collections.abc import Iterator
from typing import TypeVar

from google.protobuf.message import DecodeError, Message

from carpool_batching import InvalidInput
from carpool_protos.wire import field_start as field_start

MessageT = TypeVar("MessageT", bound=Message)

_VARINT, _FIXED64, _LENGTH_DELIMITED, _FIXED32 = 0, 1, 2, 5


def parse(message_class: type[MessageT], payload: bytes) -> MessageT:
    try:
        return message_class.FromString(payload)
    except DecodeError:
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
