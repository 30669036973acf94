"""The gRPC port: an ordinary server that owns it, with the fast lane beside it."""

import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc

from carpool_server.settings import ServerSettings
from carpool_server.transports.admission import Admission, AdmissionInterceptor
from carpool_server.transports.calls import Endpoints, Guard
from carpool_server.transports.descriptors import descriptors_for_a_port
from carpool_server.transports.detour import Detour
from carpool_server.transports.errors import ListenError
from carpool_server.transports.grpcio import fast_lane
from carpool_server.transports.grpcio.handlers import OrdinaryHandlers
from carpool_server.transports.grpcio.standard import HealthService, add_standard_services
from carpool_server.transports.ports import Listening, Tls, address, listen

logger = logging.getLogger(__name__)

# Threads start only when needed. Without the lane each request in flight holds one.
_MAX_HANDLER_THREADS = 1024
# Past its default of 1,000, the core cancels calls that we have not yet picked up, unseen.
_MAX_PENDING_CALLS = 100_000
# By default, a client that pings more often than every five minutes is disconnected.
_MIN_PING_INTERVAL_MS = 5000


class GrpcPort:
    """`after_turn` is called after each burst of requests has been handed to its handlers.

    `turn_took` is told the seconds of each of the lane's turns, and `turned_away` the reason for
    each call that there was no room for.
    """

    def __init__(
        self,
        settings: ServerSettings,
        endpoints: Endpoints,
        *,
        guard: Guard | None,
        after_turn: Callable[[], None],
        turn_took: Callable[[float], None],
        turned_away: Callable[[str], None],
        is_ready: Callable[[], bool],
        listening: Listening,
    ) -> None:
        host, port = settings.host, settings.port
        if listening.grpc_port:
            # grpcio does not say why it cannot bind, so an ordinary socket tries first.
            listen(host, port, "--port").close()
        self.admission = admission = Admission(settings, guard, partial(turned_away, "streams"))
        self._handlers = OrdinaryHandlers(endpoints, after_turn)
        self._interceptor = AdmissionInterceptor(admission, self._handlers.end_stream)
        threads = _MAX_HANDLER_THREADS + settings.max_open_streams
        self._threads = ThreadPoolExecutor(threads, "carpool-grpc")
        options = list({**_options(settings), **listening.grpc_options}.items())
        self._server = grpc.server(self._threads, interceptors=[self._interceptor], options=options)
        self._detour = Detour(after_turn, partial(turned_away, "decoding"))
        self._lane = None
        if fast_lane.is_supported(self._server):
            self._lane = fast_lane.FastLane(
                self._server, self._detour.for_the_lane(endpoints), admission, after_turn, turn_took
            )
        else:
            logger.warning(
                "grpcio %s lacks the calls that the fast lane needs, so small requests will be "
                "several times slower; grpcio 1.86 has them",
                grpc.__version__,
            )
        self._server.add_generic_rpc_handlers([self._handlers])
        self.health = HealthService(endpoints.services, is_ready)
        add_standard_services(self._server, endpoints.services, self.health)
        if listening.grpc_socket:
            self.address = f"unix:{listening.grpc_socket}"
            self._bind(self.address, listening.grpc_tls)
        if listening.grpc_port:
            self.port = self._bind(address(host, port), listening.grpc_tls)
            self.address = address(host, self.port)

    def start(self) -> None:
        self._server.start()
        self._interceptor.start()
        if self._lane:
            self._lane.start()

    def stalled_seconds(self) -> float:
        """For how long hot methods have gone unattended. Cold ones answer regardless."""
        return self._lane.stalled_seconds() if self._lane else 0.0

    def stop(self, grace_seconds: float) -> None:
        """Takes no new calls, and waits for those in progress, up to the grace."""
        stopped = self._server.stop(grace_seconds)
        # Again and again, for a stream that was on its way in at the first time.
        while True:
            self._handlers.drain_streams()
            if self._lane:
                self._lane.drain_streams()
            if stopped.wait(0.1):
                break
            # Not at once, or the cancellation could overtake a watcher's NOT_SERVING.
            self.health.end_watches()
        self._interceptor.stop()

    def close(self) -> None:
        """Call it after `stop`, and only once nothing can answer a call any more."""
        self._detour.close()
        if self._lane:
            self._lane.close()
        self._threads.shutdown()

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
