"""Every file that a version needs: what is watched on disk, and what is fetched from afar."""

import errno
import posixpath
from collections.abc import Callable, Iterable
from pathlib import Path

from carpool_server.backends import (
    BOOSTER_SUFFIXES,
    MLMODEL,
    MODEL_SUFFIXES,
    PICKLE_SUFFIXES,
    SAVED_MODEL_FILES,
)
from carpool_server.backends.text.files import CONFIG, MAIN_FILES, MODULES
from carpool_server.models.discovery import text_files
from carpool_server.models.discovery.found import FoundVersion
from carpool_server.models.discovery.model_file import HUB_ROOT
from carpool_server.models.discovery.tree import LocalTree, Tree, split, split_suffix

_SAVED_MODEL_PARTS = (*SAVED_MODEL_FILES, "variables", "assets")
# TF Serving's warm-up records and batching parameters, which a version of any format may have.
_VERSION_EXTRAS = ("assets.extra", "batching_params.pbtxt")
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EACCES)
# Ends a loop of symbolic links.
_MAX_DEPTH = 12


class Needs:
    """`references` gives the relative paths that a file names. Folders of more than
    `max_entries` are left out, as too costly to go through again and again."""

    def __init__(
        self, tree: Tree, references: Callable[[str], Iterable[str]], max_entries: float
    ) -> None:
        self._tree = tree
        self._references = references
        self._max_entries = max_entries

    def of(self, version: FoundVersion, path: Path) -> list[str]:
        """Lists the files of the version whose model is at `path`."""
        extras = self.under(str(version.folder), _VERSION_EXTRAS) if version.owns_folder else []
        return list(dict.fromkeys(self._model_files(version, path) + extras))

    def _model_files(self, version: FoundVersion, path: Path) -> list[str]:
        text = str(path)
        suffix = split_suffix(split(text)[1])[1]
        if path.name in MAIN_FILES:
            return self._text_files(str(path.parent), with_weights=True)
        if suffix == ".onnx" and (root := self._text_root(version, path)):
            return self.follow(text) + self._text_files(root, with_weights=False)
        if path.name == MLMODEL and path != version.folder:
            return self._walk(split(text)[0]) or [text]
        if suffix in (*PICKLE_SUFFIXES, *BOOSTER_SUFFIXES) and path != version.folder:
            has_code = suffix in PICKLE_SUFFIXES and version.owns_folder
            nearby = self._walk(split(text)[0]) if has_code else []
            return [text, *(file for file in nearby if file.endswith(".py"))]
        if suffix not in MODEL_SUFFIXES or path == version.folder:
            return self.under(text, _SAVED_MODEL_PARTS)
        if suffix == ".py" and version.owns_folder and (files := self._walk(split(text)[0])):
            return files
        return self.follow(text)

    def _text_root(self, version: FoundVersion, onnx_file: Path) -> str | None:
        """The top of the text repository that the file is in, if it is in one."""
        folder = onnx_file.parent
        for root in map(str, [folder.parent, folder] if folder.name == "onnx" else [folder]):
            # Whoever may fetch a lone file from afar may not be allowed to list its folder.
            may_list = isinstance(self._tree, LocalTree) or HUB_ROOT.fullmatch(root)
            is_own = version.owns_folder and Path(root).is_relative_to(version.folder)
            if (may_list or is_own) and self.under(root, [CONFIG]):
                return root if text_files.has_tokenizer(self._tree.list(root)) else None
        return None

    def _text_files(self, root: str, with_weights: bool) -> list[str]:
        listing = self._tree.list(root)
        files = [f"{root}/{name}" for name in text_files.needed(listing, with_weights)]
        for step in (
            sorted(self._references(f"{root}/{MODULES}")) if MODULES in listing.files else ()
        ):
            try:
                inner = self._tree.list(f"{root}/{step}")
            except OSError as error:
                if error.errno not in _NO_SUCH_FILE:  # A Normalize step needs no folder.
                    raise
            else:
                files += [f"{root}/{step}/{name}" for name in text_files.needed(inner, True)]
        return files

    def under(self, folder: str, relative_paths: Iterable[str]) -> list[str]:
        """Lists those of the paths that exist, with all that is in any that are folders."""
        return [file for path in relative_paths for file in self._expand(f"{folder}/{path}")]

    def follow(self, first: str) -> list[str]:
        """Follows references from file to file, but never out of the first one's folder."""
        root = split(first)[0]
        inside = root.rstrip("/") + "/"
        files, tried = [first], {first}
        for file in files:
            if file != first and not file.endswith((".py", ".onnx")):
                continue
            for reference in sorted(self._references(file)):
                for folder in (root, split(file)[0]):
                    path = posixpath.normpath(posixpath.join(folder, reference))
                    if path not in tried and path.startswith(inside) and "\0" not in path:
                        found = [name for name in self._expand(path) if name not in tried]
                        tried.update(found, [path])
                        files += found
        return files

    def _expand(self, path: str) -> list[str]:
        try:
            return self._walk(path) if self._tree.is_folder(path) else [path]
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                return []
            raise

    def _walk(self, top: str) -> list[str]:
        files: list[str] = []
        folders = [(top, 0)]
        for folder, depth in folders:
            try:
                listing = self._tree.list(folder)
            except OSError as error:
                if error.errno in _NO_SUCH_FILE:
                    continue
                raise
            if depth and ("pyvenv.cfg" in listing.files or "conda-meta" in listing.folders):
                continue
            files += [f"{folder}/{name}" for name in listing.files]
            if depth < _MAX_DEPTH:
                folders += [(f"{folder}/{name}", depth + 1) for name in listing.folders]
            if len(files) + len(folders) > self._max_entries:
                return []
        return files
