"""Text models for the clients of OpenAI, Cohere, Jina and text-embeddings-inference (TEI)."""

from dataclasses import replace
from typing import Any

from aiohttp import web

from carpool_server.protocols.text import cohere, openai, tei
from carpool_server.protocols.text.catalog import TextModels
from carpool_server.protocols.text.exchange import Codec, ErrorShape, Exchange, Routes
from carpool_server.protocols.text.model_list import ModelList
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.health import Health
from carpool_server.transports.calls import Endpoints

__all__ = ["endpoints", "with_model_list"]


def endpoints(gateway: Gateway, health: Health, max_request_bytes: int) -> Endpoints:
    routes = Routes(gateway, max_request_bytes)
    served: list[tuple[str, str, str, Codec, ErrorShape]] = [
        ("POST", "/v1/embeddings", "embeddings", openai.embeddings, openai.error),
        ("POST", "/embeddings", "embeddings", openai.embeddings, openai.error),
        ("POST", "/v1/rerank", "rerank", cohere.rerank, cohere.error),
        ("POST", "/v2/rerank", "rerank", cohere.rerank, cohere.error),
        ("POST", "/rerank", "rerank", _either_rerank, tei.error),
        ("POST", "/embed", "embed", tei.embed, tei.error),
        ("POST", "/similarity", "similarity", tei.similarity, tei.error),
        ("POST", "/predict", "predict_text", tei.predict, tei.error),
        ("POST", "/tokenize", "tokenize", tei.tokenize, tei.error),
        ("POST", "/", "text", tei.own_task, tei.error),
        ("GET", "/info", "info", tei.info, tei.error),
    ]
    return Endpoints(
        http=[
            *(
                web.route(method, path, routes.handler(api, codec, error))
                for method, path, api, codec, error in served
            ),
            web.get("/health", tei.health(health)),
        ],
        probes={"/health"},
        refusals={path: error for _, path, *_, error in served if path != "/"},
    )


def with_model_list(gateway: Gateway, tf_serving: Endpoints) -> Endpoints:
    """OpenAI's `/v1/models` is at the same paths as TF Serving's, so one reply serves both."""
    (others,) = (route.handler for route in tf_serving.http if route.path.startswith("/v1/"))
    models = ModelList(TextModels(gateway.registry), others)
    routes = [
        web.get("/v1/models", models.all, allow_head=False),
        web.get("/v1/models/{name:.+}", models.one, allow_head=False),
    ]
    return replace(tf_serving, http=[*routes, *tf_serving.http])


async def _either_rerank(exchange: Exchange) -> Any:
    return await (cohere.rerank if "documents" in exchange.body else tei.rerank)(exchange)
