"""Triton's generate extension: flat JSON in and out, once or as server-sent events."""

import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from aiohttp import web

from carpool_batching import Code, InvalidInput, Result, SessionError, TensorSpec
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.layout import Buffer, TensorInfo, buffer_of
from carpool_server.common import json_arrays
from carpool_server.common.text import bounded_text
from carpool_server.protocols.common.arrival import Arrival
from carpool_server.protocols.common.buffers import arrange
from carpool_server.protocols.common.json_body import dumps, off_loop, parse_object, read_body
from carpool_server.protocols.common.question import named_outputs
from carpool_server.protocols.common.reply_headers import noting
from carpool_server.protocols.kserve.inference import Inference, Target, interpret, target
from carpool_server.protocols.kserve.json_codec import member, parameters_of
from carpool_server.protocols.kserve.outputs import reply_parameters
from carpool_server.serving.answers import answers
from carpool_server.serving.gateway import Gateway, Header
from carpool_server.serving.request_ids import HTTP_HEADER
from carpool_server.serving.sequences import Sequences
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.errors import for_the_caller

_EVENTS = {"Content-Type": "text/event-stream; charset=utf-8", "Cache-Control": "no-cache"}


class GenerateService:
    def __init__(self, gateway: Gateway, sequences: Sequences) -> None:
        self._gateway = gateway
        self._sequences = sequences

    async def once(self, request: web.Request) -> web.StreamResponse:
        async with aclosing(self._replies("v2/generate", request)) as replies:
            reply = await anext(replies, None)
            if reply is None or await anext(replies, None) is not None:
                raise SessionError(
                    Code.INTERNAL,
                    "generate expects the model to produce exactly 1 response; use "
                    "generate_stream for a model that streams its replies",
                )
        return web.Response(body=reply, content_type="application/json")

    async def streamed(self, request: web.Request) -> web.StreamResponse:
        response = web.StreamResponse(headers=_EVENTS)
        async with aclosing(self._replies("v2/generate_stream", request)) as replies:
            reply = await anext(replies, None)  # A failure this early still has a status.
            try:
                await response.prepare(request)
                while reply is not None:
                    await response.write(b"data: %s\n\n" % reply)
                    try:
                        reply = await anext(replies, None)
                    except Exception as error:
                        reply = dumps({"error": bounded_text(for_the_caller(error).message)})
            except ConnectionError:
                pass
        return response

    async def _replies(self, api: str, request: web.Request) -> AsyncGenerator[bytes, None]:
        gateway, info = self._gateway, request.match_info
        to, request_id = target(info["model"], info.get("version", "")), ""
        header_id = request.headers.get(HTTP_HEADER, "")
        with Arrival(gateway, Header(api, "", ()), header_id) as arrival:
            arrival.names(*to)
            body = await read_body(request)
            await gateway.registry.opened(to.model)
            version = gateway.registry.resolve(*to)
            inference, buffers, request_id = await off_loop(
                len(body), decode, api, to, body, version
            )
        results = answers(
            *(gateway, self._sequences, inference.header._replace(streamed=True), buffers),
            *(inference.deadline(math.inf), request_id or header_id),
            lambda name: request.headers.get(name, ""),
            noting(request),
        )
        async with aclosing(results):
            async for result, version in results:
                size = sum(map(len, result.buffers))
                yield await off_loop(size, encode, result, version, request_id)


def decode(
    api: str, to: Target, body: bytes, version: ServedVersion
) -> tuple[Inference, list[Buffer], str]:
    request = parse_object(body)
    nested = parameters_of(request, "the request")
    spec = version.signature(member(nested, "signature", "", "the request")).spec
    inputs = spec.inputs
    # Generated clients send null for what they leave out.
    gaps = {
        n for n, x in inputs.items() if not x.optional and (spec.is_table or "float" in x.dtype)
    }
    gaps -= nested.keys()
    given = {key: value for key, value in request.items() if value is not None or key in gaps}
    given.pop("parameters", None)
    request_id = "" if "id" in inputs else member(request, "id", "", "the request")
    if twice := given.keys() & nested.keys() & inputs.keys():
        raise InvalidInput(f"input {min(twice)!r} is given twice")
    given |= nested
    parameters = {key: value for key, value in given.items() if key not in inputs and key != "id"}
    for key, value in parameters.items():
        if isinstance(value, list | dict):
            raise InvalidInput(
                f"{key[:80]!r} is no input of the model's, and a parameter must be text, a number "
                f"or a boolean; the inputs are {', '.join(map(repr, inputs))}"
            )
    layout, buffers = arrange(
        [_tensor(n, x, given[n], spec.is_table) for n, x in inputs.items() if n in given]
    )
    return interpret(api, to, layout, parameters, ()), buffers, request_id


def _tensor(name: str, spec: TensorSpec, value: Any, in_table: bool) -> tuple[TensorInfo, Buffer]:
    """The last free dimension takes the values, and any other is 1."""
    dtype = "string" if spec.dtype in STRING_DTYPES else spec.dtype
    array = json_arrays.to_array(name, value, dtype, in_table)
    if array.ndim > 1:
        return TensorInfo(name, dtype, array.shape), buffer_of(array)
    sizes = (None,) if spec.shape is None else spec.shape
    shape = [1 if size is None else size for size in sizes]
    if free := [axis for axis, size in enumerate(sizes) if size is None]:
        shape[free[-1]] = array.size // (math.prod(shape) or 1)
    if math.prod(shape) != array.size:
        raise InvalidInput(f"input {name!r} has {array.size} values, which do not fill {spec}")
    return TensorInfo(name, dtype, tuple(shape)), buffer_of(array)


def encode(result: Result, version: ServedVersion, request_id: str) -> bytes:
    reply = reply_parameters(result) | ({"id": request_id} if request_id else {})
    reply |= {"model_name": version.name, "model_version": str(version.number)}
    for tensor, buffer in named_outputs(result):
        array = tensor.view(buffer).reshape(() if tensor.size == 1 else (tensor.size,))
        reply[tensor.name] = json_arrays.array_json(tensor.name, array)
    return dumps(reply)
