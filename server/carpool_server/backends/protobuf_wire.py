"""Reads and edits a protobuf message by field number, without copying it.

A generated parser would copy a model's weights while it holds the GIL, which stalls every
request during a reload. This steps over them.
"""

from collections.abc import Iterator
from typing import NamedTuple

from carpool_protos.wire import VARINT, field_start, read_varint, varint, walk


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

    def integers(self, number: int) -> list[int]:
        """An int64 field, whether single, repeated or packed."""
        found = []
        for value in self.values(number):
            end = 0
            while end < len(value):
                try:
                    unsigned, end = read_varint(value, end)
                except IndexError:
                    raise ValueError("it ends in the middle of a number") from None
                found.append(unsigned - (unsigned >> 63 << 64))
        return found

    def without(self, *numbers: int) -> bytes:
        return b"".join(field.encoded for field in self.fields if field.number not in numbers)


def encode(number: int, value: int | str | bytes) -> bytes:
    """Encodes one field. A message is its fields, joined."""
    if isinstance(value, int):
        return varint(number << 3 | VARINT) + varint(value)
    data = value.encode() if isinstance(value, str) else value
    return field_start(number, len(data)) + data


def _read_fields(data: memoryview) -> Iterator[Field]:
    first = 0
    for number, _, start, end in walk(data, 0, len(data)):
        yield Field(number, data[start:end], data[first:end])
        first = end
