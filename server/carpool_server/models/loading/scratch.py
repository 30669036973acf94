"""A private folder for copies of files, which does not pile up when servers are killed.

Its owner holds a lock on it. Whoever makes the next one removes those that nobody holds.
"""

import fcntl
import os
import shutil
import sys
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path

# Hidden, so that it is no model and no change where the temporary folder itself is served.
_PREFIX = ".carpool-files-"
# /tmp is often in memory. In a container with a read-only root, only the last may be writable.
_PLACES = ("/var/tmp", "/tmp", "/dev/shm")
_FICLONE = 0x40049409
MOST_BYTES_ON_DISK = 4 << 30
_MOST_BYTES_IN_MEMORY = 64 << 20


class Scratch:
    """The constructor raises `OSError` if there is nowhere to write."""

    def __init__(self) -> None:
        places = filter(None, (os.environ.get("TMPDIR"), *_PLACES))
        writable = (Path(place).resolve() for place in places if os.access(place, os.W_OK))
        if (place := next(writable, None)) is None:
            raise OSError("no temporary folder can be written to")
        _remove_abandoned(place)
        # It takes its name only once it is locked, or it would look abandoned.
        new = Path(tempfile.mkdtemp(prefix=".carpool-", dir=place))
        lock = os.open(new, os.O_RDONLY)
        self.root = place / new.name.replace(".carpool-", _PREFIX)
        self.close = weakref.finalize(self, _remove, self.root, lock, os.getpid())
        _made.add(self)
        fcntl.flock(lock, fcntl.LOCK_EX)
        new.rename(self.root)
        most = _MOST_BYTES_IN_MEMORY if _is_in_memory(place) else MOST_BYTES_ON_DISK
        self._room = min(most, shutil.disk_usage(place).free // 2)
        self._can_execute = not os.statvfs(place).f_flag & getattr(os, "ST_NOEXEC", 0)

    def copy(self, original: Path, copy: Path) -> bool:
        """Says whether it could. A copy that shares the original's blocks takes no room."""
        try:
            is_program = ".so" in original.suffixes or (
                not original.suffix and os.access(original, os.X_OK)
            )
            if is_program and not self._can_execute:
                return False
            if not _clone(original, copy):
                if (size := original.stat().st_size) > self._room:
                    copy.unlink()
                    return False
                self._room -= size
                shutil.copyfile(original, copy)
            info = original.stat()
            # Its owner is now this user, who may have been reading it as a member of its group.
            copy.chmod(info.st_mode & 0o777 | 0o400)
            os.utime(copy, ns=(info.st_atime_ns, info.st_mtime_ns))
        except OSError:
            copy.unlink(missing_ok=True)
            return False
        return True


_made: weakref.WeakSet[Scratch] = weakref.WeakSet()


def close_all() -> None:
    """For a process that may end without running its exit handlers."""
    for scratch in list(_made):
        scratch.close()


def _clone(original: Path, copy: Path) -> bool:
    with original.open("rb") as source, copy.open("xb") as target, suppress(OSError):
        if sys.platform == "linux":
            fcntl.ioctl(target, _FICLONE, source.fileno())
            return True
    return False


def _is_in_memory(place: Path) -> bool:
    with suppress(OSError):
        mounts = map(str.split, Path("/proc/mounts").read_text(errors="replace").splitlines())
        kinds = {Path(mount[1]): mount[2] for mount in mounts}
        return next((kinds[p] for p in (place, *place.parents) if p in kinds), "") == "tmpfs"
    return False


def _remove(root: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:  # Not a fork that a model made, as it exits.
        shutil.rmtree(root, ignore_errors=True)
    os.close(lock)


def _remove_abandoned(place: Path) -> None:
    for root in place.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            lock = os.open(root, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
            try:
                if os.fstat(lock).st_uid == os.getuid():
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(root)
            finally:
                os.close(lock)
