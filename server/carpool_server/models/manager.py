"""Keeps the registry in step with the sources.

One thread polls: the `Catalog` says what the files and settings offer, and the `Supervisor` loads
and unloads to match.
"""

import logging
import threading
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from carpool_batching import Code, Scheduler, SessionError
from carpool_server.models.catalog.catalog import Catalog
from carpool_server.models.discovery.references import TritonReader
from carpool_server.models.lifecycle.supervisor import TICK_SECONDS, Supervisor
from carpool_server.models.loading.attempts import LoadHooks, attempt_load
from carpool_server.models.loading.context import LoadContext
from carpool_server.models.sources import Source, with_configured
from carpool_server.serving.registry import Registry, State
from carpool_server.settings import ConfiguredModel, ServerSettings

__all__ = ["LoadHooks", "ModelManager"]

logger = logging.getLogger(__name__)


class ModelManager:
    """`flags` are model settings from the command line, such as `{"batching": {...}}`.

    `config_file` is where `settings` came from. Its tables of models are followed as they change.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        settings: ServerSettings,
        flags: Mapping[str, Any],
        registry: Registry,
        scheduler: Scheduler,
        *,
        triton: TritonReader,
        hooks: LoadHooks | None = None,
        config_file: Path | None = None,
    ) -> None:
        configured = with_configured([], settings)
        self._sources = [source for source in sources if source not in configured]
        self._settings = settings
        self._keeps_all = False
        self._registry = registry
        registry.memory_budget = settings.memory_budget
        # Guards the catalog. It is taken before the supervisor's lock, never after.
        self._polling = threading.RLock()
        self._catalog = Catalog(settings, flags, config_file, triton, self._after_refresh)
        context = LoadContext(scheduler, registry, settings.load_timeout_s, settings.cache_dir)
        load = partial(attempt_load, context=context, hooks=hooks or LoadHooks())
        self._supervisor = Supervisor(self._catalog, load, settings.load_timeout_s, registry)

    @property
    def is_loading(self) -> bool:
        """Whether a thread is inside a load, even one that has been given up on."""
        return self._supervisor.is_loading

    def start(self) -> None:
        """Raises `SourceError` for a source that cannot be used, then loads in the background."""
        with self._polling:
            self._catalog.configure(self._sources, self._settings.models)
            self._registry.downloading = bool(self._catalog.remotes())
            self._poll(at_start=True)
        threading.Thread(target=self._watch, name="carpool-poll", daemon=True).start()

    def poll(self) -> None:
        """Looks at the sources and settings now, and starts what they call for."""
        self._poll()

    def settle(self) -> None:
        """Waits until nothing is being fetched or loaded."""
        self._supervisor.settle()

    def load(self, name: str) -> None:
        """Serves a model as its files are now, undoing `unload` and retrying what had failed."""
        for remote in self._catalog.remotes(name):
            remote.request_refresh()
        self._poll(only=name, patient=False)
        entry = self._supervisor.load(name)
        errors = [entry.error, *(s.error for _, s in sorted(entry.statuses.items(), reverse=True))]
        if any(errors) or not entry.versions:
            reason = next(filter(None, errors), "it was unloaded meanwhile")
            raise SessionError(Code.FAILED_PRECONDITION, f"model {name!r} did not load: {reason}")

    def unload(self, name: str) -> None:
        """Returns once the model has answered its requests. Only `load` brings it back."""
        self._supervisor.unload(name)

    def unload_idle_versions(self, now: float) -> None:
        """Those past their `idle_unload_s`, and any that `memory_budget` has no room for."""
        if not self._keeps_all:
            self._supervisor.unload_idle_versions(now)

    def keep_all_loaded(self) -> None:
        """Returns once the models that load on demand have, too."""
        self._keeps_all = True
        for name, entry in self._registry.entries.items():
            if entry.unopened or State.SLEEPING in (s.state for s in entry.statuses.values()):
                self._supervisor.load(name)
        self.settle()

    def reconfigure(self, sources: Sequence[Source], models: Mapping[str, ConfiguredModel]) -> None:
        """Replaces the sources and the by-name settings, and returns when loading has settled.

        The registry says what came of it, also for a named path that cannot be read.
        """
        with self._polling:
            self._catalog.configure(sources, models)
            self._poll(patient=False)
        self.settle()

    def close(self, timeout: float) -> bool:
        """Fails what is still queued and unloads everything. False if a model is still running."""
        for remote in self._catalog.remotes():
            remote.stop()
        return self._supervisor.close(timeout)

    def _watch(self) -> None:
        interval = self._settings.poll_interval_s
        next_poll = time.monotonic() + interval
        while True:
            longest = 1.0 if self._registry.started.is_set() else TICK_SECONDS
            pause = min(longest, next_poll - time.monotonic()) if interval else longest
            if self._supervisor.stopping.wait(max(0.0, pause)):
                return
            try:
                if interval and time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + interval
                    next_poll = self._timed_poll(interval)
                self._supervisor.give_up_on_hung_loads()
                self._supervisor.relieve_stuck_versions()
                self.unload_idle_versions(time.monotonic())
            except Exception:
                logger.exception("Looking for changed models raised an unexpected error")

    def _timed_poll(self, interval: float) -> float:
        """Returns when the next one is due."""
        started = time.thread_time()
        with self._polling:
            self._poll()
            if self._catalog.suspects_a_removal:
                return time.monotonic() + interval / 2
        return time.monotonic() + pause_between_polls(interval, time.thread_time() - started)

    def _after_refresh(self) -> None:
        try:
            self._poll()
        except Exception:
            logger.exception("Looking for changed models raised an unexpected error")

    def _poll(self, only: str | None = None, **how: bool) -> None:
        with self._polling:
            if not self._supervisor.stopping.is_set():
                offers = self._catalog.look(**how)
                self._registry.source_errors = self._catalog.source_errors()
                self._supervisor.observe(offers, only)


def pause_between_polls(interval: float, cpu_seconds: float) -> float:
    """Keeps polling to 1% of a core where twice the interval allows that, and always to 20%."""
    return max(interval, min(100 * cpu_seconds, 2 * interval), 4 * cpu_seconds)
