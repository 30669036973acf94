"""The HTTP routes: aiohttp, on a thread of its own."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Coroutine
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from carpool_server.settings import ServerSettings
from carpool_server.transports.aiohttp.bodies import BODIES, Bodies
from carpool_server.transports.aiohttp.drain import Drain
from carpool_server.transports.aiohttp.guard import demand_certificate, demand_token
from carpool_server.transports.aiohttp.listener import Listener
from carpool_server.transports.aiohttp.timing import add_timing, start_timing
from carpool_server.transports.calls import Endpoints, Hooks, Teach

logger = logging.getLogger(__name__)
# aiohttp logs a malformed request with the line at fault, which may be the one with a token.
logger.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))

_A_YEAR = 365 * 86400
# For a request's path, how to teach the transport bodies like its own, if that can learn.
TEACHER = web.AppKey[Callable[[str], Teach | None]]("teacher")


class HttpApp:
    """It either listens itself, or adopts connections from a transport that stands before it.

    That one has done the TLS, and adds the header `certified_by` if a caller has a certificate.
    """

    def __init__(
        self,
        settings: ServerSettings,
        endpoints: Endpoints,
        hooks: Hooks,
        teacher: Callable[[str], Teach | None] = lambda path: None,
        certified_by: str | None = None,
    ) -> None:
        self._settings = settings
        application = web.Application(client_max_size=settings.max_request_bytes)
        application[BODIES], application[TEACHER] = Bodies(settings), teacher
        application.add_routes(endpoints.http)
        self._drain = Drain()
        application.on_response_prepare.append(self._drain.on_response_prepare)
        application.on_response_prepare.append(_echo_request_id)
        application.on_response_prepare.append(add_timing)
        if settings.tls.client_ca:
            application.middlewares.append(demand_certificate(endpoints.probes, certified_by))
        if hooks.guard:
            application.middlewares.append(demand_token(hooks, endpoints))
        application.middlewares.append(start_timing)  # Last, so that no check of a token is timed.
        self._runner = web.AppRunner(
            application,
            access_log=None,
            logger=logger,
            handler_cancellation=True,
            shutdown_timeout=0.1,  # The drain has had the grace by then.
            # It runs until the headers are complete. Adopted connections are closed by their maker.
            keepalive_timeout=_A_YEAR if certified_by else settings.idle_timeout_s,
            auto_decompress=False,  # It would inflate on the event loop, even a refused body.
        )
        self._thread: threading.Thread | None = None
        self._listener: Listener | None = None

    def start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="carpool-http", daemon=True
        )
        self._thread.start()
        self._wait_for(self._runner.setup())

    def listen(self, port: socket.socket, tls: ssl.SSLContext | None) -> None:
        async def begin() -> None:
            self._listener = Listener(port, self._server, self._settings, tls)

        self._wait_for(begin())

    def adopt(self, connection: socket.socket) -> None:
        joining = self._loop.connect_accepted_socket(self._server, connection)
        asyncio.run_coroutine_threadsafe(joining, self._loop)

    def stop(self, grace_seconds: float = 0.0) -> None:
        """If it listens, it first waits for requests in progress, up to the grace."""
        if self._thread is None:
            return
        if self._listener:
            self._wait_for(self._drain.run(self._server, self._listener, grace_seconds))
        self._wait_for(self._runner.cleanup())
        self._wait_for(self._loop.shutdown_default_executor())
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    @property
    def _server(self) -> web.Server:
        assert self._runner.server is not None, "it has started"
        return self._runner.server

    def _wait_for(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()


async def _echo_request_id(request: web.Request, response: web.StreamResponse) -> None:
    # aiohttp cannot send bytes that were not UTF-8.
    if (request_id := request.headers.get("X-Request-Id")) and request_id.isprintable():
        response.headers["X-Request-Id"] = request_id
