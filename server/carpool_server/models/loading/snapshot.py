"""Keeps a version's files as they were when it was loaded, whatever happens to the originals.

The copies lie at their own absolute paths under a private root. Around a Python model's, all that
is not copied is a link to the original, so that every path from `__file__` leads where it did.
"""

import logging
import os
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from carpool_server.backends import PICKLE_SUFFIXES, LoadError
from carpool_server.backends.files import ModelFiles, Stamp, stamp
from carpool_server.backends.options import Frozen
from carpool_server.models.discovery.found import FoundVersion
from carpool_server.models.discovery.references import references
from carpool_server.models.discovery.scanner import MAX_WATCHED_ENTRIES, local_needs
from carpool_server.models.discovery.tree import LocalTree
from carpool_server.models.loading.scratch import Scratch

logger = logging.getLogger(__name__)

# For neighbours that the code does not name, but may yet read: a pickle's classes, `f"{n}.txt"`.
_MOST_NEARBY_BYTES = 32 << 20
_LOG_OR_HIDDEN_FILE = re.compile(r"[^/]+\.log|\.[^/]+\.\w+")


class Snapshot:
    """`owns_folder` is whether all that lies beside `path` belongs to the model."""

    def __init__(self, path: Path, owns_folder: bool) -> None:
        # The file itself may be a link into a cache, where it has no siblings.
        path = path.resolve() if path.is_dir() else path.parent.resolve() / path.name
        began = time.time_ns()
        version = FoundVersion(path if path.is_dir() else path.parent, owns_folder=owns_folder)
        try:
            needed = {Path(file) for file in local_needs(LocalTree()).of(version, path)}
        except OSError as error:
            raise LoadError(f"cannot load {path.name}: {type(error).__name__}: {error}") from error
        self._scratch: Scratch | None = None
        try:
            self._scratch = Scratch()
            self.files = _Copier(self._scratch).freeze(path, needed, began)
        except OSError as error:
            self.close()
            logger.warning("No copy of %s is kept (%s); set TMPDIR to allow one", path, error)
            self.files = ModelFiles(path, Frozen("", began), {file: stamp(file) for file in needed})

    def close(self) -> None:
        if self._scratch:
            self._scratch.close()


class _Copier:
    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch

    def freeze(self, path: Path, needed: set[Path], began: int) -> ModelFiles:
        files: Iterable[Path] = needed
        if path.suffix.lower() == ".py" and not path.is_dir():
            files = {path, *self._mirror(path.parent, needed)}
            for folder in path.parent.parents:
                self._link_entries(folder)
            self._link_logs(path.parent, [file for file in needed if file.suffix == ".py"])
        elif path.suffix.lower() in PICKLE_SUFFIXES and not path.is_dir():
            # Its classes may be in the modules beside it, which may read other files.
            near = self._mirror(path.parent, needed)
            files = {*needed, *(file for file in near if file.suffix == ".py")}
        uncopied: dict[Path, Stamp] = {}
        nearby: dict[Path, Stamp] = {}
        spare = _MOST_NEARBY_BYTES
        # Code first, then from small to large, since the room may run out.
        for file in sorted(files, key=lambda f: (f not in needed, f.suffix != ".py", _size(f))):
            copy, was = self._copy_of(file), stamp(file)
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.unlink(missing_ok=True)
            if file in needed:
                if not self._scratch.copy(file, copy):
                    _hold(file, copy)
                    uncopied[copy] = was
            elif _size(file) <= spare and self._scratch.copy(file, copy):
                spare -= _size(file)
            else:
                copy.symlink_to(file)
                nearby[copy] = was
        return ModelFiles(
            self._copy_of(path), Frozen(str(self._scratch.root), began), uncopied, nearby
        )

    def _mirror(self, top: Path, needed: set[Path]) -> list[Path]:
        """Makes the folders, links what is no part of any model, and returns the other files."""
        on_the_way = {folder for file in needed for folder in file.parents}
        files: list[Path] = []
        folders, room = [top], MAX_WATCHED_ENTRIES
        for folder in folders:
            self._copy_of(folder).mkdir(parents=True, exist_ok=True)
            try:
                listing = LocalTree().list(str(folder))
            except PermissionError:  # Its files may still be opened by name.
                files += [file for file in needed if file.parent == folder]
                continue
            files += [folder / name for name in listing.files]
            inner = set()
            for name in listing.folders:
                cost = 0 if folder / name in on_the_way else _cost_to_enter(folder / name, room)
                if cost <= room:
                    room -= cost
                    folders.append(folder / name)
                    inner.add(name)
            for entry in folder.iterdir():
                if entry.name not in inner and entry.name != "__pycache__":
                    self._copy_of(entry).symlink_to(entry)
        return files

    def _link_entries(self, folder: Path) -> None:
        with suppress(PermissionError):
            for entry in islice(folder.iterdir(), MAX_WATCHED_ENTRIES):
                with suppress(FileExistsError):
                    self._copy_of(entry).symlink_to(entry)

    def _link_logs(self, folder: Path, scripts: Iterable[Path]) -> None:
        """Logs and hidden files that the code names are written to the user's folder, if new."""
        for name in {name for script in scripts for name in references(script)}:
            if _LOG_OR_HIDDEN_FILE.fullmatch(name):
                with suppress(FileExistsError):
                    self._copy_of(folder / name).symlink_to(folder / name)

    def _copy_of(self, original: Path) -> Path:
        return self._scratch.root / original.relative_to("/")


def _cost_to_enter(folder: Path, room: int) -> int:
    """About its number of entries, or more than `room` if it is best left as a link."""
    with suppress(OSError):
        # A link may go round in a circle, and a mount may be /proc.
        if not folder.is_symlink() and not folder.is_mount():
            with os.scandir(folder) as entries:
                names = {entry.name for entry in islice(entries, room)}
            if not names & {"pyvenv.cfg", "conda-meta"}:
                return len(names) + 1
    return room + 1


def _hold(file: Path, link: Path) -> None:
    """A hard link outlasts the file's deletion or replacement, though not a write to it."""
    if file.suffix != ".py":  # An import would take it for a copy.
        with suppress(OSError):
            link.hardlink_to(file.resolve())
            return
    link.symlink_to(file)


def _size(file: Path) -> int:
    return (stamp(file) or (0,))[0]
