"""`grpc.health.v1.Health`."""

import threading
import time
from collections.abc import Callable, Iterable
from functools import partial

from grpc_health.v1.health_pb2 import DESCRIPTOR, HealthCheckRequest, HealthCheckResponse

from carpool_batching import Code, SessionError
from carpool_server.protocols.common import wire
from carpool_server.transports.calls import Endpoints, Stream, StreamListener
from carpool_server.transports.errors import NO_MESSAGE, SHUTTING_DOWN

_SERVICE = DESCRIPTOR.services_by_name["Health"]
# Nothing announces that a model has hung or that a thread has died, so watchers need a poll.
_WATCH_POLL_SECONDS = 0.25
_SILENT = SessionError(Code.CANCELLED, "the message did not arrive within read_timeout_s")


class HealthService:
    """Asks `is_ready` afresh on each check. `refresh` tells watchers of a change at once."""

    def __init__(self, is_ready: Callable[[], bool], read_timeout_s: float) -> None:
        self._read_timeout_s = read_timeout_s
        self._names = {""}
        self._is_ready = is_ready
        self._lock = threading.Lock()  # Guards the rest, and every watch.
        self._watches: set[_Watch] = set()
        self._is_polling = False

    def endpoints(self) -> Endpoints:
        check, watch = (f"/{_SERVICE.full_name}/{name}" for name in ("Check", "Watch"))
        return Endpoints(
            cold={check: self._check},
            streams={watch: partial(_Watch, self)},
            services=[_SERVICE],
            probes={check, watch},
        )

    def add_names(self, names: Iterable[str]) -> None:
        self._names = self._names.union(names)
        self.refresh()

    def refresh(self) -> None:
        with self._lock:
            is_ready = bool(self._watches) and self._is_ready()
            for watch in self._watches:
                if watch.name is not None:
                    watch.tell(self._status(watch.name, is_ready))
                elif time.monotonic() - watch.began > self._read_timeout_s:
                    watch.stream.finish(_SILENT)

    def watch(self, watch: "_Watch") -> None:
        with self._lock:
            self._watches.add(watch)
            if not self._is_polling:
                threading.Thread(target=self._poll, name="carpool-health", daemon=True).start()
                self._is_polling = True

    def written(self, watch: "_Watch") -> None:
        with self._lock:
            watch.is_writing = False
            watch.tell(watch.status)

    def forget(self, watch: "_Watch") -> None:
        with self._lock:
            self._watches.discard(watch)

    def _status(self, name: str, is_ready: bool) -> int:
        if name not in self._names:
            return int(HealthCheckResponse.SERVICE_UNKNOWN)
        return int(HealthCheckResponse.SERVING if is_ready else HealthCheckResponse.NOT_SERVING)

    def _check(self, payload: bytes) -> bytes:
        name = wire.parse(HealthCheckRequest, payload).service
        if name not in self._names:
            raise SessionError(Code.NOT_FOUND, "there is no such service")
        return _encoded(self._status(name, self._is_ready()))

    def _poll(self) -> None:
        while True:
            time.sleep(_WATCH_POLL_SECONDS)
            with self._lock:
                if not self._watches:
                    self._is_polling = False
                    return
            self.refresh()


class _Watch(StreamListener):
    """A watcher that reads slowly is told only the latest status."""

    def __init__(self, service: HealthService, stream: Stream) -> None:
        self._service = service
        self.stream = stream
        self.name: str | None = None
        self.began = time.monotonic()
        self.status = self._told = -1
        self.is_writing = False
        service.watch(self)

    def tell(self, status: int) -> None:
        self.status = status
        if status != self._told and not self.is_writing:
            self._told, self.is_writing = status, True
            self.stream.write(_encoded(status))

    def on_message(self, payload: bytes) -> None:
        self.name = wire.parse(HealthCheckRequest, payload).service
        self._service.refresh()

    def on_end(self) -> None:
        self.stream.finish(NO_MESSAGE)

    def on_written(self) -> None:
        self._service.written(self)

    def on_drain(self) -> None:
        """It would never end by itself. It first tells that the server no longer serves."""
        if self.status == self._told:
            self.stream.finish(SHUTTING_DOWN)

    def on_closed(self) -> None:
        self._service.forget(self)


def _encoded(status: int) -> bytes:
    encoded: bytes = HealthCheckResponse(status=status).SerializeToString()
    return encoded
