"""Puts the server together from its parts, and takes it apart in order."""

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from prometheus_client import CollectorRegistry, ProcessCollector

from carpool_batching import PoolOptions, Scheduler
from carpool_server.dropin.tf_serving.model_config import Reloader
from carpool_server.dropin.triton.metrics import TritonCollector
from carpool_server.dropin.triton.reader import TRITON_READER
from carpool_server.models.lifecycle.memory import IdleTrimmer
from carpool_server.models.manager import LoadHooks, ModelManager
from carpool_server.models.sources import Source
from carpool_server.observability.access_log import log_requests, log_turned_away
from carpool_server.observability.metrics import ServerCollector
from carpool_server.observability.monitor import Monitor
from carpool_server.observability.routes import operator_endpoints
from carpool_server.observability.status import Status
from carpool_server.observability.tracing import tracing_if_asked
from carpool_server.observability.turned_away import TurnedAway
from carpool_server.protocols import kserve, mlflow, native, openapi, text, tf_serving
from carpool_server.protocols.standard.health import HealthService
from carpool_server.protocols.standard.reflection import reflection_endpoints
from carpool_server.serving.access import Access
from carpool_server.serving.answer_sizes import largest_for_one_row
from carpool_server.serving.following import knowing_callers
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.health import Health
from carpool_server.serving.registry import Registry
from carpool_server.serving.sequences import Sequences
from carpool_server.settings import ServerSettings
from carpool_server.transports.calls import Endpoints, Hooks
from carpool_server.transports.choice import open_ports
from carpool_server.transports.ports import Listening, address
from carpool_server.transports.tls import read_tls

if TYPE_CHECKING:  # Only `carpool tf-serving` pays for importing it.
    from carpool_server.dropin.tf_serving.stand_in import StandIn

logger = logging.getLogger(__name__)

# After the grace, how much longer a model gets to return before it is abandoned.
_UNLOAD_SECONDS = 5.0


