"""Both ports, served by the crate."""

import logging
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from typing import Any

from carpool_batching.core.cpus import usable_cpus
from carpool_server.settings import ServerSettings
from carpool_server.transports.admission import Admission
from carpool_server.transports.aiohttp.app import HttpApp
from carpool_server.transports.calls import Endpoints, Hooks, Lesson, Ports, Teach
from carpool_server.transports.compiled import _front
from carpool_server.transports.compiled.lane import Lane
from carpool_server.transports.descriptors import descriptors_for_a_port
from carpool_server.transports.detour import Detour
from carpool_server.transports.errors import (
    SHUTTING_DOWN,
    ListenError,
    as_status,
    for_the_caller,
)
from carpool_server.transports.ports import (
    Listening,
    Tls,
    address,
    listen,
    listen_for_http,
    listen_on_path,
)

logger = logging.getLogger(__name__)

# A thread that is busy in Python would otherwise keep the lane waiting for 5 ms, turn after turn.
_SWITCH_INTERVAL_SECONDS = 200e-6
# One of the crate's threads takes in about as many small requests as this many cores can serve.
_CORES_PER_THREAD = 4
_MOST_THREADS = 8
# They start only when needed. A call that loads a model holds one for as long as that takes.
_MOST_COLD_THREADS = 1024
_DRAIN_STEP_SECONDS = 0.1


