"""The HTTP port's socket, which makes room for new connections or turns them away."""

import asyncio
import heapq
import logging
import socket
from typing import Any
from weakref import WeakSet

from aiohttp import web

from carpool_server.transports.descriptors import descriptors_for_a_port

logger = logging.getLogger(__name__)

# On a full port, a connection that has had no request for this long gives way to a new one.
_IDLE_SECONDS = 2.0
# Finding them takes a pass over all connections, so several are noted at a time, and not often.
_IDLE_PER_SEARCH = 256
_SEARCH_SECONDS = 0.1


def is_busy(connection: web.RequestHandler) -> bool:
    """aiohttp has no public way to tell whether a connection is waiting for a request."""
    transport = connection.transport
    return bool(transport and (connection._waiter is None or transport.get_write_buffer_size()))


class CappedListener(socket.socket):
    """Counts connections from `accept`, since aiohttp hears of none until TLS has shaken hands."""

    def __init__(self, listener: socket.socket, most: int, idle_timeout_s: float) -> None:
        super().__init__(fileno=listener.detach())
        self.server: web.Server | None = None
        self._most = most
        self._idle_timeout_s = idle_timeout_s
        self._idlest: list[web.RequestHandler] = []
        self._next_search = 0.0
        self._descriptors = descriptors_for_a_port()
        self._accepted: WeakSet[socket.socket] = WeakSet()  # Some may have closed.
        self._refused = 0
        self._should_pause = False  # It ends asyncio's present round of accepting.

    def has_connections(self) -> bool:
        return any(each.fileno() >= 0 for each in self._accepted)

    def accept(self) -> tuple[socket.socket, Any]:
        if self._should_pause:
            self._should_pause = False
            raise BlockingIOError
        try:
            connection, peer = super().accept()
        except OSError as error:
            # With no descriptor left, asyncio waits for a second. But first it would try once for
            # each place in the backlog, and log and set a timer each time.
            self._should_pause = not isinstance(error, BlockingIOError | ConnectionError)
            raise
        if (limit := self._limit_reached(connection)) and not self._close_an_idle_one():
            connection.close()
            self._refused += 1
            if self._refused.bit_count() == 1:
                logger.warning("The HTTP port has %s; %d refused so far", limit, self._refused)
            raise ConnectionAbortedError  # asyncio takes it for a client that has left.
        self._accepted.add(connection)
        return connection, peer

    def _close_an_idle_one(self) -> bool:
        now = asyncio.get_running_loop().time()
        if self.server and not self._idlest and now >= self._next_search:
            self._next_search = now + _SEARCH_SECONDS
            idle = (each for each in self.server.connections if not is_busy(each))
            self._idlest = heapq.nsmallest(_IDLE_PER_SEARCH, idle, key=self._idle_since)[::-1]
        while self._idlest:
            oldest = self._idlest.pop()
            is_idle = not is_busy(oldest) and now - self._idle_since(oldest) >= _IDLE_SECONDS
            if is_idle and oldest.transport:
                oldest.transport.abort()  # Closing would wait for a TLS peer's goodbye.
                self._should_pause = True  # Its descriptor is freed only after this round.
                return True
        return False

    def _idle_since(self, connection: web.RequestHandler) -> float:
        return connection._next_keepalive_close_time - self._idle_timeout_s

    def _limit_reached(self, connection: socket.socket) -> str:
        # The system gives out the lowest free number, so all below this one are in use.
        if connection.fileno() >= self._descriptors:
            return "all the file descriptors that `ulimit -n` leaves it"
        if len(self._accepted) >= self._most:
            self._accepted = WeakSet(each for each in self._accepted if each.fileno() >= 0)
        return f"its max_connections of {self._most}" if len(self._accepted) >= self._most else ""
