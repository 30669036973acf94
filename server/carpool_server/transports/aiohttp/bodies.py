"""Reads HTTP bodies within the limits on their size, their time and their sum."""

import asyncio

from aiohttp import web

from carpool_batching import Code, InvalidInput, SessionError
from carpool_server.settings import ServerSettings

# A connection's own buffers are larger than this, so such bodies are not worth counting.
_UNCOUNTED_BYTES = 16 * 1024


class Bodies:
    """The event loop's thread owns it."""

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings
        self._most = max(settings.max_http_bytes_in_flight, settings.max_request_bytes)
        self._held: dict[asyncio.Task[object], int] = {}
        self._total = 0

    async def read(self, request: web.Request) -> bytes:
        self._check_size(request.content_length or 0)
        try:
            if request.content.is_eof():
                return await self._take(request)
            async with asyncio.timeout(seconds := self._settings.read_timeout_s):
                return await self._take(request)
        except TimeoutError:
            message = f"the body did not arrive within the server's read_timeout_s of {seconds:g}"
            raise SessionError(Code.DEADLINE_EXCEEDED, message) from None
        except web.RequestPayloadError:
            raise InvalidInput("the body is not framed as its headers say") from None

    def hold(self, size: int) -> None:
        """Counts the present request as this large until it has been answered."""
        if size <= _UNCOUNTED_BYTES:
            return
        task = asyncio.current_task()  # aiohttp makes one for each request.
        assert task is not None
        total = self._total - self._held.get(task, 0) + size
        if total > self._most:
            message = (
                f"the server holds {self._most} bytes of requests, its max_http_bytes_in_flight"
            )
            raise SessionError(Code.UNAVAILABLE, message)
        if task not in self._held:
            task.add_done_callback(self._release)
        self._held[task], self._total = size, total

    def _release(self, task: asyncio.Task[object]) -> None:
        self._total -= self._held.pop(task)

    async def _take(self, request: web.Request) -> bytes:
        """Bytes count as they arrive, so a mere promise of a large body keeps nobody out."""
        body = bytearray()
        while chunk := await request.content.readany():
            self._check_size(len(body) + len(chunk))
            self.hold(len(body) + len(chunk))
            body += chunk
        return bytes(body)

    def _check_size(self, size: int) -> None:
        if size > (limit := self._settings.max_request_bytes):
            message = f"the request is larger than the limit of {limit} bytes"
            raise SessionError(Code.RESOURCE_EXHAUSTED, message)


BODIES = web.AppKey("bodies", Bodies)
