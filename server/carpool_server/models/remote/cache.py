"""One URL's folder in the cache, where files appear only whole and in whole sets.

    files/      the copies, which are scanned like any local source
    stamps/     for each copy, the remote stamp that it was made from
    code.json   how much each model may run
    partial/    downloads that were cut off, to be resumed
    staging/    files/ and stamps/ of the set being downloaded; thrown away after a crash
    ready/      staging/, renamed once complete; moved into place, after a crash too

A new folder arrives in one rename. Copies that have not changed are never touched, so their
fingerprints stay the same.
"""

import filecmp
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from carpool_server.backends import MLMODEL, MODEL_SUFFIXES
from carpool_server.common.cache import default_cache_dir


class Cache:
    """Everything but `files` is for use inside `writing`, which other processes wait for."""

    def __init__(self, url: str, cache_dir: Path | None) -> None:
        self._root = (cache_dir or default_cache_dir()).absolute() / _key(url.rstrip("/"))
        self.files = self._root / "files"
        self.code_record = self._root / "code.json"
        self._partial = self._root / "partial"
        self._staging, self._ready = self._root / "staging", self._root / "ready"

    @contextmanager
    def writing(self) -> Iterator[None]:
        from filelock import FileLock  # A server of local models starts sooner without it.

        self._root.mkdir(parents=True, exist_ok=True)
        with FileLock(self._root / "lock"):
            self._move_in()
            self.discard()
            yield

    def get(self, file: str, stamp: str, download: Callable[[Path], None]) -> Path:
        """Returns where a copy of `file` with that `stamp` is, after staging one if need be."""
        relative = Path(file).relative_to(self.files)
        for base in (self._root, self._staging):
            copy, record = base / "files" / relative, base / "stamps" / relative
            if copy.is_file() and record.is_file() and record.read_text("utf-8") == stamp:
                return copy
        draft = self._partial / f"{_key(str(relative))}.{_key(stamp)}"
        for outdated in set(self._partial.glob(f"{draft.stem}.*")) - {draft}:
            outdated.unlink()
        download(draft)
        filecmp.clear_cache()  # It goes by sizes and times, which two drafts may share.
        if Path(file).is_file() and filecmp.cmp(draft, file, shallow=False):
            draft.unlink()
            copy, record = Path(file), self._root / "stamps" / relative
        else:
            copy.parent.mkdir(parents=True, exist_ok=True)
            draft.replace(copy)
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(stamp, "utf-8")
        return copy

    def stamps(self) -> Iterator[str]:
        records = (self._root / "stamps").rglob("*")
        return (record.read_text("utf-8") for record in records if record.is_file())

    def drop_partial_downloads(self) -> None:
        shutil.rmtree(self._partial, ignore_errors=True)

    def publish(self) -> None:
        if self._staging.exists():
            self._staging.rename(self._ready)
            self._move_in()

    def discard(self) -> None:
        shutil.rmtree(self._staging, ignore_errors=True)

    def prune(self, keep: Callable[[Path], bool]) -> None:
        """Deletes the other copies, and the folders that this leaves empty."""
        for parent, _, names in os.walk(self.files, topdown=False):
            folder = Path(parent)
            records = self._root / "stamps" / folder.relative_to(self.files)
            for name in names:
                if not keep(folder / name):
                    (folder / name).unlink()
                    (records / name).unlink(missing_ok=True)
            with suppress(OSError):
                folder.rmdir()
                records.rmdir()

    def _move_in(self) -> None:
        if self._ready.exists():
            _move(self._ready, self._root)


def _key(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _move(source: Path, target: Path) -> None:
    if source.is_dir() and target.is_dir():
        last = (*MODEL_SUFFIXES, ".pb")
        # A model file goes last, so that whoever sees it finds what it needs.
        for entry in sorted(source.iterdir(), key=lambda e: (e.name == MLMODEL, e.suffix in last)):
            _move(entry, target / entry.name)
        source.rmdir()
        return
    if target.is_dir():
        shutil.rmtree(target)
    elif source.is_dir():
        target.unlink(missing_ok=True)
    source.replace(target)
