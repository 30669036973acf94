"""What the gateway tells those who follow single requests: the access log and tracing.

Only while somebody follows does a handler run with its caller's headers in `CALLER`. So no protocol
passes them on, and a server that follows nothing does no work for it.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

from aiohttp import web

from carpool_batching import Code, RunMetadata
from carpool_batching.core.task import NodeCall
from carpool_server.serving.request_ids import HTTP_HEADER, RequestId
from carpool_server.transports.calls import Call, Endpoints, Stream, StreamHandler, StreamListener

T = TypeVar("T")
# From a name in lower case to that header or metadata, or an empty text.
HeaderOf: TypeAlias = Callable[[str], str]

TRACE_PARENT, TRACE_STATE = "traceparent", "tracestate"
CALLER = ContextVar[HeaderOf]("caller", default=lambda name: "")


class Ended(NamedTuple):
    """Requests that ended together and alike. It holds no message, since one may quote data."""

    api: str
    model: str
    version: int | None
    code: Code | None
    """`None` for success."""
    started: float
    seconds: float
    run: RunMetadata | None = None
    nodes: Sequence[NodeCall] = ()


class Identities(NamedTuple):
    """Whose they were. Each function gives a value for each of them, until they are answered."""

    ids: Callable[[], Sequence[RequestId]]
    headers: Callable[[str], Sequence[str]]


# Called on any thread. It must neither block nor raise.
Follower: TypeAlias = Callable[[Ended, Identities], None]


def the_caller(request_id: RequestId) -> Identities:
    """Of the handler that is running. Its headers are copied, so they outlast its call."""
    header = CALLER.get()
    kept = {name: [header(name)] for name in (TRACE_PARENT, TRACE_STATE)}
    ids = [request_id or header(HTTP_HEADER)]
    return Identities(lambda: ids, kept.__getitem__)


def knowing_callers(endpoints: Endpoints) -> Endpoints:
    """The same methods and routes, which now set `CALLER`."""
    return replace(
        endpoints,
        hot={path: partial(_unary, handler) for path, handler in endpoints.hot.items()},
        streams={path: partial(_Listener, handler) for path, handler in endpoints.streams.items()},
        http=[_route(route) for route in endpoints.http],
    )


def as_caller(header: HeaderOf, work: Callable[..., T], *arguments: object) -> T:
    before = CALLER.set(header)
    try:
        return work(*arguments)
    finally:
        CALLER.reset(before)


def _unary(handler: Callable[[Call, bytes], T], call: Call, payload: bytes) -> T:
    return as_caller(call.header, handler, call, payload)


def _route(route: web.RouteDef) -> web.RouteDef:
    async def handle(request: web.Request) -> web.StreamResponse:
        headers = request.headers
        CALLER.set(lambda name: headers.get(name, ""))  # Each request has a context of its own.
        return await route.handler(request)

    return web.route(route.method, route.path, handle, **route.kwargs)


class _Listener(StreamListener):
    def __init__(self, handler: StreamHandler, stream: Stream) -> None:
        self._header = stream.header
        self._inner = as_caller(self._header, handler, stream)

    def on_message(self, payload: bytes) -> None:
        as_caller(self._header, self._inner.on_message, payload)

    def on_end(self) -> None:
        as_caller(self._header, self._inner.on_end)

    def on_written(self) -> None:
        as_caller(self._header, self._inner.on_written)

    def on_drain(self) -> None:
        as_caller(self._header, self._inner.on_drain)

    def on_closed(self) -> None:
        self._inner.on_closed()
