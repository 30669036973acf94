"""The routes under `/v2`, but for the server's health, which is among the operators' routes."""

import asyncio
import math
import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, TypeAlias

from aiohttp import hdrs, web

from carpool_batching import Code, Result, SessionError
from carpool_server.common.text import bounded_text
from carpool_server.protocols.common.arrival import Arrival
from carpool_server.protocols.common.json_body import (
    json_response,
    off_loop,
    parse_object,
    read_body,
)
from carpool_server.protocols.common.json_templates import Teaching
from carpool_server.protocols.common.reply_headers import noting
from carpool_server.protocols.common.uploads import upload_spec
from carpool_server.protocols.kserve import describe, json_codec
from carpool_server.protocols.kserve.errors import STATUSES, unsupported
from carpool_server.protocols.kserve.generate import GenerateService
from carpool_server.protocols.kserve.inference import Target, target
from carpool_server.protocols.kserve.json_bundles import JsonQuestion, meaning_of
from carpool_server.protocols.kserve.json_codec import JSON_LENGTH_HEADER, RestInference
from carpool_server.protocols.kserve.repository import Repository
from carpool_server.protocols.kserve.statistics import model_statistics
from carpool_server.serving.answers import answers
from carpool_server.serving.gateway import Gateway, Header
from carpool_server.serving.registry import NotLoaded
from carpool_server.serving.request_ids import HTTP_HEADER
from carpool_server.serving.sequences import Sequences
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.errors import for_the_caller

_Handler: TypeAlias = Callable[[web.Request], Awaitable[web.StreamResponse]]

LOAD = "/v2/repository/models/{model}/load"
UNLOAD = "/v2/repository/models/{model}/unload"

_COMPRESS_FROM_BYTES = 1024
_LEFT_OUT = re.compile("systemsharedmemory|cudasharedmemory|trace/setting|logging")


