"""Accepts the HTTP port's connections, and makes room for them or turns them away.

asyncio's own server cannot: aiohttp hears of no connection until TLS has shaken hands, and with no
descriptor left asyncio logs and sets a timer once for each place in the backlog.
"""

import asyncio
import contextlib
import heapq
import logging
import socket
import ssl
from weakref import WeakSet

from aiohttp import web

from carpool_server.settings import ServerSettings
from carpool_server.transports.descriptors import descriptors_for_a_port
from carpool_server.transports.ports import BACKLOG

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 1.0
# On a full port, a connection that has had no request for this long gives way to a new one.
_IDLE_SECONDS = 2.0
# Finding them takes a pass over all connections, so several are noted at a time, and not often.
_IDLE_PER_SEARCH = 256
_SEARCH_SECONDS = 0.1


def is_busy(connection: web.RequestHandler) -> bool:
    """aiohttp has no public way to tell whether a connection is waiting for a request."""
    transport = connection.transport
    return bool(transport and (connection._waiter is None or transport.get_write_buffer_size()))


class Listener:
    """The event loop's thread owns it."""

    def __init__(
        self,
        port: socket.socket,
        server: web.Server,
        settings: ServerSettings,
        tls: ssl.SSLContext | None,
    ) -> None:
        self._port, self._server, self._settings, self._tls = port, server, settings, tls
        self._loop = asyncio.get_running_loop()
        self._descriptors = descriptors_for_a_port()
        self._accepted: WeakSet[socket.socket] = WeakSet()  # Some may have closed.
        self._handshakes: set[asyncio.Task[object]] = set()
        self._idlest: list[web.RequestHandler] = []
        self._next_search = 0.0
        self._refused = 0
        port.setblocking(False)
        self._listen()

    def has_connections(self) -> bool:
        return any(each.fileno() >= 0 for each in self._accepted)

    def close(self) -> None:
        """First takes in the connections that wait to be accepted, which closing would reset."""
        self._loop.remove_reader(self._port)
        waiting: list[socket.socket] = []
        with contextlib.suppress(OSError):
            while len(waiting) <= BACKLOG:
                waiting.append(self._port.accept()[0])
        self._port.close()
        for connection in waiting:
            self._serve(connection)

    async def abandon_handshakes(self) -> None:
        await asyncio.sleep(0)  # A task that never began would leave its socket open.
        for task in self._handshakes:
            task.cancel()
        await asyncio.gather(*self._handshakes, return_exceptions=True)

    def _listen(self) -> None:
        if self._port.fileno() >= 0:
            self._loop.add_reader(self._port, self._accept_some)

    def _accept_some(self) -> None:
        for _ in range(BACKLOG):
            try:
                connection = self._port.accept()[0]
            except (BlockingIOError, ConnectionError):
                return
            except OSError as error:
                if not self._close_an_idle_one():
                    logger.error("The HTTP port cannot take connections: %s", error.strerror)
                    self._loop.remove_reader(self._port)
                    self._loop.call_later(_RETRY_SECONDS, self._listen)
                return
            limit = self._limit_reached(connection)
            if not limit or self._close_an_idle_one():
                self._serve(connection)
            else:
                self._refuse(connection, limit)
            if limit:
                return  # Descriptors are freed, and other callers served, between rounds.

    def _serve(self, connection: socket.socket) -> None:
        self._accepted.add(connection)
        joining = self._loop.connect_accepted_socket(self._server, connection, ssl=self._tls)
        self._handshakes.add(task := self._loop.create_task(joining))
        task.add_done_callback(self._forget_handshake)

    def _forget_handshake(self, task: asyncio.Task[object]) -> None:
        self._handshakes.discard(task)
        if not task.cancelled() and (error := task.exception()):
            logger.debug("An HTTP connection failed to open: %r", error)

    def _refuse(self, connection: socket.socket, limit: str) -> None:
        connection.close()
        self._refused += 1
        if self._refused.bit_count() == 1:
            logger.warning("The HTTP port has %s; %d refused so far", limit, self._refused)

    def _limit_reached(self, connection: socket.socket) -> str:
        # The system gives out the lowest free number, so all below this one are in use.
        if connection.fileno() >= self._descriptors:
            return "all the file descriptors that `ulimit -n` leaves it"
        most = self._settings.max_connections
        if len(self._accepted) >= most:
            self._accepted = WeakSet(each for each in self._accepted if each.fileno() >= 0)
        return f"its max_connections of {most}" if len(self._accepted) >= most else ""

    def _close_an_idle_one(self) -> bool:
        now = self._loop.time()
        if not self._idlest and now >= self._next_search:
            self._next_search = now + _SEARCH_SECONDS
            idle = (each for each in self._server.connections if not is_busy(each))
            self._idlest = heapq.nsmallest(_IDLE_PER_SEARCH, idle, key=self._idle_since)[::-1]
        while self._idlest:
            oldest = self._idlest.pop()
            is_idle = not is_busy(oldest) and now - self._idle_since(oldest) >= _IDLE_SECONDS
            if is_idle and oldest.transport:
                oldest.transport.abort()  # Closing would wait for a TLS peer's goodbye.
                return True
        return False

    def _idle_since(self, connection: web.RequestHandler) -> float:
        return connection._next_keepalive_close_time - self._settings.idle_timeout_s
