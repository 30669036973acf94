"""The REST API, which is everything under `/v1/`."""

import re
from collections.abc import Callable
from functools import partial
from time import monotonic
from typing import Any, NamedTuple
from urllib.parse import unquote

from aiohttp import hdrs, web
from google.protobuf.json_format import MessageToDict

from carpool_batching import InvalidInput, Result, SessionError
from carpool_batching.core.layout import Buffer, flatten
from carpool_server.protocols.common.arrival import Arrival
from carpool_server.protocols.common.json_body import dumps, json_response, off_loop, read_body
from carpool_server.protocols.common.json_templates import Meaning, Teaching
from carpool_server.protocols.common.limits import check_decoded_size
from carpool_server.protocols.common.reply_headers import noting
from carpool_server.protocols.common.uploads import upload_feeds, upload_spec
from carpool_server.protocols.tf_serving import describe, json_tensors, messages
from carpool_server.protocols.tf_serving.apis import model_spec, unnamed
from carpool_server.protocols.tf_serving.errors import http_status
from carpool_server.protocols.tf_serving.examples import CLASSIFICATION, REGRESSION, read_examples
from carpool_server.protocols.tf_serving.json_bundles import PredictJsonQuestion
from carpool_server.protocols.tf_serving.shared import ANY_METHOD, Shared
from carpool_server.serving.gateway import Header
from carpool_server.serving.registry import ModelEntry, Unopened
from carpool_server.serving.request_ids import HTTP_HEADER
from carpool_server.transports.errors import for_the_caller

_PATH = re.compile(
    r"/v1/models(?:/(?P<model>[^/:]+?)"
    r"(?:/versions/(?P<version>[0-9]{1,19})|/labels/(?P<label>[^/:]+?))?"
    r"(?:(?::|%3A)(?P<verb>predict|classify|regress)|/(?P<metadata>metadata))?)?",
    re.IGNORECASE | re.ASCII,
)
_ON_EXAMPLES = {
    "classify": (CLASSIFICATION, json_tensors.classified),
    "regress": (REGRESSION, json_tensors.regressed),
}
_CORS_HEADERS = {
    "Access-Control-Allow-Origin": "*",
    "Access-Control-Allow-Methods": "POST, GET",
    "Access-Control-Allow-Headers": "Content-Type",
}


class _Inference(NamedTuple):
    header: Header
    buffers: list[Buffer]
    reply: Callable[[Result], Any]


def rest_routes(shared: Shared) -> list[web.RouteDef]:
    return [web.route("*", "/v1/{path:.*}", _Rest(shared).handle)]


