"""Reads and edits a protobuf message by field number, without copying it.

A generated parser would copy a model's weights while it holds the GIL, which stalls every
request during a reload. This steps over them.
"""

from collections.abc import Iterator
from typing import NamedTuple

_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


class Field(NamedTuple):
    number: int
    value: memoryview
    encoded: memoryview
    """The whole field, with its tag."""


class Message:
    """Raises `ValueError` if `data` is cut short or is no message."""

    def __init__(self, data: bytes | memoryview) -> None:
        self.fields = list(_read_fields(memoryview(data)))

    def values(self, number: int) -> list[memoryview]:
        return [field.value for field in self.fields if field.number == number]

    def text(self, number: int) -> str:
        return str(b"".join(self.values(number)[-1:]), "utf-8")

    def children(self, number: int) -> list["Message"]:
        return [Message(value) for value in self.values(number)]

    def child(self, *numbers: int) -> "Message | None":
        """Follows a path of fields, if they are all there."""
        if not numbers:
            return self
        children = self.children(numbers[0])
        return children[-1].child(*numbers[1:]) if children else None

    def count_integers(self, number: int) -> int:
        """Counts a repeated integer field, packed or not: each ends in its one byte under 128."""
        return sum(byte < 0x80 for value in self.values(number) for byte in value)

    def without(self, *numbers: int) -> bytes:
        return b"".join(field.encoded for field in self.fields if field.number not in numbers)


def encode(number: int, value: int | str | bytes) -> bytes:
    """Encodes one field. A message is its fields, joined."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    data = value.encode() if isinstance(value, str) else value
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(data)) + data


def _read_fields(data: memoryview) -> Iterator[Field]:
    end = 0
    while end < len(data):
        first = end
        tag, start = _read_varint(data, first)
        number, kind = divmod(tag, 8)
        if number and kind == _VARINT:
            _, end = _read_varint(data, start)
        elif number and kind == _LENGTH_DELIMITED:
            length, start = _read_varint(data, start)
            end = start + length
        elif number and kind in _FIXED_SIZES:
            end = start + _FIXED_SIZES[kind]
        else:
            raise ValueError("it is not a protobuf message")
        if end > len(data):
            raise ValueError(f"it ends at least {end - len(data)} bytes early")
        yield Field(number, data[start:end], data[first:end])


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("it ends in the middle of a number")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
