"""The HTTP routes for operators."""

import asyncio
from collections.abc import Awaitable, Callable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from carpool_server.observability.health import Health
from carpool_server.observability.page import build_page
from carpool_server.observability.status import Status

Handler = Callable[[web.Request], Awaitable[web.Response]]

_AS_IT_IS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


def operator_routes(
    health: Health, metrics: CollectorRegistry, status: Status
) -> list[web.RouteDef]:
    return [
        web.get("/", _status_page()),
        web.get("/status.json", _status_json(status)),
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


def _status_page() -> Handler:
    html, policy = build_page()
    headers = {**_AS_IT_IS, "Content-Security-Policy": policy}

    async def page(request: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html", headers=headers)

    return page


def _status_json(status: Status) -> Handler:
    async def document(request: web.Request) -> web.Response:
        detailed = set(request.query.getall("details")) if "details" in request.query else None
        text = await asyncio.to_thread(status.document, detailed)
        return web.Response(text=text, content_type="application/json", headers=_AS_IT_IS)

    return document


def _probe(why_not: Callable[[], str | None]) -> Handler:
    async def probe(request: web.Request) -> web.Response:
        reason = why_not()
        return web.Response(status=503, text=f"{reason}\n") if reason else web.Response()

    return probe
