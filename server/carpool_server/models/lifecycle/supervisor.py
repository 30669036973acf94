"""Carries out what each `ModelState` decides, and publishes the outcome in the registry.

Loads and unloads run on `Workers`, and report back under the lock, which guards every `ModelState`
and orders all writes to the registry. Nothing slow runs under that lock.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from functools import partial

from carpool_batching import Code, SessionError
from carpool_batching.core.cpus import usable_cpus
from carpool_server.backends import LoadError
from carpool_server.common.names import listed
from carpool_server.models.catalog.catalog import Catalog
from carpool_server.models.lifecycle.budget import PATIENCE_SECONDS, MemoryBudget
from carpool_server.models.lifecycle.change_log import log_changes
from carpool_server.models.lifecycle.memory import Sweeper, mapping_large_blocks
from carpool_server.models.lifecycle.model_state import ModelState
from carpool_server.models.lifecycle.workers import Workers
from carpool_server.models.recipes import Offer, Recipe
from carpool_server.serving.footprint import footprint
from carpool_server.serving.registry import ModelEntry, Registry
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.sleeping import SleepingVersion

logger = logging.getLogger(__name__)

TICK_SECONDS = 0.25
"""How often what depends on the time is checked, during start-up or while a caller waits."""
# How long `close` waits for loads that are under way. Their results are thrown away.
_LOAD_GRACE_SECONDS = 1.0


class _NoThread(LoadError):
    """It never began, since loads that had hung held every thread."""


class Supervisor:
    """It asks the catalog only to fetch a version, and whether it still is. Neither blocks."""

    def __init__(
        self,
        catalog: Catalog,
        load: Callable[[Recipe], tuple[ServedVersion, Recipe] | LoadError],
        timeout_s: float,
        registry: Registry,
    ) -> None:
        self.stopping = threading.Event()
        self._catalog = catalog
        self._attempt_load = load
        self._timeout_s = timeout_s
        self._registry = registry
        self._loads = Workers("carpool-load", size=max(2, min(usable_cpus(), 4)))
        self._unloads = Workers("carpool-unload", size=4)
        self._openings = Workers("carpool-wake", size=2)
        self._sweeper = Sweeper(self.stopping)
        self._budget: MemoryBudget | None = None
        if limit := registry.memory_budget:
            self._budget = MemoryBudget(
                *(limit, self._used, self._unload_one),
                *(lambda: [copy for _, copy in self._may_sleep()], self.stopping),
            )
        self._lock = threading.Condition()  # Guards the rest.
        self._models: dict[str, ModelState] = {}
        # The loads that hold a thread, given up on or not, and when each began.
        self._running: dict[int, tuple[ModelState, Recipe, float]] = {}
        self._closing: dict[int, ServedVersion] = {}

    @property
    def is_loading(self) -> bool:
        return not self._loads.wait_until_idle(0)

    def observe(self, offers: Mapping[str, Offer], only: str | None) -> None:
        """Takes in a poll, for one model or for all."""
        with self._lock:
            names = [only] if only is not None else list({**self._models, **offers})
            for name in names:
                if name in offers and name not in self._models:
                    self._models[name] = ModelState(name, partial(self._step_is_due, name))
            models = [self._models[name] for name in names if name in self._models]
            now = time.monotonic()
            self._advance([m for m in models if m.observe(offers.get(m.name), now)])

    def settle(self) -> None:
        self._wait_until(self._is_settled)

    def load(self, name: str) -> ModelEntry:
        """Returns once the model's loads have ended, well or not."""
        with self._lock:
            model = self._model(name)
            model.held, model.is_wanted = False, True
            for copy in model.copies:
                if isinstance(copy, SleepingVersion):
                    copy.room.is_asked = True
            model.retry(LoadError)
            self._advance([model])
            self._wait_until(lambda: self._is_settled(name))
            return model.entry()

    def unload(self, name: str) -> None:
        with self._lock:
            model = self._model(name)
            model.held = True
            self._advance([model])
            self._wait_until(lambda: not model.is_closing)

    def give_up_on_hung_loads(self) -> None:
        """Fails those that are past their time, and those that such loads leave no thread for."""
        limit = self._timeout_s
        overdue = LoadError(f"it was still loading after {limit:g} s, which is load_timeout_s")
        with self._lock:
            failed = []
            for model, recipe, began in self._running.values():
                if model.awaits(recipe) and time.monotonic() > began + limit:
                    model.failed(recipe, overdue)
                    failed.append(model)
            self._advance(failed + self._fail_loads_without_a_thread())

    def relieve_stuck_versions(self) -> None:
        """Moves the requests that wait behind a long run to the version that takes over."""
        with self._lock:
            models = [
                model for model in self._models.values() if model.has_tryouts or model.is_awaited
            ]
            self._advance(models)  # A version that can no longer answer is no longer protected.
            outgoing = list(self._closing.values())
            outgoing += [version for model in models for version in model.entry().versions.values()]
        for version in outgoing:
            version.hand_over_if_stuck()

    def unload_idle_versions(self, now: float) -> None:
        with self._lock:
            for model, copy in self._may_sleep():
                limit = model.offer and model.offer.policy.idle_unload_s
                if limit and now - copy.meters.last_used >= limit and model.is_idle(copy):
                    self._put_to_sleep(model, copy, f"it has had no request for {limit:g} s")
        if self._budget:
            self._budget.enforce()

    def close(self, timeout: float) -> bool:
        with self._lock:
            models = [] if self.stopping.is_set() else self._models.values()
            served = [copy for model in models for copy in model.copies]
            rooms = [room for model in models for room in model.rooms]
            self.stopping.set()
            self._lock.notify_all()
            to_abort = [*served, *self._closing.values()]
        for room in rooms:
            room.abort()
        for version in to_abort:
            version.abort()
        for version in served:
            self._unloads.submit(version.close)
        closed = self._unloads.wait_until_idle(timeout)
        self._loads.wait_until_idle(min(timeout, _LOAD_GRACE_SECONDS))
        return closed

    def _may_sleep(self) -> list[tuple[ModelState, ServedVersion]]:
        """The least recently used comes first."""
        with self._lock:
            models = () if self.stopping.is_set() else self._models.values()
            found = [(model, copy) for model in models for copy in model.may_sleep]
        return sorted(found, key=lambda pair: pair[1].meters.last_used)

    def _put_to_sleep(self, model: ModelState, copy: ServedVersion, why: str) -> None:
        logger.info("Model %s version %d sleeps, as %s", model.name, copy.number, why)
        model.sleep(copy, partial(self._registry.resolve, model.name, copy.number))
        self._advance([model])

    def _unload_one(self, spare_latest: bool) -> bool:
        with self._lock:
            found = self._may_sleep()[: -1 if spare_latest else None]
            if not (idle := next((pair for pair in found if pair[0].is_idle(pair[1])), None)):
                return False
            self._put_to_sleep(*idle, "memory_budget has no room for it")
            key = id(idle[1])
            del found, idle
            self._lock.wait_for(lambda: key not in self._closing, PATIENCE_SECONDS)
            return True

    def _used(self) -> int:
        with self._lock:
            copies = [copy for model in self._models.values() for copy in model.copies]
            copies += self._closing.values()
        return footprint(copies)

    def _fail_loads_without_a_thread(self) -> list[ModelState]:
        hung = [m.name for m, recipe, _ in self._running.values() if not m.awaits(recipe)]
        if len(hung) < self._loads.max_threads:
            return []
        failure = _NoThread(
            f"all {len(hung)} loading threads are stuck in loads of {listed(sorted(set(hung)))} "
            "that never ended; it is tried again if one ends, or else restart the server"
        )
        waiting = [model for model in self._models.values() if model.loading]
        for model in waiting:
            for recipe in model.loading:
                model.failed(recipe, failure)
        return waiting

    def _step_is_due(self, name: str) -> None:
        with self._lock:
            if model := self._models.get(name):
                self._advance([model])

    def _model(self, name: str) -> ModelState:
        self._registry.entry(name)  # Raises for a name that is unknown.
        return self._models[name]

    def _is_settled(self, name: str | None = None) -> bool:
        models = (m for m in self._models.values() if name in (None, m.name))
        return not (self._catalog.is_fetching(name) or any(model.loading for model in models))

    def _may_yet_load(self, names: Iterable[str]) -> bool:
        """Whether any of these models, or any that they wait for, is being fetched or loaded."""
        wanted = list(names)
        for name in wanted:  # It grows as it is walked.
            if model := self._models.get(name):
                wanted += model.waiting_for.difference(wanted)
            elif self._catalog.is_fetching():
                return True
        return not all(map(self._is_settled, wanted))

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        with self._lock:
            while not condition():
                if self.stopping.is_set():
                    raise SessionError(Code.UNAVAILABLE, "the server is shutting down")
                self._lock.wait(TICK_SECONDS)

    def _advance(self, models: Iterable[ModelState]) -> None:
        """Steps the models that something has happened to, then the pipelines that may care."""
        if self.stopping.is_set():
            return
        while changed := self._step(models):
            pipelines = [m for m in self._models.values() if m.is_pipeline]
            models = [
                pipeline
                for pipeline in pipelines
                if sum(pipeline.neighbour_changed(n) for n in changed if n != pipeline.name)
            ]
        for model in self._models.values():
            if model.is_pipeline and (lacks := model.waiting_for) and not self._may_yet_load(lacks):
                model.report_failures()
        if not self._registry.started.is_set() and self._is_settled():
            self._registry.finish_start()
        self._lock.notify_all()

    def _step(self, models: Iterable[ModelState]) -> list[str]:
        """Returns the names of those that now route requests differently."""
        steps = {model: model.step() for model in models}
        rooms = [room for model in steps for room in model.rooms_to_open(self._may_yet_load)]
        before = {m: self._registry.entries.get(m.name, ModelEntry(name=m.name)) for m in steps}
        after = {model: entry for model in steps if (entry := model.entry()) != before[model]}
        if after:
            self._registry.publish(*after.values())
        for model, entry in after.items():
            log_changes(before[model], entry)
        for room in rooms:
            self._openings.submit(room.open)
        for model, (to_load, to_close) in steps.items():
            for version in to_close:
                self._closing[id(version)] = version
                self._unloads.submit(partial(self._unload, model, id(version)))
            for recipe in to_load:
                is_on_demand = recipe.wakes or model.is_awaited
                self._loads.submit(partial(self._load, model, recipe, is_on_demand))
            if fallbacks := model.fallbacks_to_fetch:
                self._catalog.fetch(model.name, fallbacks)
            if model.offer is None and not model.is_closing:
                del self._models[model.name]
                self._registry.remove(model.name)
        return [m.name for m, entry in after.items() if _routes(entry) != _routes(before[m])]

    def _load(self, model: ModelState, recipe: Recipe, is_on_demand: bool) -> None:
        budget = self._budget if recipe.found.path else None
        with budget.room_for(recipe, is_on_demand) if budget else nullcontext():
            self._load_now(model, recipe)

    def _load_now(self, model: ModelState, recipe: Recipe) -> None:
        with self._lock:
            if self.stopping.is_set() or not model.awaits(recipe):
                return
            self._running[id(recipe)] = model, recipe, (began := time.monotonic())
        with mapping_large_blocks():
            outcome = self._attempt_load(recipe)
        with self._lock:
            del self._running[id(recipe)]
            is_wanted = model.awaits(recipe) and not self.stopping.is_set()
            if is_wanted and isinstance(outcome, LoadError):
                model.failed(recipe, outcome)
            elif is_wanted and isinstance(outcome, tuple):
                model.loaded(*outcome)
                took = time.monotonic() - began
                logger.info("Model %s version %d loaded in %.2f s", model.name, recipe.number, took)
            everyone = self._models.values()
            self._advance([model] if is_wanted else [m for m in everyone if m.retry(_NoThread)])
        if isinstance(outcome, tuple) and not is_wanted:
            outcome[0].close()
        if isinstance(outcome, LoadError) or not is_wanted:
            self._sweeper.request()

    def _unload(self, model: ModelState, key: int) -> None:
        """It takes a key, so that no job, frame or traceback outlives the version and holds it."""
        number, was_asleep = self._closing[key].number, type(self._closing[key]) is SleepingVersion
        try:
            self._closing[key].close()
        finally:
            with self._lock:
                del self._closing[key]
                model.closed(number)
                now = model.entry().versions.get(number)
                if not (now and (was_asleep or isinstance(now, SleepingVersion))):
                    copy = "'s old copy" if now else ""
                    logger.info("Model %s version %d%s unloaded", model.name, number, copy)
                self._advance([model])
            self._sweeper.request()


def _routes(entry: ModelEntry) -> object:
    return entry.versions, entry.default, entry.labels, entry.unopened
