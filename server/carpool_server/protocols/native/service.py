"""The methods of `carpool.v1.Inference`."""

from functools import partial

from carpool_batching import CancellationToken, Result, SessionError
from carpool_batching.core.task import Outcome
from carpool_protos.v1.inference_pb2 import DESCRIPTOR
from carpool_server.protocols.common.streaming import RequestStream
from carpool_server.protocols.native.codec import RunDecoder, encode_response
from carpool_server.protocols.native.describe import describe_model, list_models
from carpool_server.protocols.native.stream import RUN_STREAM
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Call, Endpoints, UnaryHandler
from carpool_server.transports.errors import NotStarted, for_the_caller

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
    decode = RunDecoder(gateway, api, max_request_bytes).decode

    def run(call: Call, payload: bytes) -> CancellationToken:
        header, buffers, request_id = decode(payload)
        answer = partial(_answer, call, request_id)
        try:
            return gateway.submit(header, buffers, call.deadline, answer, request_id)
        except SessionError as error:
            raise NotStarted(error.code, error.message) from None

    return run


def _answer(call: Call, request_id: bytes, outcome: Outcome, version: ServedVersion) -> None:
    if not isinstance(outcome, Result):
        call.fail(outcome)
        return
    try:
        reply = encode_response(outcome, version.number, request_id)
    except Exception as error:
        call.fail(for_the_caller(error))
    else:
        call.reply(reply)
