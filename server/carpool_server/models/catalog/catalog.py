"""Turns the sources and the settings files into an `Offer` for each model.

Doubt never takes anything away: a model that cannot be read, or whose settings cannot, keeps the
offer that it had, with the reason added. One thread at a time may call `look` or `configure`.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from carpool_server.models.catalog.config_file import ConfigFile
from carpool_server.models.catalog.model_settings import read_settings
from carpool_server.models.catalog.watches import LocalWatch, RemoteWatch
from carpool_server.models.discovery.found import Fault, FoundModel, Problem, Scan, by_name
from carpool_server.models.discovery.model_file import with_chosen_files
from carpool_server.models.discovery.references import TritonReader
from carpool_server.models.discovery.scanner import look_again
from carpool_server.models.discovery.tree import LocalTree, fingerprint
from carpool_server.models.recipes import Offer, make_offer
from carpool_server.models.remote.mirror import RemoteScanner
from carpool_server.models.sources import Source, SourceError, with_configured
from carpool_server.settings import (
    ConfiguredModel,
    ModelSettings,
    ServerSettings,
    SettingsError,
    writers,
)

logger = logging.getLogger(__name__)


@dataclass
class _Known:
    """What was worked out for a model, and from what, so that an idle poll repeats none of it."""

    offer: Offer = field(default_factory=Offer)
    offer_from: object = None
    settings: ModelSettings | None = None
    """The last that could be read."""
    settings_from: tuple[int, ConfiguredModel | None, object] | None = None
    settings_error: str = ""
    settings_note: str = ""
    was_missing: bool = False
    told: Collection[str] = ()


class Catalog:
    def __init__(
        self,
        settings: ServerSettings,
        flags: Mapping[str, Any],
        config_file: Path | None,
        triton: TritonReader,
        on_refresh: Callable[[], object],
    ) -> None:
        self._settings = settings
        self._flags = flags
        # A pipe, as in `--config <(...)`, can be read only once.
        self._config = ConfigFile(config_file) if config_file and config_file.is_file() else None
        self._triton = triton
        self._on_refresh = on_refresh
        self._given: Sequence[Source] = ()
        # Other threads read these two, so they are replaced and never changed.
        self._watches: Mapping[Source, LocalWatch | RemoteWatch] = {}
        self._scans: Mapping[Source, Scan] = {}
        self._problems: dict[Source, Problem | None] = {}
        self._have_had_models: set[Source] = set()
        self._known: defaultdict[str, _Known] = defaultdict(_Known)

    @property
    def suspects_a_removal(self) -> bool:
        """Whether a model was missing from the last look, and goes if it is from the next."""
        return any(known.was_missing for known in self._known.values())

    def remotes(self, name: str | None = None) -> list[RemoteWatch]:
        """With `name`, only those that the model comes from."""
        return [
            watch
            for source, watch in self._watches.items()
            if isinstance(watch, RemoteWatch)
            and (name in (None, source.name) or name in self._scans.get(source, Scan()).models)
        ]

    def is_fetching(self, name: str | None = None) -> bool:
        return any(remote.is_busy for remote in self.remotes(name))

    def fetch(self, name: str, versions: Set[int]) -> None:
        """Starts to download these of an offer's `remote_versions`."""
        for remote in self.remotes(name):
            remote.fetch(name, versions)

    def configure(self, sources: Sequence[Source], models: Mapping[str, ConfiguredModel]) -> None:
        """If it raises `SourceError`, nothing has changed."""
        settings = self._settings.model_copy(update={"models": dict(models)})
        old, trusted = self._watches, {source: self._trusted(source) for source in self._watches}
        new = {s: old.get(s) or self._watch(s) for s in with_configured(sources, settings)}
        self._given, self._settings, self._watches = sources, settings, new
        self._problems = {s: problem for s, problem in self._problems.items() if s in new}
        for source, watch in {**old, **new}.items():
            if isinstance(watch, RemoteWatch) and source not in new:
                watch.stop()
            elif isinstance(watch, RemoteWatch) and source not in old:
                watch.start()
            elif isinstance(watch, RemoteWatch) and trusted[source] != self._trusted(source):
                watch.request_refresh()

    def look(self, *, at_start: bool = False, patient: bool = True) -> dict[str, Offer]:
        """`at_start`, it raises `SourceError` for a path that cannot be read.

        While `patient`, a model must be missing twice running, as it may be about to be replaced.
        It pauses where a settings file has changed, to see that the writing is over.
        """
        self._follow_config_file()
        found = before = self._find(at_start)
        if any(map(self._has_new_settings_files, found.values())):
            writers.pause()
            found = self._find(at_start)
        offers = {}
        for name, model in found.items():
            seen = before[name].settings_fingerprint if name in before else None
            offers[name] = self._offer(model, seen == model.settings_fingerprint)
        for name, known in list(self._known.items()):
            offer = offers.get(name)
            missing = known.offer.recipes and not (offer and offer.recipes)
            known.was_missing = bool(missing) and patient and not known.was_missing
            if known.was_missing:
                offers[name], known.offer_from = known.offer, None
            elif offer:
                known.offer = offer
            else:
                del self._known[name]
        return offers

    def _watch(self, source: Source) -> LocalWatch | RemoteWatch:
        if source.is_remote:
            scanner = RemoteScanner(
                source.location,
                source.name,
                self._settings.cache_dir,
                partial(self._trusted, source),
                self._settings_or_defaults,
                self._triton,
            )
            return RemoteWatch(scanner, self._settings, self._on_refresh)
        return LocalWatch(source, self._triton)

    def _trusted(self, source: Source) -> set[str]:
        """A table with a `path` is about that source alone. Fetching threads ask too."""
        return {
            name
            for name, model in self._settings.models.items()
            if model.trust_remote_code and (model.path is None or name == source.name)
        }

    def _follow_config_file(self) -> None:
        if self._config and (settings := self._config.read_if_changed()):
            try:
                self.configure(self._given, settings.models)
            except SourceError as error:
                logger.error("The settings stay as they were: %s", error)

    def _find(self, at_start: bool) -> dict[str, FoundModel]:
        self._scans = {s: self._scan(s, w, at_start) for s, w in self._watches.items()}
        found = by_name(model for scan in self._scans.values() for model in scan.models.values())
        for name, configured in self._settings.models.items():
            if name not in found and configured.graph:
                found[name] = FoundModel(name, Path(name))
        return found

    def source_errors(self) -> list[str]:
        """Of the last look. An emptied repository is at fault, unless clients manage it."""
        self._have_had_models = {
            s for s, scan in self._scans.items() if scan.models or s in self._have_had_models
        }
        expected = set() if self._settings.model_management else self._have_had_models
        return [
            scan.problem.message
            for source, scan in self._scans.items()
            if scan.problem and (scan.problem.fault is not Fault.EMPTY or source in expected)
        ]

    def _has_new_settings_files(self, model: FoundModel) -> bool:
        read_from = self._known[model.name].settings_from
        if read_from is None or model.is_in_doubt:
            return False
        return model.settings_fingerprint != read_from[0]

    def _scan(self, source: Source, watch: LocalWatch | RemoteWatch, at_start: bool) -> Scan:
        scan = watch.scan()
        problem, before = scan.problem, self._problems.get(source)
        self._problems[source] = problem
        if problem is None:
            return scan
        unreadable = problem.fault is Fault.UNREADABLE
        if unreadable and at_start and not source.is_remote:
            raise SourceError(problem.message)
        names = {*self._scans.get(source, Scan()).models, source.name or ""} - {""}
        if not (unreadable and names):
            if problem != before:
                logger.log(logging.ERROR if unreadable else logging.WARNING, "%s", problem.message)
            return scan
        return Scan({n: FoundModel(n, Path(source.location), problem=problem) for n in names})

    def _offer(self, model: FoundModel, settings_are_still: bool) -> Offer:
        known = self._known[model.name]
        if model.problem and model.is_in_doubt:
            known.offer_from = None
            return replace(known.offer, error=model.problem.message)
        self._update_settings(model, known, settings_are_still)
        settings = known.settings
        if settings is None:
            return Offer(error=known.settings_error)
        model = _with_chosen_files(model, settings)
        offer_from = model, known.settings_from, fingerprint(settings.warmup.files)
        if offer_from == known.offer_from:
            return known.offer
        notes = [*model.notes, known.settings_note]
        for note in dict.fromkeys(notes):
            if note and note not in known.told:
                logger.warning("Model %s: %s", model.name, note)
        offer, known.offer_from, known.told = make_offer(model, settings), offer_from, notes
        if known.offer.recipes and offer.policy != known.offer.policy:
            for remote in self.remotes(model.name):
                remote.request_refresh()
        return replace(offer, error=known.settings_error or offer.error)

    def _update_settings(self, model: FoundModel, known: _Known, are_still: bool) -> None:
        settings_from = (
            model.settings_fingerprint,
            self._settings.models.get(model.name),
            model.permit,
        )
        if settings_from == known.settings_from:
            return
        settings, note, problem = known.settings, known.settings_note, ""
        try:
            settings, note = self._read_settings(model)
        except SettingsError as error:
            problem = str(error)
        except Exception as error:  # Even so, one model's file must not end the others' poll.
            logger.exception("Reading the settings of model %s raised", model.name)
            problem = f"its settings cannot be read: {error!r}"
        are_still &= fingerprint(model.settings_inputs) == model.settings_fingerprint
        if are_still or known.settings_from is None:
            known.settings, known.settings_error = settings, problem
            known.settings_from, known.settings_note = settings_from, note

    def _read_settings(self, model: FoundModel) -> tuple[ModelSettings, str]:
        return read_settings(model, self._settings, self._flags, self._triton)

    def _settings_or_defaults(self, model: FoundModel) -> ModelSettings:
        """It runs on a fetching thread."""
        try:
            return self._read_settings(model)[0]
        except SettingsError:
            return ModelSettings()  # So that the model shows up, with its error.


def _with_chosen_files(model: FoundModel, settings: ModelSettings) -> FoundModel:
    chosen = with_chosen_files(model, settings.execution, LocalTree())
    if chosen is model:
        return model
    versions = {
        number: version if version is model.versions[number] else look_again(version)
        for number, version in chosen.versions.items()
    }
    return replace(chosen, versions=versions)
