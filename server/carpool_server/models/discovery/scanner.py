"""Scans a local source into models, versions and fingerprints."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from carpool_server.models.discovery.found import FoundModel, FoundVersion, Scan, unreadable
from carpool_server.models.discovery.layout import Finder, Permits
from carpool_server.models.discovery.needs import Needs
from carpool_server.models.discovery.references import NO_TRITON, TritonReader, references
from carpool_server.models.discovery.tree import LocalTree

MAX_WATCHED_ENTRIES = 2000
"""The most that one folder of a version's may hold and still be watched file by file."""


class Scanner:
    """Scans one file or folder as often as it is asked. One thread at a time may use it.

    Every scan lists the folders afresh, because mounted buckets do not keep folders' times. If
    nothing differs, it goes no further. A model file is opened only when it is new or has changed.
    """

    def __init__(
        self,
        path: str | Path,
        name: str | None = None,
        permits: Permits | None = None,
        triton: TritonReader = NO_TRITON,
    ) -> None:
        self._label_files = triton.label_files
        self._tree = LocalTree()
        self._finder = Finder(self._tree, str(Path(path).absolute()), name, permits)
        self._needs = Needs(
            self._tree, lambda file: self._references(file, references), MAX_WATCHED_ENTRIES
        )
        self._last: Scan | None = None
        # What files refer to, by fingerprint. Each scan carries over only the entries that it uses.
        self._known: dict[tuple[object, int], frozenset[str]] = {}
        self._known_before = self._known

    def forget(self) -> None:
        """Has the next scan start afresh, as it must once a permit has changed."""
        self._last = None

    def scan(self) -> Scan:
        """Never raises for what is, or is not, on disk: that comes back as problems."""
        if self._last and not self._tree.has_changed():
            return self._last
        self._tree.forget()
        self._last, self._known, self._known_before = None, {}, self._known
        scan = self._finder.find()
        scan = replace(scan, models={n: self._stamp_all(model) for n, model in scan.models.items()})
        if not scan.read_errors():  # One may pass, and leave no trace in a listing.
            self._last = scan
        return scan

    def _stamp_all(self, model: FoundModel) -> FoundModel:
        if config := model.triton_config:
            names = sorted(self._references(str(config), self._label_files))
            model = replace(model, label_files=tuple(config.parent / name for name in names))
        return replace(
            model,
            versions={n: _stamped(v, self._tree, self._needs) for n, v in model.versions.items()},
            settings_fingerprint=self._tree.fingerprint(model.settings_inputs),
        )

    def _references(self, file: str, read: Callable[[Path], frozenset[str]]) -> frozenset[str]:
        key = read, self._tree.fingerprint([file])
        found = self._known_before.get(key)
        self._known[key] = read(Path(file)) if found is None else found
        return self._known[key]


def look_again(version: FoundVersion) -> FoundVersion:
    """A version that a scan found, with the fingerprint that it has now. Any thread may ask."""
    tree = LocalTree()
    return _stamped(version, tree, local_needs(tree))


def local_needs(tree: LocalTree) -> Needs:
    return Needs(tree, lambda file: references(Path(file)), MAX_WATCHED_ENTRIES)


def _stamped(version: FoundVersion, tree: LocalTree, needs: Needs) -> FoundVersion:
    if version.path is None:
        return replace(version, fingerprint=hash(version.problem))
    try:
        files = needs.of(version, version.path)
    except OSError as error:
        problem = unreadable(str(error.filename or version.path), error)
        return replace(version, path=None, problem=problem, fingerprint=hash(problem))
    return replace(version, fingerprint=tree.fingerprint(files))
