"""Plain JSON inferences, answered in bundles."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Self

from carpool_batching import Result, SessionError
from carpool_batching.core.layout import Layout
from carpool_server.common.text import bounded_text
from carpool_server.protocols.common.json_body import dumps
from carpool_server.protocols.common.json_templates import (
    JSON,
    MAY_COMPRESS,
    Meaning,
    ReplyForm,
    Slot,
    has_plain_numbers,
)
from carpool_server.protocols.common.question import Question
from carpool_server.protocols.kserve import json_codec
from carpool_server.protocols.kserve.errors import STATUSES
from carpool_server.protocols.kserve.inference import Target
from carpool_server.protocols.kserve.json_codec import RestInference
from carpool_server.protocols.kserve.outputs import reply_layout
from carpool_server.protocols.kserve.tensors import datatype_of
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Callers, Headers, ReplyPart

_ID = (b'"id":"', b'",')


class JsonQuestion(Question):
    http = 200, (JSON, MAY_COMPRESS)

    def __init__(self, gateway: Gateway, request: RestInference) -> None:
        super().__init__(gateway, request.inference.header)
        self._request = request._replace(buffers=[])

    @classmethod
    def of(cls, gateway: Gateway, request: RestInference) -> Self | None:
        is_binary = request.binary_by_default or any(request.binary.values())
        is_alone = request.inference.timeout_seconds or request.inference.header.step
        return None if is_binary or is_alone else cls(gateway, request)

    def shared_reply(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        if self._request.inference.classes or result.parameters:
            return None
        layout = reply_layout(self.header, result.layout, version)
        form = _form(layout, result.names, version.name, version.number)
        return [b"{", _ID, *form.parts(result)] if form else None

    def reply(self, result: Result, version: ServedVersion, request_id: bytes) -> bytes:
        request = self._request._replace(id=request_id.decode())
        return b"".join(json_codec.encode(request, result, version))

    def fail(self, callers: Callers, error: SessionError, has_started: bool, more: Headers) -> None:
        body = dumps({"error": bounded_text(error.message)})
        callers.reply([body], (STATUSES[error.code].http, [JSON, *more]))


def meaning_of(to: Target, limit: int, body: bytes) -> Meaning:
    request = json_codec.decode(to, body, len(body), limit)
    layout, rest = request.inference.header.layout, request._replace(buffers=[], id="")
    return Meaning(layout, request.buffers, request.id, rest)


@lru_cache(maxsize=1024)
def _form(layout: Layout, names: tuple[str, ...], model: str, version: int) -> ReplyForm | None:
    """Without its opening brace."""
    if not all(map(has_plain_numbers, layout)):
        return None
    places = {tensor.name: index for index, tensor in enumerate(layout)}
    outputs = [
        {
            "name": name,
            "datatype": datatype_of(name, (tensor := layout[places[name]]).dtype),
            "shape": tensor.shape,
            "data": Slot(places[name], tensor, [tensor.size]),
        }
        for name in names
    ]
    reply = {"model_name": model, "model_version": str(version), "outputs": outputs}
    return ReplyForm(reply, skip=1)
