"""Keeps a large request's raw tensors from protobuf's parser, which copies them with the GIL held.

Each is swapped for a random ticket before the parse, and lent afterwards as a view of the request.
So the parser still says what the message means, such as which of two equal fields counts.
"""

import contextlib
import os
from collections.abc import Callable
from typing import TypeAlias

from google.protobuf.message import DecodeError

from carpool_protos.wire import LENGTH_DELIMITED, field_start, walk
from carpool_server.protocols.common import wire
from carpool_server.protocols.common.limits import LANE_BYTES
from carpool_server.transports.detour import leave_lane

# From what the parsed message has in a field of raw data, to what the caller sent there.
Redeem: TypeAlias = Callable[[bytes], bytes | memoryview]

_TICKET_BYTES = 16
_LEAST_LENT_BYTES = 2**12
# A view keeps the whole request, of which queues count only the tensors.
_MOST_OTHER_BYTES = 2**14


def as_it_is(data: bytes) -> bytes:
    return data


def parse(
    message_class: type[wire.MessageT], payload: bytes, path: tuple[int, ...]
) -> tuple[wire.MessageT, Redeem]:
    """`path` is the field numbers that lead to raw data."""
    if len(payload) > LANE_BYTES:
        leave_lane()
        hollower = _Hollower()
        with contextlib.suppress(ValueError, DecodeError):  # The whole parse names the fault.
            message = message_class.FromString(hollower.hollow(memoryview(payload), path))
            kept, views = message.SerializeToString(), hollower.views
            if all(ticket in kept for ticket in views):
                return message, lambda data: views.get(data, data)
    return wire.parse(message_class, payload), as_it_is


class _Hollower:
    def __init__(self) -> None:
        self.views: dict[bytes, memoryview] = {}
        self._other_bytes = 0

    def hollow(self, message: memoryview, path: tuple[int, ...]) -> bytes:
        """Raises `ValueError` as soon as what remains is not small."""
        pieces: list[bytes | memoryview] = []
        position = 0
        for number, kind, start, end in walk(message, 0, len(message)):
            if number != path[0] or kind != LENGTH_DELIMITED or end - start < _LEAST_LENT_BYTES:
                pieces.append(message[position:end])
                self._other_bytes += end - position
            elif len(path) > 1:
                inner = self.hollow(message[start:end], path[1:])
                pieces += (field_start(number, len(inner)), inner)
            else:
                self.views[ticket := os.urandom(_TICKET_BYTES)] = message[start:end]
                pieces += (field_start(number, _TICKET_BYTES), ticket)
                self._other_bytes += _TICKET_BYTES
            if self._other_bytes > _MOST_OTHER_BYTES:
                raise ValueError
            position = end
        return b"".join(pieces)