class CompiledPorts(Ports):
    def __init__(
        self, settings: ServerSettings, endpoints: Endpoints, hooks: Hooks, listening: Listening
    ) -> None:
        self._settings, self._endpoints, self._hooks = settings, endpoints, hooks
        self._listening = listening
        for name in listening.grpc_options:
            logger.warning('gRPC\'s %.200r is ignored, unless transport = "python"', name)
        # Each listening socket, with whether it is gRPC's and its TLS.
        self._sockets: list[tuple[socket.socket, bool, Tls | None]] = []
        with ExitStack() as on_failure:
            on_failure.callback(self._close_sockets)
            self._open_sockets()
            on_failure.pop_all()
        self._admission = Admission(settings, endpoints, hooks)
        self._detour = Detour(hooks.after_turn, partial(hooks.turned_away, "decoding"))
        self._cold_threads = ThreadPoolExecutor(_MOST_COLD_THREADS, "carpool-grpc")
        self._cold = threading.Thread(target=self._serve_cold, name="carpool-cold", daemon=True)
        self._http = HttpApp(settings, endpoints, hooks, self._teacher, _front.CERTIFIED)
        # Orders each lesson or token that the crate is given against the forgetting of them all.
        self._forgetting = threading.Lock()
        self._generation = 0
        self._front = _front.Front(self._options(), time.monotonic())
        on_the_lane = self._detour.for_the_lane(endpoints)
        self._lane = Lane(self._front, on_the_lane, self._admission, hooks, self._teacher)

    def start(self) -> None:
        sys.setswitchinterval(_SWITCH_INTERVAL_SECONDS)
        self.models_changed()
        self._http.start()
        self._lane.thread.start()
        self._cold.start()
        try:
            for each, is_grpc, tls in self._sockets:
                each.setblocking(False)
                self._front.listen(each.fileno(), each.family == socket.AF_UNIX, is_grpc, tls)
        except ValueError as error:
            self.stop(0)
            self.close()
            advice = "check that the key and certificates are PEM and belong together"
            raise ListenError(f"cannot listen with TLS ({error}): {advice}") from None
        finally:
            self._close_sockets()

    def stalled_seconds(self) -> float:
        is_running = self._front.is_running() and self._cold.is_alive()
        return self._lane.stalled_seconds() if is_running else float("inf")

    def models_changed(self) -> None:
        """What JSON means depends on the model's dtypes, so every template is learned again."""
        with self._forgetting:
            self._generation += 1
            self._front.forget_templates()
            self._front.expect_replies(min(self._hooks.largest_answer(), 2**32))

    def tokens_revoked(self) -> None:
        with self._forgetting:
            self._front.forget_tokens()
        self._admission.recheck_streams()

    def stop(self, grace_seconds: float) -> None:
        ends = time.monotonic() + grace_seconds
        self._front.drain(0, False)
        # Again and again, for a stream that was on its way in at the first time.
        while (left := ends - time.monotonic()) > 0:
            self._lane.drain_streams()
            if self._front.drain(min(left, _DRAIN_STEP_SECONDS), False):
                break
        self._front.drain(1, True)
        self._http.stop()

    def close(self) -> None:
        self._front.close()
        self._lane.thread.join()
        self._cold.join()
        self._detour.close()
        self._cold_threads.shutdown()
        self._front.forget_templates()  # They hold the server, where no collector can see it.

    def _open_sockets(self) -> None:
        settings, listening = self._settings, self._listening
        if listening.http_port:
            port = listen_for_http(settings, listening.http_port_flag)
            self._sockets.append((port, False, listening.http_tls))
            self.http_port = port.getsockname()[1]
        if path := listening.grpc_socket:
            self._sockets.append((listen_on_path(path), True, listening.grpc_tls))
            self.grpc_address = f"unix:{path}"
        if listening.grpc_port:
            port = listen(settings.host, settings.port, "--port")
            self._sockets.append((port, True, listening.grpc_tls))
            self.grpc_address = address(settings.host, port.getsockname()[1])

    def _close_sockets(self) -> None:
        while self._sockets:
            self._sockets.pop()[0].close()

    def _options(self) -> object:
        settings, endpoints = self._settings, self._endpoints
        return SimpleNamespace(
            hot=list(endpoints.hot),
            cold=list(endpoints.cold),
            streams=list(endpoints.streams),
            probes=set(endpoints.probes),
            asks_for_tokens=self._hooks.guard is not None,
            uncommon_headers=["content-encoding", *endpoints.uncommon_headers],
            not_started=as_status(SHUTTING_DOWN)[2],
            max_request_bytes=settings.max_request_bytes,
            max_bytes_in_flight=max(settings.max_bytes_in_flight, settings.max_request_bytes),
            max_connections=settings.max_connections,
            max_descriptors=descriptors_for_a_port(),
            read_timeout_s=settings.read_timeout_s,
            idle_timeout_s=settings.idle_timeout_s,
            max_connection_age_s=settings.max_connection_age_s,
            threads=min(_MOST_THREADS, -(-usable_cpus() // _CORES_PER_THREAD)),
        )

    def _teacher(self, path: str) -> Teach:
        """For a request that is about to be decoded."""
        return partial(self._learn, path, self._generation)

    def _learn(self, path: str, generation: int, lesson: Lesson) -> None:
        with self._forgetting:
            if generation == self._generation:
                self._front.learn(path, *lesson)

    def _serve_cold(self) -> None:
        """What a stuck lane must not hold up."""
        while (events := self._front.take(True)) is not None:
            while events:
                try:
                    self._handle_cold(*events.pop(0))
                except Exception:
                    logger.exception("A request could not be taken in")

    def _handle_cold(self, name: str, *arguments: Any) -> None:
        if name == "call":
            self._cold_threads.submit(self._answer, *arguments)
        elif name == "ask":
            self._check_token(*arguments)
        elif name == "connection":
            self._http.adopt(socket.socket(fileno=arguments[0]))
        elif name == "turned_away":
            self._hooks.turned_away(*arguments)
        elif name == "warning":
            logger.warning("%s", *arguments)

    def _answer(self, path: str, callers: _front.Callers, payload: bytes, _deadline: float) -> None:
        try:
            if not callers.any_gone():
                callers.reply([self._endpoints.cold[path](payload)])
        except Exception as error:
            callers.fail(*as_status(for_the_caller(error)))

    def _check_token(self, path: str, callers: _front.Callers, is_grpc: bool) -> None:
        assert self._hooks.guard is not None
        with self._forgetting:
            if (refusal := self._hooks.guard(path, *callers.headers("authorization"))) is None:
                callers.let_in(path)
                return
        if is_grpc:  # An HTTP request goes on to its route, whose refusal is counted.
            self._hooks.turned_away("token")
        callers.fail(*as_status(refusal))
