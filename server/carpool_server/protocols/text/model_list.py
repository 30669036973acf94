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
from carpool_server.protocols.text.catalog import TextModels
from carpool_server.serving.registry import Unopened

_HUB_NAME = re.compile(r"[^/:]+/(?!metadata$)[^/:]+", re.IGNORECASE)


class ModelList:
    def __init__(self, catalog: TextModels, tf_serving: Handler) -> None:
        self._catalog = catalog
        self._tf_serving = tf_serving
        self._started = int(time.time())

    async def all(self, request: web.Request) -> web.StreamResponse:
        data = [self._described(*each) for each in self._hub_names().items()]
        return _with(await self._tf_serving(request), data and {"object": "list", "data": data})

    async def one(self, request: web.Request) -> web.StreamResponse:
        name, models = request.match_info["name"], self._hub_names()
        if models and _HUB_NAME.fullmatch(name):
            try:
                return json_response(self._described(name, await self._hub_name_of(name)))
            except SessionError as error:
                return openai.error(error)
        described = name in models and self._described(name, models[name])
        return _with(await self._tf_serving(request), described)

    def _hub_names(self) -> dict[str, str]:
        """By the name that each is served under. It loads nothing."""
        names = {model.version.name: model.spec.hub_name for model in self._catalog.all()}
        return dict(sorted(({each.name: "" for each in self._catalog.unopened()} | names).items()))

    async def _hub_name_of(self, name: str) -> str:
        try:
            return self._catalog.find(name).spec.hub_name
        except Unopened as error:
            await error.version.room.until_open()
        return self._catalog.find(name).spec.hub_name

    def _described(self, name: str, hub_name: str) -> dict[str, Any]:
        owner = hub_name.partition("/")[0] or "carpool"
        return {"id": name, "object": "model", "created": self._started, "owned_by": owner}


def _with(response: web.StreamResponse, more: Any) -> web.StreamResponse:
    if more and response.status == 200 and isinstance(response, web.Response):
        response.body = dumps(more | json.loads(response.text or "{}"))
    return response
