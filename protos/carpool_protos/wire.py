"""Enough of protobuf's wire format to join large fields into a message with one copy."""

from functools import lru_cache

NOT_STARTED_KEY = "carpool-not-started"
"""In the trailing metadata of a call that failed before anything of it ran."""

_LENGTH_DELIMITED = 2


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
    return varint(number << 3 | _LENGTH_DELIMITED) + varint(length)
