"""Cancellation that any thread may ask for."""

import logging
import threading
from collections.abc import Callable

logger = logging.getLogger(__name__)

# One lock for all tokens, so that making a token costs nothing. It guards `_callbacks` and the
# change of `cancelled`, and is never held during a callback.
_lock = threading.Lock()


class CancellationToken:
    """Cancelled at most once; tells those who asked to be told."""

    __slots__ = ("_callbacks", "cancelled")

    def __init__(self) -> None:
        self.cancelled = False
        self._callbacks: list[Callable[[], object]] | None = None

    def cancel(self) -> None:
        """Runs the callbacks on this thread. Repeating it is harmless."""
        with _lock:
            self.cancelled = True
            callbacks, self._callbacks = self._callbacks, None
        for callback in callbacks or ():
            try:
                callback()
            except Exception:
                logger.exception("A cancellation callback raised")

    def on_cancel(self, callback: Callable[[], object]) -> None:
        """Calls `callback` on cancellation, or now if that has already happened."""
        with _lock:
            if not self.cancelled:
                if self._callbacks is None:
                    self._callbacks = []
                self._callbacks.append(callback)
                return
        callback()

    def forget(self, callback: Callable[[], object]) -> None:
        """Takes back a callback, so that a long-lived token does not keep finished work alive."""
        with _lock:
            if self._callbacks and callback in self._callbacks:
                self._callbacks.remove(callback)
