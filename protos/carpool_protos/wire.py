"""Protobuf's wire format, for messages so large that a generated class's copy of them hurts."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Protocol

NOT_STARTED_KEY = "carpool-not-started"
"""In the trailing metadata of a call that failed before anything of it ran."""

VARINT, LENGTH_DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_GROUP_MARKS = (3, 4)
_MAX_VARINT_BYTES = 10


class Bytes(Protocol):
    def __getitem__(self, position: int, /) -> int: ...


def varint(value: int) -> bytes:
    encoded = bytearray()
    while value > 0x7F:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


@lru_cache(maxsize=1024)
def field_start(number: int, length: int) -> bytes:
    """What goes before the `length` bytes of a string, bytes or message field."""
    return varint(number << 3 | LENGTH_DELIMITED) + varint(length)


def read_varint(data: Bytes, position: int) -> tuple[int, int]:
    """Its value and its end. Raises `IndexError` at one that is cut short or too long."""
    value = shift = 0
    while (byte := data[position]) & 0x80:
        value |= (byte & 0x7F) << shift
        position, shift = position + 1, shift + 7
        if shift == 7 * _MAX_VARINT_BYTES:
            raise IndexError
    return value | byte << shift, position + 1


def walk(
    data: Bytes, position: int, end: int, *, groups: bool = False
) -> Iterator[tuple[int, int, int, int]]:
    """Each field's number and kind, and the start and end of its value. The next begins there.

    Raises `ValueError` for damage. A group counts as damage unless `groups`: its marks are then
    empty fields. A refusal may wait for a million turns, so a short field costs no call.
    """
    try:
        while position < end:
            tag, start = data[position], position + 1
            if tag >= 0x80:
                tag, start = read_varint(data, position)
            if tag < 8 and not groups:
                raise ValueError("it is not a protobuf message")
            if (kind := tag & 7) in (LENGTH_DELIMITED, VARINT):
                value, position = data[start], start + 1
                if value >= 0x80:
                    value, position = read_varint(data, start)
                if kind == LENGTH_DELIMITED:
                    start, position = position, position + value
            elif kind in _FIXED_BYTES or (groups and kind in _GROUP_MARKS):
                position = start + _FIXED_BYTES.get(kind, 0)
            else:
                raise ValueError("it is not a protobuf message")
            if position > end:
                raise ValueError(f"it ends at least {position - end} bytes early")
            yield tag >> 3, kind, start, position
    except IndexError:
        raise ValueError("it ends in the middle of a number") from None


def delimited_fields(data: Bytes, start: int, end: int) -> Iterator[tuple[int, int, int]]:
    """The number, start and end of each string, bytes or message field."""
    for number, kind, first, last in walk(data, start, end):
        if kind == LENGTH_DELIMITED:
            yield number, first, last
