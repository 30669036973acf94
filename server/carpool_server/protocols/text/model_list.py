"""OpenAI's list of models. It adds fields to TF Serving's replies, and only for text models."""

import json
import re
import time
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from carpool_batching import SessionError
from carpool_server.protocols.common.json_body import dumps, json_response
from carpool_server.protocols.text import openai
from carpool_server.protocols.text.catalog import Catalog, TextModel

_HUB_NAME = re.compile(r"[^/:]+/(?!metadata$)[^/:]+", re.IGNORECASE)


class ModelList:
    def __init__(self, catalog: Catalog, tf_serving: Handler) -> None:
        self._catalog = catalog
        self._tf_serving = tf_serving
        self._started = int(time.time())

    async def all(self, request: web.Request) -> web.StreamResponse:
        data = [self._described(model, model.version.name) for model in self._catalog.all()]
        return _with(await self._tf_serving(request), data and {"object": "list", "data": data})

    async def one(self, request: web.Request) -> web.StreamResponse:
        name, models = request.match_info["name"], self._catalog.all()
        if models and _HUB_NAME.fullmatch(name):
            try:
                return json_response(self._described(self._catalog.find(name), name))
            except SessionError as error:
                return openai.error(error)
        model = next((model for model in models if model.version.name == name), None)
        return _with(await self._tf_serving(request), model and self._described(model, name))

    def _described(self, model: TextModel, name: str) -> dict[str, Any]:
        owner = model.spec.hub_name.partition("/")[0] or "carpool"
        return {"id": name, "object": "model", "created": self._started, "owned_by": owner}


def _with(response: web.StreamResponse, more: Any) -> web.StreamResponse:
    if more and response.status == 200 and isinstance(response, web.Response):
        response.body = dumps(more | json.loads(response.text or "{}"))
    return response
