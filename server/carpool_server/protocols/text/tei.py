"""The routes of text-embeddings-inference, which `huggingface_hub` calls too."""

import asyncio
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
from aiohttp import web
from aiohttp.typedefs import Handler

from carpool_batching import Code, SessionError
from carpool_batching.core.dtypes import Array
from carpool_server.backends.text.maths import identity, sigmoid, softmax, unit_length
from carpool_server.common.json_arrays import array_json
from carpool_server.protocols.common.http_statuses import HTTP_STATUSES
from carpool_server.protocols.common.json_body import json_response
from carpool_server.protocols.text import fields, vectors
from carpool_server.protocols.text.errors import BadField, EmptyField
from carpool_server.protocols.text.exchange import Exchange
from carpool_server.serving.health import Health
from carpool_server.serving.registry import NotLoaded

_ERRORS = {400: (422, "Validation"), 500: (424, "Backend"), 503: (429, "Overloaded")}
_FUNCTIONS = {"default": None, "none": identity, "sigmoid": sigmoid, "softmax": softmax}
# Each token becomes an object of several hundred bytes.
_MOST_CHARACTERS_TOKENIZED = 2**20


async def embed(exchange: Exchange) -> Any:
    body, model = exchange.body, exchange.model("embed")
    exchange.check_count(model, body.get("inputs"))
    texts = fields.texts(body.get("inputs"), "inputs")
    vectors.dimensions(body, model)
    normalize = fields.optional(body, "normalize", bool, True)
    answer = await exchange.run(model, {"text": texts}, raw=not normalize)
    width = vectors.dimensions(body, answer.model)
    embedded = vectors.finite(answer.outputs["embedding"])[:, :width]
    return await exchange.off_loop(array_json, "", unit_length(embedded) if normalize else embedded)


async def similarity(exchange: Exchange) -> Any:
    body, model = exchange.body, exchange.model("embed")
    inputs = fields.optional(body, "inputs", dict, {})
    body.update(fields.optional(body, "parameters", dict, {}))
    exchange.check_count(model, inputs.get("sentences"))
    source = fields.text(inputs.get("source_sentence"), "source_sentence")
    texts = [source, *fields.texts(inputs.get("sentences"), "sentences")]
    answer = await exchange.run(model, {"text": texts})
    embedded = unit_length(vectors.finite(answer.outputs["embedding"]))
    return array_json("", embedded[1:] @ embedded[0])


async def rerank(exchange: Exchange) -> Any:
    body, model = exchange.body, exchange.model("rerank")
    query = fields.text(body.get("query"), "query")
    exchange.check_count(model, given := fields.items(body.get("texts"), "texts"))
    texts = fields.texts(given, "texts")
    raw, echo = (fields.optional(body, key, bool, False) for key in ("raw_scores", "return_text"))
    answer = await exchange.run(model, {"query": [query] * len(texts), "text": texts}, raw=True)
    return [
        {"index": index, "score": score} | ({"text": texts[index]} if echo else {})
        for index, score in vectors.ranked(answer.outputs["score"], raw)
    ]


async def predict(exchange: Exchange) -> Any:
    """A list of two texts is one pair. A batch is a list of lists."""
    given = exchange.body.get("inputs")
    is_batch = isinstance(given, list) and bool(given) and isinstance(given[0], list)
    scores = await _label_scores(exchange, given if is_batch else [given])
    return scores if is_batch else scores[0]


async def _label_scores(
    exchange: Exchange, given: Any, function: Callable[[Array], Array] | None = None
) -> list[list[dict[str, Any]]]:
    """`function` takes the place of a classifier's own, from logits to scores."""
    classifies = any(model.spec.task == "classify" for model in exchange.catalog.all())
    tasks = ("classify",) if classifies and not exchange.asked_name else ("classify", "rerank")
    model = exchange.model(*tasks)
    exchange.check_count(model, given)
    raw = fields.optional(exchange.body, "raw_scores", bool, False)
    rows = [fields.texts(each, "inputs") for each in given]
    if any(len(row) > 2 for row in rows):
        raise BadField("inputs", 'has more than a pair of texts; a batch is [["a"], ["b"], ["c"]]')
    firsts, seconds = [row[0] for row in rows], [row[1] if row[1:] else "" for row in rows]
    if model.spec.task == "rerank":
        if not all(seconds):
            raise BadField("inputs", "needs pairs, [query, text], for a model that reranks")
        answer = await exchange.run(model, {"query": firsts, "text": seconds}, raw=True)
        scores = sorted(vectors.ranked(answer.outputs["score"], raw))
        return [[{"label": answer.model.spec.labels[0], "score": score}] for _, score in scores]
    columns = {"text": firsts} | ({"text_pair": seconds} if any(seconds) else {})
    answer = await exchange.run(model, columns, raw or function is not None)
    labels = answer.model.spec.labels
    table = (function or identity)(vectors.finite(answer.outputs["probabilities"]))
    return await exchange.off_loop(
        lambda: [
            [{"label": labels[i], "score": float(row[i])} for i in np.argsort(-row, kind="stable")]
            for row in table
        ]
    )


