"""Server reflection, by which tools such as grpcurl learn the services."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.reflection_pb2 import DESCRIPTOR, ServerReflectionRequest

from carpool_server.protocols.common import wire
from carpool_server.protocols.common.streaming import RequestStream, StreamFormat, Unpacked
from carpool_server.transports.calls import Call, Endpoints

_SERVICE = DESCRIPTOR.services_by_name["ServerReflection"]
_PATH = f"/{_SERVICE.full_name}/ServerReflectionInfo"


def reflection_endpoints(services: Sequence[ServiceDescriptor]) -> Endpoints:
    servicer = cache(partial(_servicer, [*services, _SERVICE]))
    form = StreamFormat(unpack=_unpack, success=lambda _, reply: reply, failure=lambda *_: b"")
    stream = partial(RequestStream, partial(_answer, servicer), form)
    # The two versions have the same messages.
    return Endpoints(streams={_PATH: stream, _PATH.replace("v1alpha", "v1"): stream})


def _unpack(payload: bytes) -> Unpacked:
    wire.parse(ServerReflectionRequest, payload)  # So that a malformed one ends the stream.
    return Unpacked([payload])


def _answer(servicer: Callable[[], Any], call: Call, payload: bytes) -> None:
    requests = [ServerReflectionRequest.FromString(payload)]
    call.reply(next(servicer().ServerReflectionInfo(requests, None)).SerializeToString())


def _servicer(services: Sequence[ServiceDescriptor]) -> Any:
    from grpc_reflection.v1alpha.reflection import ReflectionServicer  # It imports grpcio.

    # The services come from several descriptor pools, and reflection takes one.
    pool, added = DescriptorPool(), set[str]()
    for service in services:
        _add_file(pool, service.file, added)
    return ReflectionServicer([service.full_name for service in services], pool)


def _add_file(pool: DescriptorPool, file: FileDescriptor, added: set[str]) -> None:
    if file.name not in added:
        added.add(file.name)
        for dependency in file.dependencies:
            _add_file(pool, dependency, added)
        pool.AddSerializedFile(file.serialized_pb)
