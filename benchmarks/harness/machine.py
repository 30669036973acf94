"""Which core does what, where temporary files go, and what the figures were taken on."""

import os
import platform
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
ALL_CORES = sorted(os.sched_getaffinity(0))
SERVER_CORE, LOAD_CORE = ALL_CORES[:1], ALL_CORES[-1:]

_scratch = tempfile.TemporaryDirectory(prefix="carpool-bench-")


def new_folder() -> Path:
    """It is removed when this process ends."""
    return Path(tempfile.mkdtemp(dir=_scratch.name))


@contextmanager
def pinned(cores: list[int]) -> Iterator[None]:
    """Pins this thread. The threads and processes that it starts meanwhile stay pinned."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def describe() -> str:
    found = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    cores = f"{len(ALL_CORES)} cores" if ALL_CORES[1:] else "one core, shared by server and load"
    return (
        f"{found[1] if found else platform.machine()}, {cores}. "
        f"Carpool {version('carpool-serving')}, Python {platform.python_version()}, "
        f"grpcio {version('grpcio')}, ONNX Runtime {version('onnxruntime')}."
    )
