"""Counts the bytes that all streams together make the server hold."""

import threading


class Budget:
    """Any thread may use it."""

    def __init__(self, most: int) -> None:
        self.most = most
        self._used = 0
        self._lock = threading.Lock()

    @property
    def is_exceeded(self) -> bool:
        return self._used > self.most

    def add(self, change: int) -> None:
        with self._lock:
            self._used += change


class StreamBudgets:
    def __init__(self, most: int) -> None:
        self.messages = Budget(most)
        """Large ones, until the last of their requests has started."""
        self.work = Budget(most)
        """Requests that have started, and their answers until they are written."""
