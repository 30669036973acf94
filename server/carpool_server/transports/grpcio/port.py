"""The gRPC port, on grpcio."""

import math
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from carpool_server.settings import ServerSettings
from carpool_server.transports.admission import Admission
from carpool_server.transports.calls import Endpoints, Hooks
from carpool_server.transports.descriptors import descriptors_for_a_port
from carpool_server.transports.errors import ListenError
from carpool_server.transports.grpcio.handlers import Handlers
from carpool_server.transports.ports import Listening, Tls, address, listen

# Threads start only when needed. Each request in flight holds one.
_MAX_HANDLER_THREADS = 1024
# Past its default of 1,000, the core cancels calls that we have not yet picked up, unseen.
_MAX_PENDING_CALLS = 100_000
# By default, a client that pings more often than every five minutes is disconnected.
_MIN_PING_INTERVAL_MS = 5000


class GrpcPort:
    def __init__(
        self,
        settings: ServerSettings,
        endpoints: Endpoints,
        admission: Admission,
        hooks: Hooks,
        listening: Listening,
    ) -> None:
        host, port = settings.host, settings.port
        if listening.grpc_port:
            # grpcio does not say why it cannot bind, so an ordinary socket tries first.
            listen(host, port, "--port").close()
        self._read_timeout_s = settings.read_timeout_s
        self._handlers = Handlers(endpoints, admission, hooks.after_turn)
        threads = _MAX_HANDLER_THREADS + 2 * settings.max_open_streams
        self._threads = ThreadPoolExecutor(threads, "carpool-grpc")
        options = list({**_options(settings), **listening.grpc_options}.items())
        self._server = grpc.server(self._threads, [self._handlers], options=options)
        self._stopped = threading.Event()
        if listening.grpc_socket:
            self.address = f"unix:{listening.grpc_socket}"
            self._bind(self.address, listening.grpc_tls)
        if listening.grpc_port:
            self.port = self._bind(address(host, port), listening.grpc_tls)
            self.address = address(host, self.port)

    def start(self) -> None:
        self._server.start()
        threading.Thread(
            target=self._end_silent_calls, name="carpool-silent-calls", daemon=True
        ).start()

    def stop(self, grace_seconds: float) -> None:
        stopped = self._server.stop(grace_seconds)
        # Again and again, for a stream that was on its way in at the first time.
        self._handlers.drain_streams()
        while not stopped.wait(0.1):
            self._handlers.drain_streams()
        self._stopped.set()

    def close(self) -> None:
        self._threads.shutdown()

    def _end_silent_calls(self) -> None:
        while not self._stopped.wait(max(self._read_timeout_s / 4, 0.01)):
            self._handlers.end_silent_calls(time.monotonic() - self._read_timeout_s)

    def _bind(self, where: str, tls: Tls | None) -> int:
        try:
            if tls is None:
                return self._server.add_insecure_port(where)
            credentials = grpc.ssl_server_credentials(
                [(tls.key_pem, tls.cert_pem)], tls.client_ca_pem, tls.client_ca_pem is not None
            )
            return self._server.add_secure_port(where, credentials)
        except RuntimeError:
            advice = (
                ", and that the key and certificates are PEM and belong together" if tls else ""
            )
            raise ListenError(
                f"cannot listen on {where}: check that it is free and may be used{advice}"
            ) from None


def _options(settings: ServerSettings) -> dict[str, int]:
    connections = min(settings.max_connections, descriptors_for_a_port())
    options = {
        # Or a second server would silently share the port.
        "grpc.so_reuseport": 0,
        # It counts every call, for a service that is not offered.
        "grpc.enable_channelz": 0,
        "grpc.max_allowed_incoming_connections": connections,
        # It bounds a compressed message too, while it is being inflated.
        "grpc.max_receive_message_length": settings.max_request_bytes,
        "grpc.server.max_pending_requests": _MAX_PENDING_CALLS,
        "grpc.server.max_pending_requests_hard_limit": _MAX_PENDING_CALLS,
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.min_ping_interval_without_data_ms": _MIN_PING_INTERVAL_MS,
        "grpc.server_handshake_timeout_ms": math.ceil(settings.read_timeout_s * 1e3),
        "grpc.max_connection_idle_ms": math.ceil(settings.idle_timeout_s * 1e3),
        # A client that has vanished would otherwise hold its streams for two hours.
        "grpc.keepalive_time_ms": 300_000,
    }
    if settings.max_connection_age_s:
        # Its grace is left endless, so that no call is ever cut for its connection's age.
        options["grpc.max_connection_age_ms"] = math.ceil(settings.max_connection_age_s * 1e3)
    return options