class Server:
    """`flags` are settings for every model, below those of its own: `{"batching": {...}}`."""

    def __init__(
        self,
        sources: Sequence[Source],
        settings: ServerSettings,
        flags: Mapping[str, Any] | None = None,
        *,
        hooks: LoadHooks | None = None,
        config_file: Path | None = None,
        listening: Listening | None = None,
        stand_in: "StandIn | None" = None,
    ) -> None:
        self.settings = settings
        self._sources = sources
        self._stand_in = stand_in
        self.http_address: str | None = None
        self.access = Access(settings.auth)
        tls, listening = read_tls(settings.tls), listening or Listening()
        self._listening = replace(listening, grpc_tls=listening.grpc_tls or tls, http_tls=tls)
        self.scheduler = Scheduler(
            {
                n: PoolOptions.fitting(p.threads, p.intra_op_threads)
                for n, p in settings.pools.items()
            }
        )
        self.registry = Registry()
        self.gateway = Gateway(self.registry, self.scheduler)
        self.sequences = Sequences(self.gateway, settings.auth.tokens_file is not None)
        self.registry.submit_step = self.sequences.submit
        self.health = Health(self.registry, self.scheduler, self.gateway, settings)
        self._grpc_health = HealthService(self.health.is_ready, settings.read_timeout_s)
        self.manager = ModelManager(
            sources,
            settings,
            flags or {},
            self.registry,
            self.scheduler,
            triton=TRITON_READER,
            hooks=hooks,
            config_file=config_file,
        )
        self._turned_away = TurnedAway(log_turned_away if settings.access_log else None)
        self.monitor = Monitor(self.gateway, self.scheduler, self._turned_away)
        self.status = Status(self.registry, self.scheduler, self.health, self.monitor)
        self.metrics = CollectorRegistry()
        self.metrics.register(self._turned_away)
        self.metrics.register(self.monitor.stalls)
        self.metrics.register(ServerCollector(self.registry, self.scheduler, self.gateway.unrouted))
        ProcessCollector(namespace="carpool", registry=self.metrics)
        self._tracing = tracing_if_asked()
        if self._tracing:
            self.metrics.register(self._tracing)
            self.gateway.followers.append(self._tracing.follow)
        if settings.access_log:
            self.gateway.followers.append(log_requests)
        if settings.triton.metrics:
            self.metrics.register(TritonCollector(self.registry))
        if stand_in:
            stand_in.join(self.manager, self.registry, self.metrics)

    @classmethod
    def standing_in(cls, stand_in: "StandIn") -> Self:
        """A server in the place of `tensorflow_model_server`."""
        setup, hooks = stand_in.setup, stand_in.hooks
        flags, listening = setup.model_flags, setup.listening
        return cls([], setup.settings, flags, hooks=hooks, listening=listening, stand_in=stand_in)

    @property
    def grpc_address(self) -> str:
        return self.ports.grpc_address

    @property
    def http_scheme(self) -> str:
        return "https" if self._listening.http_tls else "http"

    def endpoints(self) -> list[Endpoints]:
        """What is served: one entry for each protocol."""
        served = [
            operator_endpoints(self.health, self.metrics, self.registry.model_metrics, self.status),
            native.endpoints(self.gateway, self.sequences, self.settings.max_request_bytes),
            text.endpoints(self.gateway, self.health, self.settings.max_request_bytes),
            kserve.endpoints(
                self.gateway, self.sequences, self.health, self.manager, self.settings
            ),
            self._tf_serving_endpoints(),
            mlflow.endpoints(self.gateway, self.health),
        ]
        return [*served, openapi.endpoints(self.registry, served, self.access.has_tokens)]

    def _tf_serving_endpoints(self) -> Endpoints:
        if self._stand_in:
            return self._stand_in.endpoints(self.gateway)
        settings = self.settings
        roots = self._sources if settings.model_management else ()
        reloader = Reloader(self.manager, self.registry, roots, settings.models)
        options = tf_serving.Options(
            max_request_bytes=settings.max_request_bytes, tell_readiness=True
        )
        own = tf_serving.endpoints(self.gateway, reloader.handle_request, options)
        return text.with_model_list(self.gateway, own)

    def start(self) -> Self:
        """Opens both ports and returns. Models go on loading until `registry.started` is set."""
        if self._stand_in:
            self._stand_in.start(self.open_ports)
            if self._stand_in.setup.flags.enable_grpc_healthcheck_service:
                self._grpc_health.add_names(["PredictionService", "ModelService"])
            return self
        self.open_ports()
        try:
            self.manager.start()
        except BaseException:
            self.stop()
            raise
        return self

    def open_ports(self) -> None:
        endpoints = Endpoints.union(self.endpoints())
        if self.gateway.followers:
            endpoints = knowing_callers(endpoints)
        self._grpc_health.add_names(service.full_name for service in endpoints.services)
        endpoints = Endpoints.union([endpoints, self._grpc_health.endpoints()])
        endpoints = Endpoints.union([endpoints, reflection_endpoints(endpoints.services)])
        hooks = Hooks(
            guard=partial(self.access.refusal, endpoints) if self.access.has_tokens else None,
            after_turn=self.scheduler.wake,
            on_departures=self.gateway.drop_departed,
            turn_took=self.monitor.stalls.on_lane_turn,
            turned_away=self._turned_away.count,
            largest_answer=lambda: largest_for_one_row(self.registry.served_versions()),
        )
        self.ports = open_ports(self.settings, endpoints, hooks, self._listening)
        if self.ports.http_port is not None:
            self.http_address = address(self.settings.host, self.ports.http_port)
        self.registry.on_new_specs(self.ports.models_changed)
        self.registry.on_change(self._grpc_health.refresh)
        self.status.grpc = self.grpc_address, self._listening.grpc_tls is not None
        self.ports.start()
        self.health.lane_stalled_seconds = self.ports.stalled_seconds
        self.access.start(on_revoked=self.ports.tokens_revoked)
        self.monitor.start(IdleTrimmer().tick)
        if self._tracing:
            self._tracing.start()

    def stop(self) -> bool:
        """Answers what was accepted, within the grace. False if a model had to be abandoned."""
        if self.health.stopping:
            return True
        if self._stand_in:
            self._stand_in.stop()
        was_ready, self.health.stopping = self.health.is_ready(), True
        self._grpc_health.refresh()
        if was_ready:
            time.sleep(self.settings.drain_delay_s)
        self.gateway.draining = True
        self.ports.stop(self.settings.shutdown_grace_s)
        self.access.stop()
        self.monitor.stop()
        if self._tracing:
            self._tracing.stop()
        if not self.manager.close(_UNLOAD_SECONDS):
            logger.error("A model is still running, and is abandoned")
            return False
        self.ports.close()
        return True

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.stop()
