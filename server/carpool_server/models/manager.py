"""Keeps the registry in step with the sources: the threads around `Catalog` and `ModelState`.

One thread polls. Loads and unloads run on `Workers`, and report back under the lock, which guards
every `ModelState` and orders all writes to the registry. Nothing slow runs under that lock.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from carpool_batching import Code, Scheduler, SessionError
from carpool_batching.cpus import usable_cpus
from carpool_server.models.lifecycle.attempts import Loaded, LoadHooks, Loading
from carpool_server.models.lifecycle.catalog import Catalog
from carpool_server.models.lifecycle.change_log import log_changes
from carpool_server.models.lifecycle.memory import Sweeper, mapping_large_blocks
from carpool_server.models.lifecycle.model_state import ModelState
from carpool_server.models.lifecycle.version_state import Attempt, Failure
from carpool_server.models.lifecycle.workers import Workers
from carpool_server.models.registry import ModelEntry, Registry
from carpool_server.models.served import ServedVersion
from carpool_server.models.sources import Source, with_configured
from carpool_server.settings import ConfiguredModel, ServerSettings

__all__ = ["LoadHooks", "ModelManager"]

logger = logging.getLogger(__name__)

# How often time limits are checked when there are no polls, or while a caller waits.
_TICK_SECONDS = 0.25
# How long `close` waits for loads that are under way. Their results are thrown away.
_LOAD_GRACE_SECONDS = 1.0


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
        hooks: LoadHooks | None = None,
        config_file: Path | None = None,
    ) -> None:
        configured = with_configured([], settings)
        self._sources = [source for source in sources if source not in configured]
        self._settings = settings
        self._registry = registry
        self._loading = Loading(registry, scheduler, hooks or LoadHooks())
        self._stopping = threading.Event()
        self._loads = Workers("carpool-load", size=max(2, min(usable_cpus(), 4)))
        self._unloads = Workers("carpool-unload", size=4)
        self._sweeper = Sweeper(self._stopping)
        self._polling = threading.RLock()  # Guards the catalog. Taken before the lock, never after.
        self._catalog = Catalog(settings, flags, config_file, registry, self._after_refresh)
        self._lock = threading.Condition()
        self._models: dict[str, ModelState] = {}
        self._closing: dict[int, ServedVersion] = {}

    @property
    def is_loading(self) -> bool:
        """Whether a thread is inside a load, even one that has been given up on."""
        return not self._loads.wait_until_idle(0)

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
        self._wait_until(self._is_settled)

    def load(self, name: str) -> None:
        """Serves a model as its files are now, undoing `unload` and retrying what had failed."""
        for remote in self._catalog.remotes(name):
            remote.request_refresh()
        self._poll(only=name, patient=False)
        with self._lock:
            model = self._model(name)
            model.held = False
            model.forgive()
            self._advance([model])
            self._wait_until(lambda: self._is_settled(name))
            entry = model.entry()
        errors = [entry.error, *(s.error for _, s in sorted(entry.statuses.items(), reverse=True))]
        if any(errors) or not entry.versions:
            reason = next(filter(None, errors), "it was unloaded meanwhile")
            raise SessionError(Code.FAILED_PRECONDITION, f"model {name!r} did not load: {reason}")

    def unload(self, name: str) -> None:
        """Returns once the model has answered its requests. Only `load` brings it back."""
        with self._lock:
            model = self._model(name)
            model.held = True
            self._advance([model])
            self._wait_until(lambda: not model.is_closing)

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
        with self._lock:
            already_closed = self._stopping.is_set()
            self._stopping.set()
            self._lock.notify_all()
            served = [] if already_closed else self._registry.served_versions()
            to_abort = [*served, *self._closing.values()]
        for remote in self._catalog.remotes():
            remote.stop()
        for version in to_abort:
            version.abort()
        for version in served:
            self._unloads.submit(version.close)
        closed = self._unloads.wait_until_idle(timeout)
        self._loads.wait_until_idle(min(timeout, _LOAD_GRACE_SECONDS))
        return closed

    def _model(self, name: str) -> ModelState:
        self._registry.entry(name)  # Raises for a name that is unknown.
        return self._models[name]

    def _is_settled(self, name: str | None = None) -> bool:
        models = (m for m in self._models.values() if name in (None, m.name))
        busy = any(remote.is_busy for remote in self._catalog.remotes(name))
        return not (busy or any(model.attempts for model in models))

    def _may_yet_load(self, names: Iterable[str]) -> bool:
        """Whether any of these models, or any that they wait for, is being fetched or loaded."""
        wanted = list(names)
        for name in wanted:  # It grows as it is walked.
            if model := self._models.get(name):
                wanted += model.waiting_for.difference(wanted)
            elif any(remote.is_busy for remote in self._catalog.remotes()):
                return True
        return not all(map(self._is_settled, wanted))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._lock:
            while not condition():
                if self._stopping.is_set():
                    raise SessionError(Code.UNAVAILABLE, "the server is shutting down")
                self._lock.wait(_TICK_SECONDS)

    def _watch(self) -> None:
        interval = self._settings.poll_interval_s
        next_poll = time.monotonic() + interval
        while True:
            longest = 1.0 if self._registry.started.is_set() else _TICK_SECONDS
            pause = min(longest, next_poll - time.monotonic()) if interval else longest
            if self._stopping.wait(max(0.0, pause)):
                return
            try:
                if interval and time.monotonic() >= next_poll:
                    next_poll = time.monotonic() + interval
                    next_poll = self._timed_poll(interval)
                self._fail_overdue_loads()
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
            if self._stopping.is_set():
                return
            offers = self._catalog.look(**how)
            with self._lock:
                names = [only] if only is not None else list({**self._models, **offers})
                for name in filter(offers.__contains__, names):
                    if name not in self._models:
                        self._models[name] = ModelState(name)
                models = [self._models[name] for name in names if name in self._models]
                self._advance([model for model in models if model.observe(offers.get(model.name))])

    def _fail_overdue_loads(self) -> None:
        limit = self._settings.load_timeout_s
        overdue = Failure(f"it was still loading after {limit:g} s, which is load_timeout_s")
        with self._lock:
            cutoff, late = time.monotonic() - limit, {}
            for model in self._models.values():
                for attempt in model.attempts:
                    if attempt.started is not None and attempt.started < cutoff:
                        model.failed(attempt, overdue)
                        late[model.name] = model
            self._advance(late.values())

    def _advance(self, models: Iterable[ModelState]) -> None:
        """Steps the models that something has happened to, then the pipelines that may care."""
        if self._stopping.is_set():
            return
        while changed := self._step(models):
            pipelines = [m for m in self._models.values() if m.offer and m.offer.is_pipeline]
            models = [
                pipeline
                for pipeline in pipelines
                if sum(pipeline.neighbour_changed(n) for n in changed if n != pipeline.name)
            ]
        for model in self._models.values():
            if model.waiting_for and not self._may_yet_load(model.waiting_for):
                model.report_failures()
        if not self._registry.started.is_set() and self._is_settled():
            self._registry.finish_start()
        self._lock.notify_all()

    def _step(self, models: Iterable[ModelState]) -> list[str]:
        """Returns the names of those that now route requests differently."""
        steps = {model: model.step() for model in models}
        before = {m: self._registry.entries.get(m.name, ModelEntry(name=m.name)) for m in steps}
        after = {model: entry for model in steps if (entry := model.entry()) != before[model]}
        if after:
            self._registry.publish(*after.values())
        for model, entry in after.items():
            log_changes(before[model], entry)
            # The version to fall back on may not be in the cache. The fetching thread learns of
            # the failure from the registry, so it is woken only now.
            if entry.failed_versions - before[model].failed_versions:
                for remote in self._catalog.remotes(model.name):
                    remote.request_refresh()
        for model, step in steps.items():
            for version in step.close:
                self._closing[id(version)] = version
                self._unloads.submit(partial(self._unload, model, id(version)))
            for attempt in step.load:
                self._loads.submit(partial(self._load, model, attempt))
            if model.offer is None and not model.is_closing:
                del self._models[model.name]
                self._registry.remove(model.name)
        return [m.name for m, entry in after.items() if _routes(entry) != _routes(before[m])]

    def _load(self, model: ModelState, attempt: Attempt) -> None:
        with self._lock:
            if self._stopping.is_set() or not model.owns(attempt):
                return
            attempt.started = started = time.monotonic()
        with mapping_large_blocks():
            outcome = self._loading.run(attempt)
        with self._lock:
            is_wanted = model.owns(attempt) and not self._stopping.is_set()
            if is_wanted:
                self._record(model, attempt, outcome, time.monotonic() - started)
                self._advance([model])
        if isinstance(outcome, Loaded) and not is_wanted:
            outcome.served.close()
        if isinstance(outcome, Failure) or not is_wanted:
            self._sweeper.request()

    def _record(
        self, model: ModelState, attempt: Attempt, outcome: Loaded | Failure, seconds: float
    ) -> None:
        if isinstance(outcome, Loaded):
            model.loaded(attempt, *outcome)
            logger.info("Model %s version %d loaded in %.2f s", model.name, attempt.number, seconds)
            return
        model.failed(attempt, outcome)

    def _unload(self, model: ModelState, key: int) -> None:
        """It takes a key, so that no job, frame or traceback outlives the version and holds it."""
        number = self._closing[key].number
        try:
            self._closing[key].close()
        finally:
            with self._lock:
                del self._closing[key]
                model.closed(number)
                copy = "'s old copy" if number in model.entry().versions else ""
                logger.info("Model %s version %d%s unloaded", model.name, number, copy)
                self._advance([model])
            self._sweeper.request()


def pause_between_polls(interval: float, cpu_seconds: float) -> float:
    """Keeps polling to 2% of a core where twice the interval allows that, and always to 20%."""
    return max(interval, min(50 * cpu_seconds, 2 * interval), 4 * cpu_seconds)


def _routes(entry: ModelEntry) -> object:
    return entry.versions, entry.default, entry.labels
