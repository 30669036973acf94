"""How both clients connect."""

from typing import Any

import grpc
from grpc_health.v1.health_pb2_grpc import HealthStub

from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.v1.inference_pb2_grpc import InferenceStub

OPTIONS = [
    # The default of 4 MiB is less than many an output. The server limits what is sent to it.
    ("grpc.max_receive_message_length", 2**31 - 1),
    # The default back-off grows to two minutes, long after a restarted server is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 1000),
]


def stubs(channel: grpc.Channel | grpc.aio.Channel) -> dict[str, Any]:
    """The callable of each method, by name. `Run` and `RunStream` take encoded requests."""
    path = f"/{pb.DESCRIPTOR.services_by_name['Inference'].full_name}/"
    return {
        **vars(HealthStub(channel)),
        **vars(InferenceStub(channel)),  # type: ignore[no-untyped-call]
        "Run": channel.unary_unary(path + "Run", None, pb.RunResponse.FromString),
        "RunStream": channel.stream_stream(
            path + "RunStream", None, pb.RunStreamResponse.FromString
        ),
    }
