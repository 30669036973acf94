"""The HTTP port: aiohttp, on a thread of its own."""

import asyncio
import logging
import socket
import ssl
import threading
from collections.abc import Coroutine
from typing import Any

from aiohttp import web
from aiohttp.http import HttpProcessingError

from carpool_server.settings import ServerSettings
from carpool_server.transports.aiohttp.bodies import BODIES, Bodies
from carpool_server.transports.aiohttp.drain import Drain
from carpool_server.transports.aiohttp.guard import demand_certificate, demand_token
from carpool_server.transports.aiohttp.listener import Listener
from carpool_server.transports.calls import Endpoints, Guard
from carpool_server.transports.ports import listen

logger = logging.getLogger(__name__)
# aiohttp logs a malformed request with the line at fault, which may be the one with a token.
logger.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))


class HttpPort:
    def __init__(
        self,
        settings: ServerSettings,
        endpoints: Endpoints,
        *,
        guard: Guard | None,
        tls: ssl.SSLContext | None,
        flag: str,
    ) -> None:
        self._settings = settings
        self._socket = listen(settings.host, settings.http_port, flag)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # Connections inherit it. It ends one whose client has stopped reading its reply.
            patience_ms = round(settings.read_timeout_s * 1e3)
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, patience_ms)
        self._tls = tls
        self.port: int = self._socket.getsockname()[1]
        application = web.Application(client_max_size=settings.max_request_bytes)
        application[BODIES] = Bodies(settings)
        application.add_routes(endpoints.http)
        self._drain = Drain()
        application.on_response_prepare.append(self._drain.on_response_prepare)
        if settings.tls.client_ca:
            application.middlewares.append(demand_certificate(endpoints.probes))
        if guard:
            application.middlewares.append(demand_token(guard, endpoints))
        self._runner = web.AppRunner(
            application,
            access_log=None,
            logger=logger,
            handler_cancellation=True,
            shutdown_timeout=0.1,  # The drain has had the grace by then.
            keepalive_timeout=settings.idle_timeout_s,  # It runs until the headers are complete.
            auto_decompress=False,  # It would inflate on the event loop, even a refused body.
        )
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="carpool-http", daemon=True
        )
        self._thread.start()
        self._wait_for(self._open())

    def stop(self) -> None:
        """Takes no new connections, and waits for requests in progress, up to the grace."""
        if self._thread is not None and (server := self._runner.server):
            grace = self._settings.shutdown_grace_s
            self._wait_for(self._drain.run(server, self._listener, grace))
            self._wait_for(self._runner.cleanup())
            self._wait_for(self._loop.shutdown_default_executor())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        self._socket.close()

    async def _open(self) -> None:
        await self._runner.setup()
        assert self._runner.server is not None
        self._listener = Listener(self._socket, self._runner.server, self._settings, self._tls)

    def _wait_for(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
