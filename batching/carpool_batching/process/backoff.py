"""When a dead child may be replaced."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(kw_only=True)
class Backoff:
    """Counts one worker's failures, and doubles the pause before its next child with each.

    Finding a poison request by bisection kills a child for each halving, with no answer between
    them if it is first in its batch. So `free_crashes` in a row cost no pause, and the pause for
    crashes stays short. Times are in seconds.
    """

    free_crashes: int = 16
    first_pause: float = 0.25
    longest_crash_pause: float = 4.0
    longest_start_pause: float = 30.0
    clock: Callable[[], float] = time.monotonic

    _crashes: int = field(default=0, init=False)
    _failed_starts: int = field(default=0, init=False)
    _paused_until: float = field(default=float("-inf"), init=False)

    def remaining(self) -> float:
        """How long until the next child may start."""
        return max(0.0, self._paused_until - self.clock())

    def answered(self) -> None:
        self._crashes = 0

    def crashed(self) -> None:
        self._crashes += 1
        self._pause(self._crashes - self.free_crashes, self.longest_crash_pause)

    def started(self) -> None:
        self._failed_starts = 0

    def failed_to_start(self) -> None:
        # The first is free: it may be old news, from a child that nobody was waiting for.
        self._failed_starts += 1
        self._pause(self._failed_starts - 1, self.longest_start_pause)

    def _pause(self, strikes: int, longest: float) -> None:
        if strikes > 0:
            doublings = min(strikes - 1, 64)  # Or a float would overflow in the end.
            self._paused_until = self.clock() + min(self.first_pause * 2**doublings, longest)