async def own_task(exchange: Exchange) -> Any:
    """`POST /`, where the body's shape says what is wanted, as far as it can."""
    body = exchange.body
    if "query" in body:
        return await rerank(exchange)
    if isinstance(body.get("inputs"), dict):
        return await similarity(exchange)
    if exchange.model("embed", "classify").spec.task == "embed":
        return await embed(exchange)
    given, parameters = body.get("inputs"), fields.optional(body, "parameters", dict, {})
    function = _FUNCTIONS[fields.choice(parameters, "function_to_apply", *_FUNCTIONS)]
    top_k = fields.count(parameters, "top_k")
    rows = fields.items(given, "inputs") if isinstance(given, list) else [given]
    return [scores[:top_k] for scores in await _label_scores(exchange, rows, function)]


async def tokenize(exchange: Exchange) -> Any:
    body, model = exchange.body, exchange.model()
    exchange.check_count(model, body.get("inputs"))
    reader, texts = model.spec.reader, fields.texts(body.get("inputs"), "inputs")
    prompt = reader.prompt(fields.optional(body, "prompt_name", str, ""))
    special = fields.optional(body, "add_special_tokens", bool, True)
    if sum(map(len, texts)) > _MOST_CHARACTERS_TOKENIZED:
        message = f"'inputs' has more than {_MOST_CHARACTERS_TOKENIZED} characters"
        raise SessionError(Code.RESOURCE_EXHAUSTED, message)

    def tokens_of(text: str) -> list[dict[str, Any]]:
        """Offsets are in bytes of UTF-8, as TEI's are."""
        points = np.frombuffer(text.encode("utf-32-le", "surrogatepass"), "<u4")
        sizes = 1 + np.searchsorted([0x80, 0x800, 0x10000], points, "right")
        offsets = [0, *np.cumsum(sizes).tolist()]
        return [
            {
                "id": id,
                "text": text[span[0] : span[1]] if span else token,
                "special": span is None,
                "start": span and offsets[span[0]],
                "stop": span and offsets[span[1]],
            }
            for id, token, span in reader.tokenizer.tokens(text, special)
        ]

    return await asyncio.to_thread(lambda: [tokens_of(prompt + text) for text in texts])


async def info(exchange: Exchange) -> Any:
    served, spec = exchange.model()
    settings, labels = served.settings, dict(enumerate(spec.labels))
    kind: dict[str, Any] = {"embedding": {"pooling": spec.pooling}}
    if spec.task != "embed":
        names = {
            "id2label": {str(index): label for index, label in labels.items()},
            "label2id": {label: index for index, label in labels.items()},
        }
        kind = {"reranker" if spec.task == "rerank" else "classifier": names}
    max_tokens = spec.reader.tokenizer.max_tokens
    return {
        "model_id": spec.hub_name or served.name,
        "model_sha": None,
        "model_dtype": settings.text.precision if settings.text else "float32",
        "served_model_name": served.name,
        "model_type": kind,
        "max_concurrent_requests": settings.batching.max_queued_rows,
        "max_input_length": max_tokens,
        "max_batch_tokens": max_tokens * settings.batching.max_batch_size,
        "max_batch_requests": settings.batching.max_batch_size,
        "max_client_batch_size": settings.batching.max_queued_rows,
        "auto_truncate": True,
        "tokenization_workers": 1,
        "version": version("carpool-serving"),
        "sha": None,
        "docker_label": None,
    }


def health(server: Health) -> Handler:
    async def handle(request: web.Request) -> web.Response:
        if server.is_ready():
            return web.Response()
        return json_response({"error": "the server is not ready", "error_type": "Unhealthy"}, 503)

    return handle


def error(failure: SessionError) -> web.Response:
    status = HTTP_STATUSES[failure.code]
    status, kind = _ERRORS.get(status, (status, "Validation" if status < 500 else "Backend"))
    if isinstance(failure, EmptyField):
        status, kind = 400, "Empty"
    elif isinstance(failure, NotLoaded):
        status, kind = 503, "Unhealthy"
    return json_response({"error": failure.message, "error_type": kind}, status)
