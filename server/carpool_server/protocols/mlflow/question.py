"""What `/invocations` answers, to one caller or to a bundle."""

from collections.abc import Sequence
from functools import lru_cache

from carpool_batching import Code, Result, SessionError
from carpool_batching.core.layout import TensorInfo
from carpool_server.common.text import bounded_text
from carpool_server.protocols.common.json_body import dumps
from carpool_server.protocols.common.json_templates import JSON, ReplyForm, Slot, has_plain_numbers
from carpool_server.protocols.common.question import Question
from carpool_server.protocols.mlflow import codec
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Callers, Headers, ReplyPart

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


class Invocation(Question):
    http = 200, (JSON,)

    def shared_reply(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        layout = result.layout
        if len(layout) != 1 or codec.gives_a_frame(result, version.signature().spec):
            return None
        return _form(layout[0]).parts(result) if has_plain_numbers(layout[0]) else None

    def reply(self, result: Result, version: ServedVersion, request_id: bytes) -> bytes:
        return dumps(codec.predictions(result, version.signature().spec))

    def fail(self, callers: Callers, error: SessionError, has_started: bool, more: Headers) -> None:
        status, body = failure(error)
        callers.reply([dumps(body)], (status, [JSON, *more]))


def failure(error: SessionError) -> tuple[int, dict[str, str]]:
    status, name = _ERRORS.get(error.code, (500, "INTERNAL_ERROR"))
    return status, {"error_code": name, "message": bounded_text(error.message)}


@lru_cache(maxsize=1024)
def _form(tensor: TensorInfo) -> ReplyForm:
    return ReplyForm({"predictions": Slot(0, tensor, tensor.shape)})
