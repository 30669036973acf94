"""The methods of `inference.GRPCInferenceService`."""

import contextlib
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, TypeAlias

from carpool_batching import SessionError
from carpool_server.protocols.common import wire
from carpool_server.protocols.common.question import answer_with
from carpool_server.protocols.common.streaming import RequestStream, StreamFormat, Unpacked
from carpool_server.protocols.kserve import describe
from carpool_server.protocols.kserve.errors import for_grpc
from carpool_server.protocols.kserve.grpc_codec import InferDecoder, stream_message
from carpool_server.protocols.kserve.inference import Target, target
from carpool_server.protocols.kserve.messages import (
    SERVICE,
    InferRequest,
    InferResponse,
    message,
)
from carpool_server.protocols.kserve.repository import Repository
from carpool_server.protocols.kserve.statistics import model_statistics
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.health import Health
from carpool_server.serving.sequences import Sequences
from carpool_server.settings import ServerSettings
from carpool_server.transports.calls import Endpoints, UnaryHandler

# From a request message to the fields of its response.
_Method: TypeAlias = Callable[[Any], Mapping[str, Any] | None]


def grpc_endpoints(
    gateway: Gateway,
    sequences: Sequences,
    health: Health,
    repository: Repository,
    settings: ServerSettings,
) -> Endpoints:
    def handler(api: str) -> UnaryHandler:
        return partial(answer_with, InferDecoder(gateway, settings, api, sequences).decode)

    path = f"/{SERVICE.full_name}/"
    form = StreamFormat(
        unpack=lambda payload: Unpacked((payload,)),
        success=lambda index, reply: stream_message(reply),
        failure=_streamed_failure,
        strict_header="triton_grpc_error",
    )
    streamed = handler("ModelStreamInfer")
    methods = _cold_methods(gateway, health, repository)
    return Endpoints(
        hot={path + "ModelInfer": handler("ModelInfer")},
        streams={path + "ModelStreamInfer": partial(RequestStream, streamed, form)},
        cold={path + name: partial(_serve, name, method) for name, method in methods.items()},
        services=[SERVICE],
        probes={path + "ServerLive", path + "ServerReady"},
        management={path + "RepositoryModelLoad", path + "RepositoryModelUnload"},
    )


def _streamed_failure(index: int, request: bytes, error: SessionError) -> bytes:
    response = InferResponse()
    with contextlib.suppress(SessionError):
        response.id = wire.parse(InferRequest, request).id
    return stream_message(response.SerializeToString(), True, error)


def _cold_methods(gateway: Gateway, health: Health, repository: Repository) -> dict[str, _Method]:
    registry = gateway.registry

    def model_ready(request: Any) -> dict[str, bool]:
        try:
            registry.check_ready(*_named(request))
        except SessionError:
            return {"ready": False}
        return {"ready": not gateway.draining}

    def opened(request: Any) -> Target:
        registry.open(request.name)
        return _named(request)

    return {
        "ServerLive": lambda _: {"live": health.why_not_live() is None},
        "ServerReady": lambda _: {"ready": health.is_ready()},
        "ServerMetadata": lambda _: describe.server_metadata(),
        "ModelReady": model_ready,
        "ModelMetadata": lambda request: describe.model_metadata(registry, opened(request)),
        "ModelConfig": lambda request: {"config": describe.model_config(registry, opened(request))},
        "ModelStatistics": lambda request: model_statistics(registry, _named(request)),
        "RepositoryIndex": lambda request: {"models": repository.index(request.ready)},
        "RepositoryModelLoad": lambda r: repository.load(r.model_name, r.parameters),
        "RepositoryModelUnload": lambda request: repository.unload(request.model_name),
    }


def _named(request: Any) -> Target:
    return target(request.name, request.version)


def _serve(name: str, method: _Method, payload: bytes) -> bytes:
    try:
        fields = method(wire.parse(message(f"{name}Request"), payload))
    except SessionError as error:
        raise for_grpc(error) from None
    encoded: bytes = message(f"{name}Response")(**(fields or {})).SerializeToString()
    return encoded
