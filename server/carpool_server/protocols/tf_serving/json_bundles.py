"""REST `predict` requests, answered in bundles."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from carpool_batching import Code, Result, RunMetadata, SessionError
from carpool_batching.core.layout import Layout
from carpool_server.protocols.common.json_body import dumps
from carpool_server.protocols.common.json_templates import JSON, ReplyForm, Slot, has_plain_numbers
from carpool_server.protocols.common.question import Question
from carpool_server.protocols.tf_serving import json_tensors
from carpool_server.protocols.tf_serving.errors import http_status, in_tf_terms
from carpool_server.protocols.tf_serving.shared import Shared
from carpool_server.serving.gateway import Header
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Callers, Headers, ReplyPart


class PredictJsonQuestion(Question):
    def __init__(
        self, shared: Shared, header: Header, reply: Callable[[Result], Any], headers: Headers
    ) -> None:
        super().__init__(shared.gateway, header)
        self._shared = shared
        self._reply = reply
        self._headers = [JSON, *headers]
        self.http = 200, self._headers

    def late(self) -> tuple[float, int, bytes]:
        expired = SessionError(Code.DEADLINE_EXCEEDED, "the deadline passed")
        told = in_tf_terms(expired, self.header, self.gateway.registry, submitted=True)
        return (
            self._shared.options.rest_timeout_s,
            http_status(told),
            dumps({"error": told.message}),
        )

    def shared_reply(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        form = _form(result.layout, result.names, self._reply is json_tensors.predictions)
        return form.parts(result) if form else None

    def reply(self, result: Result, version: ServedVersion, request_id: bytes) -> bytes:
        return dumps(self._reply(result))

    def fail(self, callers: Callers, error: SessionError, has_started: bool, more: Headers) -> None:
        if count := len(callers):
            told = self._shared.failed(self.header, error, count=count)
            headers = [*self._headers, *more]
            callers.reply([dumps({"error": told.message})], (http_status(told), headers))

    def succeeded(self, seconds: float, run: RunMetadata, count: int) -> None:
        self._shared.succeeded(self.header, seconds, run, count)


@lru_cache(maxsize=1024)
def _form(layout: Layout, names: tuple[str, ...], by_row: bool) -> ReplyForm | None:
    if not all(map(has_plain_numbers, layout)) or (by_row and not all(t.shape for t in layout)):
        return None
    places = {tensor.name: (index, tensor) for index, tensor in enumerate(layout)}
    key = "predictions" if by_row else "outputs"
    if len(layout) == 1:
        return ReplyForm({key: Slot(0, layout[0], layout[0].shape)})
    slots = {name: Slot(*places[name], places[name][1].shape[by_row:]) for name in names}
    if not by_row:
        return ReplyForm({key: slots})
    # With more rows, the outputs would have to be interleaved.
    return ReplyForm({key: [slots]}) if all(t.shape[0] == 1 for t in layout) else None
