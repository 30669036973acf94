"""`/invocations` and `/ping`."""

from functools import partial

from aiohttp import hdrs, web

from carpool_batching import Code, InvalidInput, SessionError
from carpool_batching.core.layout import Buffer, flatten
from carpool_server.common.names import listed
from carpool_server.common.text import bounded_text
from carpool_server.protocols.common.arrival import Arrival
from carpool_server.protocols.common.json_body import dumps, json_response, off_loop, read_body
from carpool_server.protocols.common.limits import check_decoded_size
from carpool_server.protocols.common.reply_headers import noting
from carpool_server.protocols.mlflow import codec
from carpool_server.serving.gateway import Gateway, Header
from carpool_server.serving.health import Health
from carpool_server.serving.registry import Registry
from carpool_server.serving.request_ids import HTTP_HEADER
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Endpoints
from carpool_server.transports.errors import for_the_caller

API = "invocations"
# The HTTP status, and MLflow's name for the error.
_ERRORS = {
    Code.INVALID_ARGUMENT: (400, "BAD_REQUEST"),
    Code.FAILED_PRECONDITION: (400, "BAD_REQUEST"),
    Code.PERMISSION_DENIED: (403, "PERMISSION_DENIED"),
    Code.NOT_FOUND: (404, "RESOURCE_DOES_NOT_EXIST"),
    Code.RESOURCE_EXHAUSTED: (413, "RESOURCE_EXHAUSTED"),
    Code.UNIMPLEMENTED: (501, "NOT_IMPLEMENTED"),
    Code.UNAVAILABLE: (503, "TEMPORARILY_UNAVAILABLE"),
    Code.DEADLINE_EXCEEDED: (504, "DEADLINE_EXCEEDED"),
}


def endpoints(gateway: Gateway, health: Health) -> Endpoints:
    async def ping(request: web.Request) -> web.Response:
        reason = health.why_not_ready()
        return web.Response(status=503 if reason else 200, text=f"{reason or ''}\n")

    async def invocations(request: web.Request) -> web.Response:
        try:
            return await _invoke(gateway, request)
        except Exception as raised:
            error = for_the_caller(raised)
            status, name = _ERRORS.get(error.code, (500, "INTERNAL_ERROR"))
            return json_response(
                {"error_code": name, "message": bounded_text(error.message)}, status
            )

    paths = ("/invocations", "/models/{model}/invocations")
    routes = [web.get("/ping", ping), *(web.post(path, invocations) for path in paths)]
    return Endpoints(http=routes, probes={"/ping"})


async def _invoke(gateway: Gateway, request: web.Request) -> web.Response:
    request_id = request.headers.get(HTTP_HEADER, "")
    with Arrival(gateway, Header(API, "", ()), request_id) as arrival:
        model = request.match_info.get("model") or _only_model(gateway.registry)
        arrival.names(model, None, "")
        await gateway.registry.opened(model)
        version = gateway.registry.resolve(model, None, "")
        body = await read_body(request)
        decode = partial(_decode, version, request.headers.get(hdrs.CONTENT_TYPE, ""))
        header, buffers = await off_loop(len(body), decode, body, request.client_max_size)
    del body
    result, version = await gateway.run(
        header, buffers, request_id=request_id, note=noting(request)
    )
    size, spec = sum(map(len, result.buffers)), version.signature().spec
    text = await off_loop(size, lambda: dumps(codec.predictions(result, spec)))
    return web.Response(body=text, content_type="application/json")


def _decode(
    version: ServedVersion, content_type: str, body: bytes, limit: int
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
