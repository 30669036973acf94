"""The standard gRPC health and reflection services."""

import threading
import time
from collections.abc import Callable, Sequence
from functools import partial

import grpc
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

# Nothing announces that a model has hung or that a thread has died, so watchers need a poll.
_WATCH_POLL_SECONDS = 0.25

HEALTH_METHODS = frozenset(f"/{health.SERVICE_NAME}/{name}" for name in ("Check", "Watch"))


class HealthService(health.HealthServicer):  # type: ignore[misc]
    """Asks `is_ready` afresh on each check. `refresh` tells watchers of a change at once."""

    def __init__(self, services: Sequence[ServiceDescriptor], is_ready: Callable[[], bool]) -> None:
        super().__init__()
        self._names = ["", *(service.full_name for service in services)]
        self._is_ready = is_ready
        self._refreshing = threading.Lock()
        self._was_ready: bool | None = None
        self._watches: set[grpc.ServicerContext] = set()
        self._is_polling = False

    def add_names(self, *names: str) -> None:
        with self._refreshing:
            self._names += names
            self._was_ready = None
        self.refresh()

    def refresh(self) -> None:
        with self._refreshing:
            ready = self._is_ready()
            if ready != self._was_ready:
                self._was_ready = ready
                states = health_pb2.HealthCheckResponse
                for name in self._names:
                    self.set(name, states.SERVING if ready else states.NOT_SERVING)

    def Check(self, request: object, context: grpc.ServicerContext) -> object:
        self.refresh()
        return super().Check(request, context)

    def Watch(self, request: object, context: grpc.ServicerContext, *send: object) -> object:
        self._watches.add(context)
        if not context.add_callback(partial(self._watches.discard, context)):
            self._watches.discard(context)
        self.refresh()
        with self._refreshing:
            if not self._is_polling:
                threading.Thread(target=self._poll, name="carpool-health", daemon=True).start()
                self._is_polling = True
        return super().Watch(request, context, *send)

    def end_watches(self) -> None:
        """A watch never ends by itself, so a stopping server would wait out its whole grace."""
        for context in self._watches.copy():
            context.cancel()

    def _poll(self) -> None:
        while True:
            time.sleep(_WATCH_POLL_SECONDS)
            with self._refreshing:
                if not self._watches:
                    self._is_polling = False
                    return
            self.refresh()


def add_standard_services(
    server: grpc.Server, services: Sequence[ServiceDescriptor], health_service: HealthService
) -> None:
    health_pb2_grpc.add_HealthServicer_to_server(health_service, server)
    everything = [
        *services,
        *health_pb2.DESCRIPTOR.services_by_name.values(),
        *reflection_pb2.DESCRIPTOR.services_by_name.values(),
    ]
    # The services come from several descriptor pools, and reflection takes one.
    pool, added = DescriptorPool(), set[str]()
    for service in everything:
        _add_file(pool, service.file, added)
    reflection.enable_server_reflection([s.full_name for s in everything], server, pool)


def _add_file(pool: DescriptorPool, file: FileDescriptor, added: set[str]) -> None:
    if file.name not in added:
        added.add(file.name)
        for dependency in file.dependencies:
            _add_file(pool, dependency, added)
        pool.AddSerializedFile(file.serialized_pb)
