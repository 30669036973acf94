"""The Open Inference Protocol (KServe v2) over gRPC and REST, with Triton's extensions."""

from carpool_server.models.manager import ModelManager
from carpool_server.protocols.kserve.grpc_service import grpc_endpoints
from carpool_server.protocols.kserve.json_codec import JSON_LENGTH_HEADER
from carpool_server.protocols.kserve.repository import Repository
from carpool_server.protocols.kserve.rest import LOAD, UNLOAD, RestService
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.health import Health
from carpool_server.serving.sequences import Sequences
from carpool_server.settings import ServerSettings
from carpool_server.transports.calls import Endpoints


def endpoints(
    gateway: Gateway,
    sequences: Sequences,
    health: Health,
    manager: ModelManager,
    settings: ServerSettings,
) -> Endpoints:
    repository = Repository(gateway.registry, manager, settings.model_management)
    grpc = grpc_endpoints(gateway, sequences, health, repository, settings)
    rest = Endpoints(
        http=RestService(gateway, sequences, repository).routes(),
        management={LOAD, UNLOAD},
        uncommon_headers={JSON_LENGTH_HEADER.lower()},
    )
    return Endpoints.union([grpc, rest])
