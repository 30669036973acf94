"""The `Server-Timing` header, which browsers and proxies show beside a request."""

from collections.abc import Mapping
from time import monotonic
from typing import NamedTuple

from aiohttp import hdrs, web
from aiohttp.typedefs import Handler

from carpool_server.transports.calls import Headers


class Noted(NamedTuple):
    """What a handler has learned for its reply."""

    headers: Headers = ()
    stages: Mapping[str, float] = {}
    """In seconds."""

    def after(self, seconds: float) -> Headers:
        stages = "".join([f"{name};dur={1e3 * each:.3f}, " for name, each in self.stages.items()])
        return [*self.headers, ("Server-Timing", f"{stages}total;dur={1e3 * seconds:.3f}")]


NOTED = web.RequestKey("noted", Noted)
_BEGAN = web.RequestKey("began", float)


@web.middleware
async def start_timing(request: web.Request, handler: Handler) -> web.StreamResponse:
    if request.method == hdrs.METH_POST:
        request[_BEGAN] = monotonic()
    return await handler(request)


async def add_timing(request: web.Request, response: web.StreamResponse) -> None:
    if (began := request.get(_BEGAN)) is not None:
        response.headers.extend(request.get(NOTED, Noted()).after(monotonic() - began))
