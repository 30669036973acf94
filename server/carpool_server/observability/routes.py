"""The HTTP routes for operators."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from carpool_server.observability.health import Health

Handler = Callable[[web.Request], Awaitable[web.Response]]


def operator_routes(health: Health, metrics: CollectorRegistry) -> list[web.RouteDef]:
    return [
        web.get("/metrics", metrics_page(metrics)),
        web.get("/v2/health/live", _probe(health.why_not_live)),
        web.get("/v2/health/ready", _probe(health.why_not_ready)),
    ]


def metrics_page(metrics: CollectorRegistry) -> Handler:
    async def page(request: web.Request) -> web.Response:
        # With hundreds of models this takes long enough to hold up other requests.
        body = await asyncio.to_thread(generate_latest, metrics)
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return page


def _probe(why_not: Callable[[], str | None]) -> Handler:
    async def probe(request: web.Request) -> web.Response:
        reason = why_not()
        return web.Response(status=503, text=f"{reason}\n") if reason else web.Response()

    return probe
