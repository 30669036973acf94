"""Finds models, loads them and publishes them in the registry."""

import logging
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from carpool_batching import Scheduler
from carpool_server.backends import LoadError
from carpool_server.models.found import FoundModel
from carpool_server.models.loader import load_version
from carpool_server.models.registry import ModelEntry, Registry, State, VersionStatus
from carpool_server.models.repository import Scanner
from carpool_server.models.sources import Source, SourceError
from carpool_server.settings import ServerSettings, SettingsError, read_model_settings

logger = logging.getLogger(__name__)


class ModelManager:
    """`flags` are model settings from the command line, such as `{"batching": {...}}`."""

    def __init__(
        self,
        sources: Sequence[Source],
        settings: ServerSettings,
        flags: Mapping[str, Any],
        registry: Registry,
        scheduler: Scheduler,
    ) -> None:
        self._sources = sources
        self._settings = settings
        self._flags = flags
        self._registry = registry
        self._scheduler = scheduler
        self._thread: threading.Thread | None = None

    def start(self) -> None:
        """Raises `SourceError` for a source that cannot be used, then loads in the background."""
        models: list[FoundModel] = []
        for source in self._sources:
            scan = Scanner(source.location, source.name).scan()
            if scan.problem:
                raise SourceError(scan.problem.message)
            models += scan.models.values()
        for model in models:
            self._registry.publish(ModelEntry(name=model.name))
        self._thread = threading.Thread(target=self._load_all, args=(models,), daemon=True)
        self._thread.start()

    def close(self, timeout: float) -> bool:
        """Fails what is still queued and unloads everything. False if a model is still running."""
        if self._thread:
            self._thread.join(timeout)
        versions = self._registry.served_versions()
        for version in versions:
            version.abort()
        closing = threading.Thread(
            target=lambda: list(map(type(versions[0]).close, versions)) if versions else None,
            daemon=True,
        )
        closing.start()
        closing.join(timeout)
        return not closing.is_alive()

    def _load_all(self, models: Sequence[FoundModel]) -> None:
        for model in models:
            self._registry.publish(self._load(model))
        self._registry.finish_start()

    def _load(self, model: FoundModel) -> ModelEntry:
        if model.problem:
            return ModelEntry(name=model.name, error=model.problem.message)
        number = max(model.versions)
        found = model.versions[number]
        try:
            if found.path is None:
                raise LoadError(found.problem.message if found.problem else "")
            settings = read_model_settings(
                model.name, self._settings, file=model.settings_file, flags=self._flags
            )
            version = load_version(model.name, number, found.path, settings, self._scheduler)
        except (LoadError, SettingsError) as error:
            logger.error("Model %s did not load: %s", model.name, error)
            statuses = {number: VersionStatus(State.FAILED, str(error))}
            return ModelEntry(name=model.name, statuses=statuses)
        statuses = {number: VersionStatus(State.READY)}
        return ModelEntry(
            name=model.name, versions={number: version}, default=number, statuses=statuses
        )
