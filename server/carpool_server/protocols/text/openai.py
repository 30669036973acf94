"""OpenAI's embeddings."""

from base64 import b64encode
from typing import Any

from aiohttp import web

from carpool_batching import Code, SessionError
from carpool_batching.core.dtypes import Array
from carpool_server.backends.text.maths import unit_length
from carpool_server.common.json_arrays import array_json
from carpool_server.protocols.common.http_statuses import HTTP_STATUSES
from carpool_server.protocols.common.json_body import json_response
from carpool_server.protocols.text import fields, vectors
from carpool_server.protocols.text.errors import BadField
from carpool_server.protocols.text.exchange import Exchange

_CODES = {Code.UNAUTHENTICATED: "invalid_api_key", Code.NOT_FOUND: "model_not_found"}


async def embeddings(exchange: Exchange) -> Any:
    body, model = exchange.body, exchange.model("embed")
    exchange.check_count(model, body.get("input"))
    texts = fields.texts(body.get("input"), "input")
    is_base64 = fields.choice(body, "encoding_format", "float", "base64") == "base64"
    vectors.dimensions(body, model)
    answer = await exchange.run(model, {"text": texts})
    width = vectors.dimensions(body, answer.model)
    embedded = vectors.finite(answer.outputs["embedding"])
    reply = {
        "object": "list",
        "model": exchange.asked_name or model.version.name,
        "data": await exchange.off_loop(_data, embedded, width, is_base64),
        "usage": {"prompt_tokens": answer.tokens, "total_tokens": answer.tokens},
    }
    return reply | ({"truncated": answer.truncated} if answer.truncated else {})


def _data(embedded: Array, width: int | None, is_base64: bool) -> list[dict[str, Any]]:
    if width and width < embedded.shape[1]:
        embedded = unit_length(embedded[:, :width])
    return [
        {
            "object": "embedding",
            "index": index,
            "embedding": b64encode(row.tobytes()).decode() if is_base64 else array_json("", row),
        }
        for index, row in enumerate(embedded)
    ]


def error(failure: SessionError) -> web.Response:
    status = HTTP_STATUSES[failure.code]
    details = {
        "message": failure.message,
        "type": "server_error" if status >= 500 else "invalid_request_error",
        "param": failure.field if isinstance(failure, BadField) else None,
        "code": _CODES.get(failure.code),
    }
    response = json_response({"error": details}, status)
    if status == 500:  # Or the client would run a failing input three times.
        response.headers["x-should-retry"] = "false"
    return response
