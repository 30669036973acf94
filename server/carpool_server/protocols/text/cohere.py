"""Reranking, with one reply that suits the clients of both Cohere and Jina."""

import asyncio
import uuid
from typing import Any

from aiohttp import web

from carpool_batching import SessionError
from carpool_server.protocols.common.http_statuses import HTTP_STATUSES
from carpool_server.protocols.common.json_body import json_response
from carpool_server.protocols.text import fields, vectors
from carpool_server.protocols.text.errors import BadField
from carpool_server.protocols.text.exchange import Exchange


async def rerank(exchange: Exchange) -> Any:
    body, model = exchange.body, exchange.model("rerank")
    query = fields.text(body.get("query"), "query")
    exchange.check_count(model, documents := fields.items(body.get("documents"), "documents"))
    if body.get("rank_fields") not in (None, [], ["text"]):
        raise BadField("rank_fields", "can only be ['text']; join the fields into one text")
    whole = texts = [
        fields.text(each.get("text") if isinstance(each, dict) else each, "documents", place)
        for place, each in enumerate(documents)
    ]
    top_n = fields.count(body, "top_n")
    echo = fields.optional(body, "return_documents", bool, False)
    tokenizer, most = model.spec.reader.tokenizer, fields.count(body, "max_tokens_per_doc")
    if most and most < tokenizer.max_tokens:
        texts = await asyncio.to_thread(lambda: [tokenizer.start_of(text, most) for text in whole])
    answer = await exchange.run(model, {"query": [query] * len(texts), "text": texts}, raw=True)
    results = [
        {"index": index, "relevance_score": score}
        | ({"document": {"text": whole[index]}} if echo else {})
        for index, score in vectors.ranked(answer.outputs["score"])[:top_n]
    ]
    meta: dict[str, Any] = {"tokens": {"input_tokens": answer.tokens}}
    reply: dict[str, Any] = {
        "id": str(uuid.uuid4()),
        "model": exchange.asked_name or model.version.name,
        "results": results,
        "usage": {"total_tokens": answer.tokens},
        "meta": meta,
    }
    if cut := answer.truncated:
        length = answer.model.spec.reader.tokenizer.max_tokens
        meta["warnings"] = [f"{len(cut)} of the pairs were cut to {length} tokens"]
        reply["truncated"] = cut
    return reply


def error(failure: SessionError) -> web.Response:
    return json_response({"message": failure.message}, HTTP_STATUSES[failure.code])
