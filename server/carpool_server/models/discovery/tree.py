"""The little that discovery needs from a file system, so that it works on remote ones too.

Paths are absolute strings, because a scan handles thousands a second and `Path`s are slow to make.
"""

import os
import re
import stat
from collections.abc import Iterable
from typing import NamedTuple, Protocol

from carpool_server.backends import MODEL_SUFFIXES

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
    def list(self, folder: str) -> Listing:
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
                    wanted = (*MODEL_SUFFIXES, ".toml", ".pb", ".pbtxt")
                    (files if entry.name.lower().endswith(wanted) else folders).append(entry.name)
        return Listing.of(files, folders)

    def is_folder(self, path: str) -> bool:
        return stat.S_ISDIR(os.stat(path).st_mode)  # noqa: PTH116
