"""The HTTP port: aiohttp, on a thread of its own."""

import asyncio
import threading
from collections.abc import Coroutine, Sequence
from typing import Any

from aiohttp import web

from carpool_server.transports.ports import listen


class HttpPort:
    def __init__(
        self,
        host: str,
        port: int,
        routes: Sequence[web.RouteDef],
        *,
        max_request_bytes: int,
        grace_seconds: float,
        flag: str = "--http-port",
    ) -> None:
        self._socket = listen(host, port, flag)
        self.port: int = self._socket.getsockname()[1]
        application = web.Application(client_max_size=max_request_bytes)
        application.add_routes(routes)
        self._runner = web.AppRunner(
            application,
            access_log=None,
            handler_cancellation=True,
            shutdown_timeout=grace_seconds,
            auto_decompress=False,  # It would inflate on the event loop, even a refused body.
        )
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(
            target=self._loop.run_forever, name="carpool-http", daemon=True
        )
        self._thread.start()
        self._wait_for(self._runner.setup())
        self._wait_for(web.SockSite(self._runner, self._socket, backlog=1024).start())

    def stop(self) -> None:
        """Takes no new requests, and waits for those in progress, up to the grace."""
        if self._thread is not None:
            self._wait_for(self._runner.cleanup())
            self._wait_for(self._loop.shutdown_default_executor())
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()
        self._socket.close()

    def _wait_for(self, coroutine: Coroutine[Any, Any, None]) -> None:
        asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