class _Rest:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        self._options = shared.options
        self._registry = shared.gateway.registry
        self._teaching = Teaching()

    async def handle(self, request: web.Request) -> web.Response:
        try:
            response = await self._route(request)
        except Exception as error:
            told = for_the_caller(error)
            response = json_response({"error": told.message}, http_status(told))
        if self._options.allow_cors:
            response.headers.update(_CORS_HEADERS)
        return response

    async def _route(self, request: web.Request) -> web.Response:
        if request.method == "OPTIONS" and self._options.allow_cors:
            return web.Response()
        path = _PATH.fullmatch(request.rel_url.raw_path)
        if not path or request.method != ("POST" if path["verb"] else "GET"):
            error = InvalidInput(f"Malformed request: {request.method} {request.rel_url.raw_path}")
            raise self._shared.failed(unnamed("malformed"), error, submitted=False)
        header = Header(
            (path["verb"] or path["metadata"] or "status").lower(),
            unquote(path["model"] or ""),
            (),
            int(path["version"]) if path["version"] else None,
            unquote(path["label"] or ""),
        )
        if path["verb"]:
            return await self._infer(header, request)
        try:
            if path["metadata"]:
                await self._registry.opened(header.model)
            reply = self._metadata(header) if path["metadata"] else self._status(header)
        except SessionError as error:
            raise self._shared.failed(header, error, submitted=False) from None
        if self._options.metrics:
            self._options.metrics.count(header, "OK")
        return json_response(reply)

    async def _infer(self, header: Header, request: web.Request) -> web.Response:
        started, request_id = monotonic(), request.headers.get(HTTP_HEADER, "")
        lessons = self._teaching.begin(request)
        with self._shared.arrival(header, request_id) as arrival:
            await self._registry.opened(header.model, started + self._options.rest_timeout_s)
            self._shared.resolve(header)  # A body for no model is not worth parsing.
            body = await read_body(request)
            kind = request.headers.get(hdrs.CONTENT_TYPE, "")
            header, buffers, reply = await off_loop(len(body), self._read, arrival, kind, body)
        if header.api == "predict":
            cors = list(_CORS_HEADERS.items()) if self._options.allow_cors else []
            question = PredictJsonQuestion(self._shared, header, reply, cors)
            await lessons.offer(body, question, partial(self._meaning_of, header))
        del body  # It is many times the size of the tensors, and the wait may be long.
        try:
            deadline = started + self._options.rest_timeout_s
            run = self._shared.gateway.run
            result, _ = await run(header, buffers, deadline, request_id, noting(request))
            size = sum(map(len, result.buffers))
            text = await off_loop(size, lambda: dumps(reply(result)))
        except SessionError as error:
            raise self._shared.failed(header, error) from None
        self._shared.succeeded(header, monotonic() - started, result.metadata)
        return web.Response(body=text, content_type="application/json")

    def _read(self, arrival: Arrival, content_type: str, body: bytes) -> _Inference:
        header = arrival.header
        if header.api == "predict" and (
            spec := upload_spec(self._shared.resolve(header), content_type, body)
        ):
            layout, buffers = flatten(upload_feeds(content_type, body, spec))
            by_row = all(x.has_rows for x in (*spec.inputs.values(), *spec.outputs.values()))
            reply = json_tensors.predictions if by_row else json_tensors.named_outputs
            return _Inference(header._replace(layout=layout), buffers, reply)
        given, signature = json_tensors.parse_body(body)
        arrival.header = header = header._replace(signature=signature)
        read = self._read_predict if header.api == "predict" else self._read_examples
        return read(header, given)

    def _meaning_of(self, header: Header, body: bytes) -> Meaning:
        given, signature = json_tensors.parse_body(body)
        header, buffers, reply = self._read_predict(header._replace(signature=signature), given)
        return Meaning(header.layout, buffers, "", (header, reply))

    def _read_predict(self, header: Header, given: dict[str, Any]) -> _Inference:
        version = self._shared.resolve(header)
        self._shared.check_method(version, header.signature, *ANY_METHOD)
        layout, buffers = flatten(json_tensors.read_feeds(given, version, header.signature))
        check_decoded_size(layout, self._options.max_request_bytes)
        reply = json_tensors.predictions if "instances" in given else json_tensors.named_outputs
        return _Inference(header._replace(layout=layout), buffers, reply)

    def _read_examples(self, header: Header, given: dict[str, Any]) -> _Inference:
        method, reply = _ON_EXAMPLES[header.api]
        fetches = self._shared.fetches(self._shared.resolve(header), header.signature, method)
        examples = read_examples(json_tensors.read_input(given), self._options.max_request_bytes)
        header = header._replace(layout=examples.layout, fetches=fetches)
        return _Inference(header, examples.buffers, partial(reply, examples.rows))

    def _metadata(self, header: Header) -> dict[str, Any]:
        version = self._shared.resolve(header)
        spec = messages.ModelSpec(**model_spec(version.name, version.number))
        signatures = _as_json(describe.signature_defs(version))
        return {"model_spec": _as_json(spec), "metadata": {describe.SIGNATURE_DEF: signatures}}

    def _status(self, header: Header) -> dict[str, Any]:
        if not header.model:
            return {"models": [_listed(e) for _, e in sorted(self._registry.entries.items())]}
        number = header.version
        if header.label:
            try:
                number = self._shared.resolve(header).number
            except Unopened:
                self._registry.check_ready(header.model, label=header.label)
                number = self._registry.entry(header.model).labels.get(header.label)
        status = _as_json(describe.model_status(self._registry, header.model, number))
        if self._options.tell_readiness and number is None:
            status |= {"name": header.model, "ready": self._is_ready(header.model)}
        return status

    def _is_ready(self, model: str) -> bool:
        try:
            self._registry.check_ready(model)
        except SessionError:
            return False
        return not self._shared.gateway.draining


def _listed(entry: ModelEntry) -> dict[str, Any]:
    labels = {label: str(number) for label, number in entry.labels.items()}
    return {"name": entry.name, **_as_json(describe.version_statuses(entry)), "labels": labels}


def _as_json(message: Any) -> dict[str, Any]:
    return MessageToDict(
        message, always_print_fields_with_no_presence=True, preserving_proto_field_name=True
    )
