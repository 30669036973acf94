"""Closes the HTTP port so that each request gets a response.

aiohttp would close a connection between two requests, with the next perhaps on its way, and would
stop reading a body that is still arriving. So connections stay open here until a response has told
their caller to close, or until they have had time to send one more request.
"""

import asyncio
import json

from aiohttp import hdrs, web

from carpool_server.transports.aiohttp.listener import Listener, is_busy
from carpool_server.transports.errors import SHUTTING_DOWN

_LINGER_SECONDS = 1.0
_LOOK_AGAIN_SECONDS = 0.005
_BODY = json.dumps({"error": SHUTTING_DOWN.message}).encode()
_TOO_LATE = (
    b"HTTP/1.1 503 Service Unavailable\r\nContent-Type: application/json\r\n"
    b"Connection: close\r\nContent-Length: %d\r\n\r\n%s" % (len(_BODY), _BODY)
)


class Drain:
    """The event loop's thread owns it."""

    def __init__(self) -> None:
        self._has_begun = False

    async def on_response_prepare(self, _: web.Request, response: web.StreamResponse) -> None:
        if self._has_begun:
            response.force_close()
            response.headers[hdrs.CONNECTION] = "close"

    async def run(self, server: web.Server, listener: Listener, grace_seconds: float) -> None:
        loop = asyncio.get_running_loop()
        began = loop.time()
        listener.close()
        self._has_begun = True
        while (waited := loop.time() - began) < grace_seconds and listener.has_connections():
            if waited > _LINGER_SECONDS and not any(map(is_busy, server.connections)):
                break
            await asyncio.sleep(_LOOK_AGAIN_SECONDS)
        await listener.abandon_handshakes()
        for connection in server.connections:
            if connection.transport and connection._current_request is not None:
                connection.transport.write(_TOO_LATE)
            connection.force_close()
