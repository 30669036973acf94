"""`/openapi.json`: the REST routes, with each served model's own inputs and outputs."""

import asyncio
from collections.abc import Sequence

from aiohttp import web

from carpool_server.protocols.common.json_body import dumps
from carpool_server.protocols.openapi.document import document
from carpool_server.serving.registry import Registry
from carpool_server.transports.calls import Endpoints

__all__ = ["endpoints"]


def endpoints(registry: Registry, others: Sequence[Endpoints], has_tokens: bool) -> Endpoints:
    """`others` are all the rest that is served."""
    served = Endpoints.union(others)

    async def describe(request: web.Request) -> web.Response:
        body = await asyncio.to_thread(lambda: dumps(document(registry, served, has_tokens)))
        return web.Response(body=body, content_type="application/json")

    return Endpoints(http=[web.get("/openapi.json", describe)])
