"""TF Serving's gRPC and REST APIs, for models of every backend. TensorFlow is never imported."""

from carpool_server.protocols.tf_serving.front import Front, Options
from carpool_server.protocols.tf_serving.grpc_service import grpc_endpoints
from carpool_server.protocols.tf_serving.model_config import Reloader
from carpool_server.protocols.tf_serving.rest import rest_routes
from carpool_server.serving.gateway import Gateway
from carpool_server.transports.calls import Endpoints

__all__ = ["Options", "Reloader", "endpoints"]


def endpoints(gateway: Gateway, reloader: Reloader, options: Options) -> Endpoints:
    front = Front(gateway, options)
    return Endpoints.union([grpc_endpoints(front, reloader), Endpoints(http=rest_routes(front))])
