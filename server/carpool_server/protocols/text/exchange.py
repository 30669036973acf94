"""One request to a text route: its body, its model, its run through the gateway, and its reply."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from carpool_batching import Code, Result, RowLength, SessionError
from carpool_batching.core.layout import TensorInfo
from carpool_batching.wrappers.measuring import MeasuredResult
from carpool_server.backends.text.parameters import CUT_LEFT, RAW
from carpool_server.protocols.common.json_body import dumps, off_loop, parse_object, read_body
from carpool_server.protocols.common.limits import check_decoded_size
from carpool_server.protocols.common.reply_headers import noting
from carpool_server.protocols.text import fields
from carpool_server.protocols.text.catalog import TASKS, TextModel, TextModels
from carpool_server.protocols.text.errors import BadField
from carpool_server.serving.gateway import Gateway, Header
from carpool_server.serving.registry import Unopened
from carpool_server.serving.request_ids import HTTP_HEADER
from carpool_server.transports.errors import for_the_caller

T = TypeVar("T")

Codec: TypeAlias = Callable[["Exchange"], Awaitable[Any]]
"""Gives the reply's JSON."""
ErrorShape: TypeAlias = Callable[[SessionError], web.Response]

# About what a row takes in JSON, besides its numbers.
_BYTES_PER_ROW = 64


class Answer(NamedTuple):
    outputs: Result
    model: TextModel
    """The one that answered, which during a swap or a rollout may not be the one that was found."""
    tokens: int
    truncated: list[int]
    """The places of the texts that were cut."""


class Routes:
    def __init__(self, gateway: Gateway, max_request_bytes: int) -> None:
        self.gateway = gateway
        self.catalog = TextModels(gateway.registry)
        self.max_request_bytes = max_request_bytes

    def handler(self, api: str, codec: Codec, as_response: ErrorShape) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            exchange = Exchange(self, api, request)
            try:
                return await exchange.answer(codec)
            except Exception as error:
                told = for_the_caller(error)
                exchange.count_if_refused(told)
                return as_response(told)

        return handle


class Exchange:
    def __init__(self, routes: Routes, api: str, request: web.Request) -> None:
        self.body: dict[str, Any] = {}
        self.catalog = routes.catalog
        self._routes = routes
        self._api = api
        self._request = request
        self._id = request.headers.get(HTTP_HEADER, "")
        self._model_name = ""
        self._was_submitted = False
        self._headers: dict[str, str] = {}
        self._size = 0

    async def answer(self, codec: Codec) -> web.Response:
        if self._request.method == "POST":
            body = await read_body(self._request)
            self._size = len(body)
            self.body = await off_loop(len(body), parse_object, body)
            del body
        text = await self.off_loop(dumps, await self._once_open(codec))
        return web.Response(body=text, content_type="application/json", headers=self._headers)

    async def _once_open(self, codec: Codec) -> Any:
        """A codec finds its model before it does anything else."""
        awaited = None
        while True:
            try:
                return await codec(self)
            except Unopened as error:
                if error.version is awaited:  # The server is stopping.
                    raise
                awaited = error.version
            await awaited.room.until_open()

    def count_if_refused(self, error: SessionError) -> None:
        if not self._was_submitted:
            gateway = self._routes.gateway
            gateway.count_refusal(self._api, error, self._model_name, request_id=self._id)

    async def off_loop(self, work: Callable[..., T], *arguments: Any) -> T:
        """On a thread, if the request or its outputs are large."""
        return await off_loop(self._size, work, *arguments)

    @property
    def asked_name(self) -> str:
        return fields.optional(self.body, "model", str, "") or self._request.query.get("model", "")

    def model(self, *tasks: str) -> TextModel:
        model = self.catalog.find(self.asked_name, tasks or TASKS)
        self._model_name = model.version.name
        return model

    def check_count(self, model: TextModel, given: Any) -> None:
        """Call it before a list is gone through."""
        most = model.version.settings.batching.max_queued_rows
        if isinstance(given, list) and len(given) > most:
            raise SessionError(
                Code.RESOURCE_EXHAUSTED,
                f"the request has {len(given)} items; the most is {most}, the model's "
                "batching.max_queued_rows",
            )

    async def run(
        self, model: TextModel, columns: Mapping[str, Sequence[str]], raw: bool = False
    ) -> Answer:
        """It follows the body's `prompt_name`, `truncate` and `truncation_direction`."""
        spec, body, rows = model.spec, self.body, len(columns["text"])
        feeds = {name: np.array(texts, object) for name, texts in columns.items()}
        if name := fields.optional(body, "prompt_name", str, ""):
            spec.reader.prompt(name)
            if "prompt_name" in spec.inputs:
                feeds["prompt_name"] = np.full(rows, name, object)
        parameters = {RAW: True} if raw else {}
        if body.get("truncation_direction") is not None:
            direction = fields.choice(body, "truncation_direction", "right", "left")
            parameters[CUT_LEFT] = direction == "left"
        layout = tuple(TensorInfo(name, "string", (rows,)) for name in sorted(feeds))
        size = sum(len(text) for texts in columns.values() for text in texts)
        check_decoded_size(layout, self._routes.max_request_bytes, size)
        if not (may_cut := fields.optional(body, "truncate", bool, True)):
            await asyncio.to_thread(_refuse_long_texts, model, spec.reader.lengths(feeds, {}))
        header = Header(
            self._api,
            model.version.name,
            layout,
            signature=spec.task,
            parameters=tuple(parameters.items()),
        )
        self._was_submitted = True
        buffers = [feeds[tensor.name] for tensor in layout]
        result, version = await self._routes.gateway.run(
            header, buffers, request_id=self._id, note=noting(self._request)
        )
        self._size += sum(map(len, result.buffers)) + _BYTES_PER_ROW * rows
        assert isinstance(result, MeasuredResult)
        model = TextModel.of(version) or model
        if not may_cut:  # Another version may have answered, and take less.
            _refuse_long_texts(model, result.lengths)
        return self._answer(result, model, result.lengths)

    def _answer(self, result: Result, model: TextModel, lengths: Sequence[RowLength]) -> Answer:
        tokens = sum([length.elements for length in lengths])
        truncated = [place for place, length in enumerate(lengths) if length.was_cut]
        self._headers = {"x-compute-tokens": str(tokens)}
        if truncated:
            self._headers["x-truncated-inputs"] = str(len(truncated))
        return Answer(result, model, tokens, truncated)


def _refuse_long_texts(model: TextModel, lengths: Iterable[RowLength]) -> None:
    for place, length in enumerate(lengths):
        if length.was_cut:
            raise BadField(
                "truncate",
                f"is false, and the input at index {place} has more than the model's "
                f"{model.spec.reader.tokenizer.max_tokens} tokens",
            )
