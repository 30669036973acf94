"""How much memory the server and its worker processes hold. Only Linux tells."""

import contextlib
import mmap
import os
from collections.abc import Iterable
from pathlib import Path

from carpool_server.serving.served import ServedVersion


def resident_bytes(pid: int) -> int:
    with contextlib.suppress(OSError):  # It has just ended, or this is not Linux.
        return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
    return 0


def footprint(versions: Iterable[ServedVersion]) -> int:
    workers = (pid for version in versions for pid in version.worker_pids())
    return sum(map(resident_bytes, {os.getpid(), *workers}))
