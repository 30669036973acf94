"""Gives the memory of closed models back to the system."""

import ctypes
import gc
import threading
import time

# A collection stops every thread, so it gets no more than this share of the time.
_SHARE_OF_TIME = 0.01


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
        if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # Only glibc has it.
            trim(0)
        self._not_before = time.monotonic() + (time.thread_time() - started) / _SHARE_OF_TIME
