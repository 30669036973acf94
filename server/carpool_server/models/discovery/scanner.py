"""Scans a local source into models, versions and fingerprints."""

import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from carpool_server.models.discovery.found import FoundModel, FoundVersion, Scan, unreadable
from carpool_server.models.discovery.layout import Finder
from carpool_server.models.discovery.needs import Needs
from carpool_server.models.discovery.references import references
from carpool_server.models.discovery.tree import LocalTree

MAX_WATCHED_ENTRIES = 2000
"""The most that one folder of a version's may hold and still be watched file by file."""

_Stamp = tuple[int, ...]


class Scanner:
    """Scans one file or folder as often as it is asked. One thread at a time may use it.

    Every scan lists the folders afresh, because mounted buckets do not keep folders' times. A
    model file is opened only when it is new or has changed.
    """

    def __init__(self, path: str | Path, name: str | None = None) -> None:
        tree = LocalTree()
        self._finder = Finder(tree, str(Path(path).absolute()), name)
        self._needs = Needs(tree, self._references, MAX_WATCHED_ENTRIES)
        # What files refer to. Each scan carries over only the entries that it uses.
        self._known: dict[tuple[str, _Stamp], frozenset[str]] = {}
        self._known_before = self._known

    def scan(self) -> Scan:
        """Never raises for what is, or is not, on disk: that comes back as problems."""
        self._known, self._known_before = {}, self._known
        scan = self._finder.find()
        return replace(scan, models={n: self._stamp_all(model) for n, model in scan.models.items()})

    def _stamp_all(self, model: FoundModel) -> FoundModel:
        return replace(
            model,
            versions={n: _stamped(version, self._needs) for n, version in model.versions.items()},
            settings_fingerprint=fingerprint(
                filter(None, (model.settings_file, model.triton_config))
            ),
        )

    def _references(self, file: str) -> frozenset[str]:
        key = file, _stamp(file)
        found = self._known_before.get(key)
        self._known[key] = references(Path(file)) if found is None else found
        return self._known[key]


def look_again(version: FoundVersion) -> FoundVersion:
    """A version that a scan found, with the fingerprint that it has now. Any thread may ask."""
    needs = Needs(LocalTree(), lambda file: references(Path(file)), MAX_WATCHED_ENTRIES)
    return _stamped(version, needs)


def _stamped(version: FoundVersion, needs: Needs) -> FoundVersion:
    if version.path is None:
        return replace(version, fingerprint=hash(version.problem))
    try:
        files = needs.of(version, version.path)
    except OSError as error:
        problem = unreadable(str(error.filename or version.path), error)
        return replace(version, path=None, problem=problem, fingerprint=hash(problem))
    return replace(version, fingerprint=fingerprint(files))


def fingerprint(files: Iterable[str | Path]) -> int:
    """Changes when any of the files is written, replaced, made or removed."""
    stamps = []
    for file in files:
        with suppress(OSError):
            stamps.append((file, _stamp(file)))
    return hash(tuple(stamps))


def _stamp(file: str | Path) -> _Stamp:
    # The mode and owner are in, so that a load that lacked permission is retried once it has it.
    info = os.stat(file)  # noqa: PTH116
    return info.st_size, info.st_mtime_ns, info.st_ino, info.st_mode, info.st_uid, info.st_gid
