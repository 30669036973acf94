"""The methods of `carpool.v1.Inference`."""

from functools import partial

from carpool_protos.v1.inference_pb2 import DESCRIPTOR
from carpool_server.protocols.common.question import answer_with
from carpool_server.protocols.common.streaming import RequestStream
from carpool_server.protocols.native.codec import RunDecoder
from carpool_server.protocols.native.describe import describe_model, list_models
from carpool_server.protocols.native.stream import RUN_STREAM
from carpool_server.serving.gateway import Gateway
from carpool_server.transports.calls import Endpoints, UnaryHandler

_SERVICE = DESCRIPTOR.services_by_name["Inference"]


def endpoints(gateway: Gateway, max_request_bytes: int) -> Endpoints:
    run, run_streamed = (_handler(gateway, api, max_request_bytes) for api in ("Run", "RunStream"))
    path = f"/{_SERVICE.full_name}/"
    return Endpoints(
        hot={path + "Run": run},
        streams={path + "RunStream": partial(RequestStream, run_streamed, RUN_STREAM)},
        cold={
            path + "ListModels": partial(list_models, gateway.registry),
            path + "DescribeModel": partial(describe_model, gateway.registry, max_request_bytes),
        },
        services=[_SERVICE],
    )


def _handler(gateway: Gateway, api: str, max_request_bytes: int) -> UnaryHandler:
    return partial(answer_with, RunDecoder(gateway, api, max_request_bytes).decode)
