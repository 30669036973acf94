"""The methods of `carpool.v1.Inference`."""

from functools import partial

from carpool_protos.v1.inference_pb2 import DESCRIPTOR
from carpool_server.protocols.common.question import answer_with
from carpool_server.protocols.common.streaming import RequestStream
from carpool_server.protocols.native.codec import RunDecoder
from carpool_server.protocols.native.describe import describe_model, list_models
from carpool_server.protocols.native.stream import RUN_STREAM, STREAM
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.sequences import Sequences
from carpool_server.transports.calls import Endpoints, UnaryHandler

_SERVICE = DESCRIPTOR.services_by_name["Inference"]


def endpoints(gateway: Gateway, sequences: Sequences, max_request_bytes: int) -> Endpoints:
    def handler(api: str) -> UnaryHandler:
        return partial(answer_with, RunDecoder(gateway, api, max_request_bytes, sequences).decode)

    path = f"/{_SERVICE.full_name}/"
    return Endpoints(
        hot={path + "Run": handler("Run")},
        streams={
            path + "RunStream": partial(RequestStream, handler("RunStream"), RUN_STREAM),
            path + "Stream": partial(RequestStream, handler("Stream"), STREAM),
        },
        cold={
            path + "ListModels": partial(list_models, gateway.registry),
            path + "DescribeModel": partial(describe_model, gateway.registry, max_request_bytes),
        },
        services=[_SERVICE],
    )
