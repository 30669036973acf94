"""`/invocations` and `/ping`."""

from functools import partial

from aiohttp import hdrs, web

from carpool_batching import Code, InvalidInput, SessionError
from carpool_batching.core.layout import Buffer, flatten
from carpool_server.common.names import listed
from carpool_server.protocols.common.arrival import Arrival
from carpool_server.protocols.common.json_body import json_response, off_loop, read_body
from carpool_server.protocols.common.json_templates import Lessons, Meaning, Teaching
from carpool_server.protocols.common.limits import check_decoded_size
from carpool_server.protocols.common.reply_headers import noting
from carpool_server.protocols.mlflow import codec
from carpool_server.protocols.mlflow.question import Invocation, failure
from carpool_server.serving.gateway import Gateway, Header
from carpool_server.serving.health import Health
from carpool_server.serving.registry import Registry
from carpool_server.serving.request_ids import HTTP_HEADER
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Endpoints
from carpool_server.transports.errors import for_the_caller

API = "invocations"


def endpoints(gateway: Gateway, health: Health) -> Endpoints:
    teaching = Teaching()

    async def ping(request: web.Request) -> web.Response:
        if reason := health.why_not_ready():
            return web.Response(status=503, text=f"{health.for_anyone(reason)}\n")
        return web.Response(text="\n")

    async def invocations(request: web.Request) -> web.Response:
        try:
            return await _invoke(gateway, request, teaching.begin(request))
        except Exception as raised:
            status, body = failure(for_the_caller(raised))
            return json_response(body, status)

    paths = ("/invocations", "/models/{model}/invocations")
    routes = [web.get("/ping", ping), *(web.post(path, invocations) for path in paths)]
    return Endpoints(http=routes, probes={"/ping"})


async def _invoke(gateway: Gateway, request: web.Request, lessons: Lessons) -> web.Response:
    request_id = request.headers.get(HTTP_HEADER, "")
    with Arrival(gateway, Header(API, "", ()), request_id) as arrival:
        model = request.match_info.get("model") or _only_model(gateway.registry)
        arrival.names(model, None, "")
        await gateway.registry.opened(model)
        version = gateway.registry.resolve(model, None, "")
        body = await read_body(request)
        kind = request.headers.get(hdrs.CONTENT_TYPE, "")
        decode = partial(_decode, version, kind, request.client_max_size)
        header, buffers = await off_loop(len(body), decode, body)
    question = Invocation(gateway, header)

    def meaning_of(body: bytes) -> Meaning:
        header, buffers = decode(body)
        return Meaning(header.layout, buffers, "", header)

    if not codec.is_csv(kind):
        await lessons.offer(body, question, meaning_of)
    del body
    result, version = await gateway.run(
        header, buffers, request_id=request_id, note=noting(request)
    )
    text = await off_loop(sum(map(len, result.buffers)), question.reply, result, version, b"")
    return web.Response(body=text, content_type="application/json")


def _decode(
    version: ServedVersion, content_type: str, limit: int, body: bytes
) -> tuple[Header, list[Buffer]]:
    layout, buffers = flatten(codec.read_feeds(content_type, body, version))
    check_decoded_size(layout, limit)
    fetches = codec.fetches(version.signature().spec)
    return Header(API, version.name, layout, fetches=fetches), buffers


def _only_model(registry: Registry) -> str:
    """A model that failed to load counts, or its callers would get another's answers."""
    names = sorted(registry.entries)
    if not names:
        raise SessionError(Code.UNAVAILABLE, "no model is served yet")
    if len(names) > 1:
        raise InvalidInput(
            f"the server has the models {listed(names)}; post to /models/NAME/invocations"
        )
    return names[0]
