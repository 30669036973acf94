"""Keeps a local copy of the models at a URL, and scans it."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from carpool_server.models.discovery.found import (
    Fault,
    FoundModel,
    FoundVersion,
    Problem,
    Scan,
    unreadable,
)
from carpool_server.models.discovery.layout import Finder
from carpool_server.models.discovery.model_file import HUB_CONFIG, with_chosen_files
from carpool_server.models.discovery.needs import Needs
from carpool_server.models.discovery.references import NO_TRITON, TritonReader, references
from carpool_server.models.discovery.scanner import Scanner
from carpool_server.models.remote.cache import Cache
from carpool_server.models.remote.tree import FROM_HUB_CACHE, RemoteTree
from carpool_server.models.remote.trust import Trust, is_hub
from carpool_server.models.sources import SourceError
from carpool_server.settings import ModelSettings

Select = Callable[[FoundModel], Collection[int]]
"""Picks the versions worth downloading. The model's settings files are on disk when it is asked."""
SettingsOf = Callable[[FoundModel], ModelSettings]


class RemoteScanner:
    """A `Scanner` for a URL.

    `refresh` waits on the network and `scan` never does, so a restart serves what is cached even
    when the URL is out of reach. One thread may refresh while another scans.
    """

    def __init__(
        self,
        url: str,
        name: str | None = None,
        cache_dir: Path | None = None,
        trusted: Callable[[], Collection[str]] = frozenset,
        settings_of: SettingsOf = lambda _: ModelSettings(),
        triton: TritonReader = NO_TRITON,
    ) -> None:
        self._cache = Cache(url, cache_dir)
        self._tree = RemoteTree(url, self._cache.files)
        hub_copy = self._tree.top if is_hub(url) else None
        self._trust = Trust(self._cache.code_record, hub_copy, self._tree.named_file, trusted)
        self._trust_scanned_with: object = None
        self._name, self.settings_of = name, settings_of
        self._finder = Finder(self._tree, self._tree.path, name, self._trust.permit)
        self._needs = Needs(self._tree, lambda file: references(self._get(file), triton), math.inf)
        self._scanner = Scanner(self._tree.path, name, self._trust.permit, triton)
        self.url = self._tree.shown(self._tree.path)
        """The URL without passwords or tokens."""
        # What the last refresh saw. Only `refresh` assigns it, and never changes it in place.
        self._remote = Scan(problem=Problem(Fault.UNREADABLE, f"{self.url} is not downloaded yet"))
        self._listed: Mapping[str, FoundModel] = {}  # The same, before anything is downloaded.
        self._in_use: set[Path] = set()

    def scan(self) -> Scan:
        """What is in the cache, with the problems that keep anything else out of it."""
        if (trust := self._trust.state()) != self._trust_scanned_with:
            self._trust_scanned_with = trust
            self._scanner.forget()
        remote, models = self._remote, dict(self._scanner.scan().models)
        for name, model in remote.models.items():
            faulty = {n: self._shown(v) for n, v in model.versions.items() if v.problem}
            local = models.get(name)
            if local and local.versions:
                models[name] = replace(local, versions=faulty | dict(local.versions))
            elif faulty or model.problem:
                problem = self._reworded(model.problem)
                models[name] = replace(local or model, versions=faulty, problem=problem)
        for name, model in self._listed.items():
            if local := models.get(name):
                models[name] = self._with_news(local, remote.models.get(name, model), model)
        if models:
            return Scan(models)
        nothing = Problem(Fault.EMPTY, f"no version of {self.url} is in the cache")
        return Scan(problem=self._reworded(remote.problem) or nothing)

    def refresh(self, select: Select | None = None) -> None:
        """Downloads what is new or changed, and drops what is gone.

        Versions that `select` leaves out are not downloaded, but are kept up to date if they
        once were. Raises `SourceError` if anything could not be fetched; the rest still is, and
        what was cached in its place stays.
        """
        try:
            # The hub's cache may be older than ours, or have only some of the files.
            may_use_hub_cache = True
            if self._cache.files.exists():
                with self._cache.writing():
                    self._recall_trust()
                    stamps = self._cache.stamps()
                    may_use_hub_cache = all(stamp.endswith(FROM_HUB_CACHE) for stamp in stamps)
            self._tree.reconnect(may_use_hub_cache)
            scan = self._finder.find()
            if not scan.problem:
                self._listed = scan.models
                with self._cache.writing():
                    scan = self._mirror(scan, select)
        except OSError as error:
            message = f"cannot fetch {self.url}: {error.strerror}"
            place = f" ({error.filename!r})" if error.filename else ""
            scan = Scan(problem=Problem(Fault.UNREADABLE, message + place))
        self._remote = scan
        problems = [scan.problem] if scan.problem else scan.read_errors()
        if problems:
            raise SourceError(self._tree.shown(problems[0].message))

    def _recall_trust(self) -> None:
        self._trust.recall()
        if self._trust.is_undecided:  # Without a record, the copies show what was served.
            copies = Scanner(self._tree.path, self._name).scan().models
            self._trust.begin(copies)
            for model in copies.values():
                self._trust.decide(model)
            self._trust.end(())

    def _with_news(self, local: FoundModel, remote: FoundModel, listed: FoundModel) -> FoundModel:
        """Adds what only the listing shows: versions on their way, and code that was left there."""
        notes = [*local.notes, *remote.notes]
        for number, version in remote.versions.items():
            is_cached = number in local.versions and local.versions[number].path
            if is_cached and version.problem and version.problem.fault is Fault.UNTRUSTED:
                notes.append(f"the copy in the cache is served, since {version.problem.message}")
        shown = tuple(map(self._tree.shown, notes))
        return replace(
            local,
            remote_versions=frozenset(listed.versions).difference(local.versions),
            notes=shown,
        )

    def _mirror(self, scan: Scan, select: Select | None) -> Scan:
        self._in_use = set()
        self._trust.recall()
        self._trust.begin(scan.models)
        models = {name: self._mirror_model(model, select) for name, model in scan.models.items()}
        self._trust.end([name for name in models if Scan({name: models[name]}).read_errors()])
        in_doubt = {place for model in models.values() for place in _places_in_doubt(model)}
        self._cache.prune(
            lambda file: file in self._in_use or not in_doubt.isdisjoint([file, *file.parents])
        )
        if not Scan(models).read_errors():
            self._cache.drop_partial_downloads()
        return Scan(models)

    def _mirror_model(self, model: FoundModel, select: Select | None) -> FoundModel:
        # Settings go first, so that no version is ever loaded without them.
        if problem := self._publish(model.path, partial(self._settings_files, model)):
            return replace(model, versions={}, problem=problem)
        settings = self.settings_of(model)
        model = replace(model, permit=self._trust.permit(model.name))
        model = with_chosen_files(model, settings.execution, self._tree)
        self._trust.decide(model, is_pipeline=settings.graph is not None)
        selected = select(model) if select else model.versions
        versions = dict(model.versions)
        for number, version in sorted(versions.items(), reverse=True):
            path = version.path
            if path is None or not (number in selected or path.exists()):
                continue
            if problem := self._publish(path, partial(self._version_files, version, path)):
                versions[number] = replace(version, path=None, problem=problem)
        return replace(model, versions=versions)

    def _settings_files(self, model: FoundModel) -> list[str]:
        return [needed for file in model.settings_files for needed in self._needs.follow(str(file))]

    def _version_files(self, version: FoundVersion, path: Path) -> list[str]:
        files = self._needs.of(version, path)
        if path.parent.name == "onnx":
            # Without it, a scan of the copy would take `onnx` for the model's name.
            files += self._needs.under(str(path.parent.parent), [HUB_CONFIG])
        return files

    def _publish(self, path: Path, list_files: Callable[[], list[str]]) -> Problem | None:
        """Brings a set of files up to date: all of them or none."""
        try:
            files = list_files()
            for file in files:
                self._get(file)
        except OSError as error:
            self._cache.discard()
            return unreadable(str(path), error)
        self._cache.publish()
        self._in_use.update(map(Path, files))
        return None

    def _get(self, file: str) -> Path:
        return self._cache.get(file, self._tree.stamp(file), partial(self._tree.download, file))

    def _shown(self, version: FoundVersion) -> FoundVersion:
        problem = self._reworded(version.problem)
        return replace(version, problem=problem, fingerprint=hash(problem))

    def _reworded(self, problem: Problem | None) -> Problem | None:
        return problem and replace(problem, message=self._tree.shown(problem.message))


def _places_in_doubt(model: FoundModel) -> list[Path]:
    """Folders whose copies stay as they are, because what should replace them is not clear."""
    if model.is_in_doubt:
        return [model.path.parent if model.path.is_file() else model.path]
    return [
        version.folder
        for version in model.versions.values()
        if version.problem and version.problem.fault is not Fault.EMPTY
    ]
