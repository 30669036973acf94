"""Keeps a version open for the pipeline requests that have yet to call it."""

import threading


class Holds:
    def __init__(self) -> None:
        self._changed = threading.Condition(threading.Lock())  # Guards the rest.
        self._count = 0
        self._closing = False

    @property
    def any_out(self) -> bool:
        return self._count > 0

    def take(self) -> bool:
        """False once the version has begun to close. Otherwise `release` must follow."""
        with self._changed:
            self._count += not self._closing
            return not self._closing

    def release(self) -> None:
        with self._changed:
            self._count -= 1
            if self._closing:
                self._changed.notify_all()

    def close(self) -> None:
        """Gives no more, and waits for those that are out."""
        with self._changed:
            self._closing = True
            self._changed.wait_for(lambda: not self._count)
