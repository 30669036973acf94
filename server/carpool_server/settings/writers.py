"""Gives whoever is writing a settings file the time to finish.

Saving a file empties it or moves it away, then writes it. Each state on the way may be valid, and
would give a model settings that nobody chose.
"""

import stat
import time
from pathlib import Path

QUIET_SECONDS = 0.5
EMPTY_SECONDS = 2.0
"""Longer, since `command > FILE` empties the file before the command has even started."""


def pause() -> None:
    """A change counts only if the file is the same before this, and once it has been read."""
    time.sleep(QUIET_SECONDS)


def wait_if_just_emptied(file: Path) -> None:
    info = file.stat()
    seconds_left = EMPTY_SECONDS - abs(time.time() - info.st_mtime)
    if stat.S_ISREG(info.st_mode) and info.st_size == 0 and seconds_left > 0:
        time.sleep(seconds_left)
