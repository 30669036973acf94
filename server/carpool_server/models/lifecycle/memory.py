"""Keeps the allocator from holding memory that closed models and answered requests have freed."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from carpool_batching.core.cpus import usable_cpus

# A collection stops every thread, so it gets no more than this share of the time.
_SHARE_OF_TIME = 0.01

# A process that uses less than this share of a core is idle.
_IDLE_SHARE = 0.2
# With nothing to give back, trimming still visits every free block.
_SHARE_FOR_TRIMMING = 1e-4
_LONGEST_PAUSE_SECONDS = 10.0

_LIBC = ctypes.CDLL(None)
_IS_GLIBC = hasattr(_LIBC, "malloc_trim")
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8
_MAPPED_FROM_WHILE_LOADING = 2**19
# Where glibc's own threshold ends up once large blocks have been freed.
_MAPPED_FROM_WHILE_SERVING = 2**25

_loads_lock = threading.Lock()
_loads = 0


def share_heaps() -> None:
    """Has glibc keep a heap for each usable core, not for each thread, unless told otherwise.

    A large request passes through several threads, and each heap keeps its own peak.
    """
    if _IS_GLIBC and "MALLOC_ARENA_MAX" not in os.environ:
        _LIBC.mallopt(_M_ARENA_MAX, usable_cpus())


@contextmanager
def mapping_large_blocks() -> Iterator[None]:
    """Gives each large allocation pages of its own, which go back to the system when it is freed.

    Otherwise the buffers of a load stay at the top of its thread's heap, which `malloc_trim` does
    not reach. It is for loads alone, since fresh pages would slow down large requests.
    """
    _count_loads(+1)
    try:
        yield
    finally:
        _count_loads(-1)


def _count_loads(change: int) -> None:
    global _loads
    with _loads_lock:
        _loads += change
        if _IS_GLIBC:
            threshold = _MAPPED_FROM_WHILE_LOADING if _loads else _MAPPED_FROM_WHILE_SERVING
            _LIBC.mallopt(_M_MMAP_THRESHOLD, threshold)
            _LIBC.mallopt(_M_TRIM_THRESHOLD, 2 * threshold)


def trim_heap() -> None:
    if _IS_GLIBC:
        _LIBC.malloc_trim(0)


class IdleTrimmer:
    """Gives back the heap that a burst has freed, once nobody would wait for fresh pages."""

    def __init__(self) -> None:
        self._last_tick, self._cpu_seconds = time.monotonic(), time.process_time()
        self._not_before = 0.0

    def tick(self, now: float) -> None:
        used = time.process_time() - self._cpu_seconds
        if used < _IDLE_SHARE * (now - self._last_tick) and now >= self._not_before:
            started = time.thread_time()
            trim_heap()
            pause = (time.thread_time() - started) / _SHARE_FOR_TRIMMING
            self._not_before = now + min(pause, _LONGEST_PAUSE_SECONDS)
        self._last_tick, self._cpu_seconds = now, time.process_time()


class Sweeper:
    """Python and PyTorch models sit in reference cycles, and malloc keeps what it has once had."""

    def __init__(self, stopping: threading.Event) -> None:
        self._stopping = stopping
        self._lock = threading.Lock()  # Guards the rest.
        self._is_due = False
        self._not_before = 0.0

    def request(self) -> None:
        """Has a sweep start soon, on another thread. Requests that come close together share it."""
        with self._lock:
            if not self._is_due:
                threading.Thread(target=self._sweep, name="carpool-sweep", daemon=True).start()
                self._is_due = True

    def _sweep(self) -> None:
        # The least wait lets the threads that answered the model's last requests let go of it.
        if self._stopping.wait(max(0.05, self._not_before - time.monotonic())):
            return
        with self._lock:
            self._is_due = False
        started = time.thread_time()
        gc.collect()
        trim_heap()
        self._not_before = time.monotonic() + (time.thread_time() - started) / _SHARE_OF_TIME
