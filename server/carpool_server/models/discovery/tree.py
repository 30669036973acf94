"""The little that discovery needs from a file system, so that it works on remote ones too.

Paths are absolute strings, because a scan handles thousands a second and `Path`s are slow to make.
"""

import os
import re
import stat
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Protocol, TypeVar

from carpool_server.backends import MODEL_SUFFIXES, PICKLE_SUFFIXES

_Seen = TypeVar("_Seen", bound=Hashable)

_IGNORED = re.compile(
    r"\..*|.*~|.*\.(tmp|temp|part|partial|crdownload|incomplete|bak|swp|log|pyc)|nohup\.out"
    r"|Thumbs\.db|desktop\.ini",
    re.DOTALL,
)
_IGNORED_FOLDER = re.compile(
    r"__pycache__|__MACOSX|lost\+found|@eaDir|\$RECYCLE\.BIN|System Volume Information|_temporary"
    r"|te?mp([-_.]?[0-9]+)?|tmp[-_.].*|tmp[a-z0-9_]{8}|.*[-_]tmp",
    re.DOTALL,
)


class Listing(NamedTuple):
    """The sorted names in a folder, less hidden and temporary ones."""

    files: tuple[str, ...]
    folders: tuple[str, ...]

    @classmethod
    def of(cls, files: Iterable[str], folders: Iterable[str]) -> "Listing":
        kept = (name for name in folders if not _IGNORED_FOLDER.fullmatch(name))
        return cls(_visible(files), _visible(kept))


def _visible(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted([name for name in names if not _IGNORED.fullmatch(name)]))


class Tree(Protocol):
    """Both methods follow symbolic links, and raise `OSError` where they cannot tell."""

    def list(self, folder: str) -> Listing: ...

    def is_folder(self, path: str) -> bool: ...


def is_file(tree: Tree, path: str) -> bool:
    try:
        return not tree.is_folder(path)
    except (FileNotFoundError, NotADirectoryError):
        return False


def split(path: str) -> tuple[str, str]:
    """Returns the folder that holds `path`, and the name in it."""
    folder, _, name = path.rpartition("/")
    return folder or "/", name


def split_suffix(name: str) -> tuple[str, str]:
    """Returns a file name's stem, and its suffix in lower case."""
    stem, dot, suffix = name.rpartition(".")
    return (stem, dot + suffix.lower()) if dot else (name, "")


class LocalTree:
    """Remembers what it has seen. Checking that again costs far less than making sense of it."""

    def __init__(self) -> None:
        self._seen: set[tuple[Callable[[str], Hashable], str, Hashable]] = set()

    def list(self, folder: str) -> Listing:
        return Listing.of(*self._see(_entries, folder))

    def is_folder(self, path: str) -> bool:
        return self._see(_is_folder, path)

    def fingerprint(self, files: Iterable[str | Path]) -> int:
        """Changes when any of the files is written, replaced, made or removed. With none, 0."""
        stamps = []
        for file in map(str, files):
            with suppress(OSError):
                stamps.append((file, self._see(_stamp, file)))
        return hash(tuple(stamps)) if stamps else 0

    def has_changed(self) -> bool:
        """Whether anything that was asked since `forget` would now get another answer."""
        return any(_answer(look, path) != seen for look, path, seen in self._seen)

    def forget(self) -> None:
        self._seen.clear()

    def _see(self, look: Callable[[str], _Seen], path: str) -> _Seen:
        try:
            seen = look(path)
        except OSError as error:
            self._seen.add((look, path, error.strerror))
            raise
        self._seen.add((look, path, seen))
        return seen


def fingerprint(files: Iterable[str | Path]) -> int:
    return LocalTree().fingerprint(files)


def _answer(look: Callable[[str], Hashable], path: str) -> Hashable:
    try:
        return look(path)
    except OSError as error:
        return error.strerror


def _entries(folder: str) -> tuple[tuple[str, ...], tuple[str, ...]]:
    files, folders = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            try:
                if entry.is_file():
                    files.append(entry.name)
                    continue
                if entry.is_dir():
                    folders.append(entry.name)
                    continue
            except OSError:
                pass
            if entry.is_symlink():
                # A link to a volume that is away must show as unreadable, not as deleted.
                wanted = (*MODEL_SUFFIXES, *PICKLE_SUFFIXES, ".ubj", ".toml", ".pb", ".pbtxt")
                (files if entry.name.lower().endswith(wanted) else folders).append(entry.name)
    return tuple(files), tuple(folders)


def _is_folder(path: str) -> bool:
    return stat.S_ISDIR(os.stat(path).st_mode)  # noqa: PTH116


def _stamp(file: str) -> tuple[int, ...]:
    # The mode and owner are in, so that a load that lacked permission is retried once it has it.
    info = os.stat(file)  # noqa: PTH116
    return info.st_size, info.st_mtime_ns, info.st_ino, info.st_mode, info.st_uid, info.st_gid
