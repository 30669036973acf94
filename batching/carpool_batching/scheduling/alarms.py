"""Calls functions at set times, for the limits that must hold while every pool thread is busy."""

import heapq
import logging
import threading
from collections.abc import Callable
from itertools import count
from time import monotonic

logger = logging.getLogger(__name__)


class Alarms:
    """Any thread may use it. Its own starts with an alarm, and ends once none has been set."""

    def __init__(self) -> None:
        self._changed = threading.Condition()  # Guards the rest, and is not held during a call.
        self._times: list[tuple[float, int]] = []
        self._calls: dict[int, Callable[[], object]] = {}
        self._numbers = count()
        self._has_thread = False

    def set(self, seconds: float, call: Callable[[], object]) -> int:
        """`call` must not block. Returns a number for `clear`."""
        with self._changed:
            if not self._has_thread:
                threading.Thread(target=self._ring, name="carpool-alarms", daemon=True).start()
                self._has_thread = True
            if len(self._times) > 2 * len(self._calls) + 1024:
                self._times = sorted(each for each in self._times if each[1] in self._calls)
            number = next(self._numbers)
            self._calls[number] = call
            heapq.heappush(self._times, (monotonic() + seconds, number))
            if self._times[0][1] == number:
                self._changed.notify()
            return number

    def clear(self, number: int) -> None:
        with self._changed:
            self._calls.pop(number, None)

    def _ring(self) -> None:
        while call := self._next_due():
            try:
                call()
            except Exception:
                logger.exception("An alarm raised")
            del call  # It would keep a request, or a model, alive during the wait.

    def _next_due(self) -> Callable[[], object] | None:
        with self._changed:
            while self._times or self._changed.wait(1.0) or self._times:
                if (left := self._times[0][0] - monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX / 2))
                elif call := self._calls.pop(heapq.heappop(self._times)[1], None):
                    return call
            self._has_thread = False
            return None


ALARMS = Alarms()
