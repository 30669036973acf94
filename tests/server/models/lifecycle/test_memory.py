import os
import platform
import subprocess
import sys
from types import SimpleNamespace

import pytest

from carpool_server.models.lifecycle import memory

pytestmark = pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="the heaps are glibc's")

SIX_THREADS_ON_ONE_CORE = """
import ctypes, os, threading
from carpool_server.models.lifecycle.memory import share_heaps

os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
share_heaps()
together = threading.Barrier(6)
threads = [threading.Thread(target=lambda: (bytes(9999), together.wait())) for _ in range(6)]
for thread in threads:
    thread.start()
for thread in threads:
    thread.join()
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.parametrize(("chosen", "heaps"), [({}, 1), ({"MALLOC_ARENA_MAX": "4"}, 4)])
def test_threads_share_a_heap_for_each_core_unless_the_operator_chose(chosen, heaps):
    inherited = {key: value for key, value in os.environ.items() if key != "MALLOC_ARENA_MAX"}
    statistics = subprocess.run(
        [sys.executable, "-c", SIX_THREADS_ON_ONE_CORE],
        env={**inherited, "OPENBLAS_NUM_THREADS": "1", **chosen},
        capture_output=True,
        text=True,
        check=True,
    ).stderr

    assert statistics.count("Arena ") == heaps


@pytest.mark.parametrize(("cpu_seconds", "trims"), [(0.01, [0]), (1.5, [])], ids=["idle", "busy"])
def test_free_heap_is_given_back_only_when_idle(cpu_seconds, trims, monkeypatch):
    trimmed, clock = [], SimpleNamespace(monotonic=lambda: 0, process_time=int, thread_time=int)
    monkeypatch.setattr(memory, "_IS_GLIBC", True)
    monkeypatch.setattr(memory, "_LIBC", SimpleNamespace(malloc_trim=trimmed.append))
    monkeypatch.setattr(memory, "time", clock)
    trimmer = memory.IdleTrimmer()
    clock.process_time = lambda: cpu_seconds
    trimmer.tick(2)
    assert trimmed == trims
