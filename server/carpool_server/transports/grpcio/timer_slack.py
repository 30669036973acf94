"""Linux lets a thread's timers fire up to 50 microseconds late, so as to group wake-ups."""

import ctypes
import sys

_PR_SET_TIMERSLACK = 29


def remove_timer_slack() -> None:
    """For this thread, and those that it starts. A wait whose time has passed then never sleeps."""
    if sys.platform == "linux":
        one_nanosecond = ctypes.c_ulong(1)  # Zero would ask for the default.
        ctypes.CDLL(None).prctl(_PR_SET_TIMERSLACK, one_nanosecond)
