"""Both ports with nothing compiled: grpcio's public handlers, and aiohttp."""

import threading

from carpool_server.settings import ServerSettings
from carpool_server.transports.admission import Admission
from carpool_server.transports.aiohttp.app import HttpApp
from carpool_server.transports.calls import Endpoints, Hooks, Ports
from carpool_server.transports.grpcio.port import GrpcPort
from carpool_server.transports.ports import Listening, listen_for_http
from carpool_server.transports.tls import http_context


class PortablePorts(Ports):
    def __init__(
        self, settings: ServerSettings, endpoints: Endpoints, hooks: Hooks, listening: Listening
    ) -> None:
        self._admission = Admission(settings, endpoints, hooks)
        self._http = HttpApp(settings, endpoints, hooks)
        self._https = http_context(settings.tls, listening.http_tls)
        self._socket = None
        if listening.http_port:
            self._socket = listen_for_http(settings, listening.http_port_flag)
            self.http_port = self._socket.getsockname()[1]
        try:
            self._grpc = GrpcPort(settings, endpoints, self._admission, hooks, listening)
        except BaseException:
            if self._socket:
                self._socket.close()
            raise
        self.grpc_address = self._grpc.address

    def start(self) -> None:
        self._grpc.start()
        if self._socket:
            self._http.start()
            self._http.listen(self._socket, self._https)

    def tokens_revoked(self) -> None:
        self._admission.recheck_streams()

    def stop(self, grace_seconds: float) -> None:
        http = threading.Thread(
            target=self._http.stop, args=(grace_seconds,), name="carpool-http-stop"
        )
        http.start()
        self._grpc.stop(grace_seconds)
        http.join()

    def close(self) -> None:
        self._grpc.close()
