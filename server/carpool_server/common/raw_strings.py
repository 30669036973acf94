"""Strings as Triton has them in messages and files: each after its length in four bytes."""

import struct
import sys
from collections.abc import Sequence
from itertools import chain

_LENGTH = struct.Struct("<I")


def pack_strings(strings: Sequence[bytes]) -> bytes:
    lengths = map(_LENGTH.pack, map(len, strings))
    return b"".join(chain.from_iterable(zip(lengths, strings, strict=True)))


def unpack_strings(data: bytes, most: int = sys.maxsize) -> tuple[list[bytes], int]:
    """The first of them, and where those end. That is past the data's end if it is cut short."""
    strings, end, size = list[bytes](), 0, len(data)
    for _ in range(most):
        if (start := end + _LENGTH.size) > size:
            return strings, end if end >= size else start
        end = start + _LENGTH.unpack_from(data, end)[0]
        strings.append(data[start:end])
    return strings, end
