"""Whether the server should be restarted, and whether it should be sent requests."""

from collections.abc import Callable

from carpool_batching import Scheduler
from carpool_server.backends import cuda_faults
from carpool_server.common.text import bounded_text
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.registry import Registry
from carpool_server.settings import ServerSettings

# The lane only hands requests on, so a turn this long means that it is stuck.
_LANE_STALL_SECONDS = 30.0


class Health:
    def __init__(
        self, registry: Registry, scheduler: Scheduler, gateway: Gateway, settings: ServerSettings
    ) -> None:
        self._strict = settings.strict_start
        self._is_guarded = bool(settings.auth.tokens_file or settings.tls.client_ca)
        self._registry = registry
        self._scheduler = scheduler
        self._gateway = gateway
        self.stopping = False
        """Set before the gateway drains, so that balancers can turn away first."""
        self.lane_stalled_seconds: Callable[[], float] = lambda: 0.0

    def why_not_live(self) -> str | None:
        """Names a fault that only a restart mends."""
        if self.lane_stalled_seconds() > _LANE_STALL_SECONDS:
            return "the thread that takes gRPC requests has died or is stuck"
        if dead := self._scheduler.dead_threads():
            return f"thread {dead[0]} has died"
        if cuda_faults.ruins:
            return cuda_faults.ruins[0]
        for version in self._registry.served_versions():
            execution = version.settings.execution
            # A worker process that hangs is replaced, which takes a little longer than the limit.
            limit = execution.run_timeout_s * (3 if version.isolated else 1)
            if version.longest_run_seconds() > limit:
                return f"a run of model {version.name!r} has taken over {limit:g} s"
        return None

    def why_not_ready(self) -> str | None:
        if self.stopping or self._gateway.draining:
            return "the server is shutting down"
        if not self._registry.started.is_set():
            return "models are loading"
        if self._strict:
            # Only until it has once held. A bad model added later reaches every replica at once.
            entries = self._registry.entries.values()
            if self._registry.source_errors or any(not entry.takes_requests for entry in entries):
                return "a model did not load"
            self._strict = False
        if reason := self._registry.why_nothing_is_served():
            return f"no model can answer; {bounded_text(reason)}"
        return self.why_not_live()

    def for_anyone(self, reason: str) -> str:
        """A probe needs no token, and a reason may name models and files, or quote their errors."""
        return "the status page has the reason" if self._is_guarded else reason

    def is_ready(self) -> bool:
        return self.why_not_ready() is None