class RestService:
    def __init__(self, gateway: Gateway, sequences: Sequences, repository: Repository) -> None:
        self._sequences = sequences
        self._generate = GenerateService(gateway, sequences)
        self._gateway = gateway
        self._registry = gateway.registry
        self._repository = repository
        self._teaching = Teaching()

    def routes(self) -> list[web.RouteDef]:
        of_a_model: list[tuple[str, str, _Handler]] = [
            ("POST", "/infer", self._infer),
            ("POST", "/generate", self._generate.once),
            ("POST", "/generate_stream", self._generate.streamed),
            ("GET", "/ready", self._ready),
            ("GET", "/stats", self._statistics),
            ("GET", "/config", partial(self._described, describe.model_config)),
            ("GET", "", partial(self._described, describe.model_metadata)),
        ]
        routes = [
            ("GET", "/v2", _server_metadata),
            ("GET", "/v2/", _server_metadata),
            ("GET", "/v2/models/stats", self._statistics),
            *(
                (method, "/v2/models/{model}" + version + ending, handler)
                for method, ending, handler in of_a_model
                for version in ("", "/versions/{version}")
            ),
            ("POST", "/v2/repository/index", self._index),
            ("POST", LOAD, self._load),
            ("POST", UNLOAD, self._unload),
            ("*", "/v2/{rest:.+}", _no_such_route),
        ]
        return [web.route(method, path, _with_errors(handler)) for method, path, handler in routes]

    async def _infer(self, request: web.Request) -> web.Response:
        to, request_id = _named(request), request.headers.get(HTTP_HEADER, "")
        with Arrival(self._gateway, Header(json_codec.API, "", ()), request_id) as arrival:
            arrival.names(*to)
            decoded = await self._decode(to, request)
        header, deadline = decoded.inference.header, decoded.inference.deadline(math.inf)
        request_id = decoded.id or request_id
        run = partial(self._step, request) if header.step else self._gateway.run
        result, version = await run(header, decoded.buffers, deadline, request_id, noting(request))
        size = sum(map(len, result.buffers))
        pieces = await off_loop(size, json_codec.encode, decoded, result, version)
        body = await off_loop(size, b"".join, pieces)
        response = web.Response(body=body, zlib_executor_size=16 * _COMPRESS_FROM_BYTES)
        response.content_type = "application/json"
        if len(pieces) > 1:
            response.content_type = "application/octet-stream"
            response.headers[JSON_LENGTH_HEADER] = str(len(pieces[0]))
        if len(body) >= _COMPRESS_FROM_BYTES:
            response.enable_compression()
        return response

    async def _step(self, request: web.Request, *asked: Any) -> tuple[Result, ServedVersion]:
        header, buffers, deadline, request_id, note = asked
        results = answers(
            *(self._gateway, self._sequences, header, buffers, deadline, request_id),
            lambda name: request.headers.get(name, ""),
            note,
        )
        async with aclosing(results):
            return await anext(results)

    async def _decode(self, to: Target, request: web.Request) -> RestInference:
        lessons = self._teaching.begin(request)
        body, header = await read_body(request), request.headers.get(JSON_LENGTH_HEADER)
        length = json_codec.json_length(header, body)
        limit = request.client_max_size
        if (entry := self._registry.entries.get(to.model)) and entry.unopened:
            deadline = math.inf
            with suppress(SessionError):  # How to read it may depend on the model.
                plain = await off_loop(len(body), json_codec.decode, to, body, length, limit)
                deadline = plain.inference.deadline(deadline)
            await self._registry.opened(to.model, deadline)
        if header is not None and not length:
            return json_codec.decode_bare(to, body, self._registry.resolve(*to))
        version, kind = None, request.headers.get(hdrs.CONTENT_TYPE, "")
        with suppress(SessionError):  # A fault of the body is told first.
            version = self._registry.resolve(*to)
        if version and header is None and (spec := upload_spec(version, kind, body)):
            return await off_loop(len(body), json_codec.decode_upload, to, kind, body, spec)
        is_table = bool(version and version.backend == "tabular")
        decoded = await off_loop(len(body), json_codec.decode, to, body, length, limit, is_table)
        if header is None and (question := JsonQuestion.of(self._gateway, decoded)):
            await lessons.offer(body, question, partial(meaning_of, to, limit), b"data")
        return decoded

    async def _ready(self, request: web.Request) -> web.Response:
        try:
            self._registry.check_ready(*(to := _named(request)))
        except NotLoaded as error:
            return json_response({"ready": False, "error": bounded_text(error.message)}, 400)
        return json_response({"name": to.model, "ready": True})

    async def _described(self, how: Callable[..., Any], request: web.Request) -> web.Response:
        signature = request.query.get("signature", "")
        await self._registry.opened(_named(request).model)
        return json_response(how(self._registry, _named(request), signature))

    async def _statistics(self, request: web.Request) -> web.Response:
        statistics = await asyncio.to_thread(model_statistics, self._registry, _named(request))
        return json_response(statistics)

    async def _index(self, request: web.Request) -> web.Response:
        only_ready = json_codec.member(await _options(request), "ready", False, "the request")
        return json_response(self._repository.index(only_ready))

    async def _load(self, request: web.Request) -> web.Response:
        options = await _options(request)
        parameters = await asyncio.to_thread(json_codec.parameters_of, options, "the request")
        await asyncio.to_thread(self._repository.load, request.match_info["model"], parameters)
        return web.Response()

    async def _unload(self, request: web.Request) -> web.Response:
        await asyncio.to_thread(self._repository.unload, request.match_info["model"])
        return web.Response()


def _with_errors(handler: _Handler) -> _Handler:
    async def handle(request: web.Request) -> web.StreamResponse:
        try:
            return await handler(request)
        except Exception as raised:
            error = for_the_caller(raised)
            return json_response({"error": bounded_text(error.message)}, STATUSES[error.code].http)

    return handle


async def _server_metadata(request: web.Request) -> web.Response:
    return json_response(describe.server_metadata())


async def _no_such_route(request: web.Request) -> web.Response:
    if extension := _LEFT_OUT.search(request.path):
        raise unsupported(f"Triton's {extension[0]} extension is not supported")
    raise SessionError(
        Code.NOT_FOUND,
        f"there is no {request.method} {request.path[:200]!r}; inference is "
        "POST /v2/models/NAME/infer",
    )


async def _options(request: web.Request) -> dict[str, Any]:
    body = await read_body(request)
    return await off_loop(len(body), parse_object, body) if body else {}


def _named(request: web.Request) -> Target:
    return target(request.match_info.get("model", ""), request.match_info.get("version", ""))
