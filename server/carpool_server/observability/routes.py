"""The HTTP routes for operators."""

import asyncio
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor

from aiohttp import web
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, CollectorRegistry, generate_latest

from carpool_server.observability.page import build_page
from carpool_server.observability.status import Status
from carpool_server.serving.health import Health
from carpool_server.serving.model_metrics import ModelMetrics
from carpool_server.transports.calls import Endpoints

Handler = Callable[[web.Request], Awaitable[web.Response]]

_AS_IT_IS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}
# With hundreds of models a report is too slow for the event loop. The loop's own threads may all be
# decoding large bodies, and that is just when an operator looks.
_threads = ThreadPoolExecutor(2, "carpool-reports")


def operator_endpoints(
    health: Health, metrics: CollectorRegistry, of_models: ModelMetrics, status: Status
) -> Endpoints:
    probes = {
        "/v2/health/live": _probe(health, "live", health.why_not_live),
        "/v2/health/ready": _probe(health, "ready", health.why_not_ready),
    }
    routes = [
        web.get("/", _status_page(health)),
        web.get("/status.json", _status_json(status)),
        web.get("/metrics", metrics_page(metrics, of_models.page)),
        *(web.get(path, probe) for path, probe in probes.items()),
    ]
    return Endpoints(http=routes, probes=probes.keys(), sign_in_pages={"/"})


def metrics_page(metrics: CollectorRegistry, more: Callable[[], bytes] = bytes) -> Handler:
    async def page(request: web.Request) -> web.Response:
        body = await asyncio.wrap_future(_threads.submit(lambda: generate_latest(metrics) + more()))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_PLAIN_0_0_4})

    return page


def _status_page(health: Health) -> Handler:
    html, policy = build_page()
    headers = {**_AS_IT_IS, "Content-Security-Policy": policy}

    async def page(request: web.Request) -> web.Response:
        if _is_a_kserve_probe(request):
            reason = health.why_not_live()
            return web.json_response({"status": reason or "alive"}, status=503 if reason else 200)
        return web.Response(text=html, content_type="text/html", headers=headers)

    return page


def _is_a_kserve_probe(request: web.Request) -> bool:
    """Version 1 of its protocol asks `/` for liveness. Its client is known only by its library."""
    accepted, agent = (request.headers.get(name, "") for name in ("Accept", "User-Agent"))
    return "html" not in accepted and ("json" in accepted or agent.startswith("python-httpx/"))


def _status_json(status: Status) -> Handler:
    async def document(request: web.Request) -> web.Response:
        detailed = set(request.query.getall("details")) if "details" in request.query else None
        text = await asyncio.wrap_future(_threads.submit(status.document, detailed))
        return web.Response(text=text, content_type="application/json", headers=_AS_IT_IS)

    return document


def _probe(health: Health, key: str, why_not: Callable[[], str | None]) -> Handler:
    async def probe(request: web.Request) -> web.Response:
        if reason := why_not():
            return web.Response(status=503, text=f"{health.for_anyone(reason)}\n")
        return web.json_response({key: True})

    return probe
