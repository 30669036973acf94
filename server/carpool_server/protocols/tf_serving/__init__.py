"""TF Serving's gRPC and REST APIs, for models of every backend. TensorFlow is never imported."""

from collections.abc import Callable

from carpool_server.protocols.tf_serving.grpc_service import grpc_endpoints
from carpool_server.protocols.tf_serving.rest import rest_routes
from carpool_server.protocols.tf_serving.shared import Options, Shared
from carpool_server.serving.gateway import Gateway
from carpool_server.transports.calls import Endpoints

__all__ = ["Options", "endpoints"]


def endpoints(
    gateway: Gateway, reload_config: Callable[[bytes], bytes], options: Options
) -> Endpoints:
    shared = Shared(gateway, options)
    grpc = grpc_endpoints(shared, reload_config)
    return Endpoints.union([grpc, Endpoints(http=rest_routes(shared))])
