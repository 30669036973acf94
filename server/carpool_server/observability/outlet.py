"""Writes to a descriptor that may be slow, stuck or broken, from a bounded backlog.

The oldest lines make room for new ones, so that a crash's last words are among those that stay.
One thread puts, and the outlet's own thread writes.
"""

import os
import select
import threading
from collections.abc import Callable

MAX_BACKLOG_BYTES = 4 * 2**20
# A full backlog gives its reader this long to take half. One that fails gets no more such pauses
# until it has caught up, so a quick reader loses nothing and a slow one sets nobody's pace.
_CATCH_UP_SECONDS = 0.25
_RETRY_SECONDS = 1.0


class Outlet:
    """`notice` makes the line that stands in for a number of lost ones."""

    def __init__(self, descriptor: int, notice: Callable[[int], bytes]) -> None:
        self._descriptor = descriptor
        self._notice = notice
        self._changed = threading.Condition()  # Guards the next five.
        self._backlog = bytearray()
        self._is_behind = self._is_writing = False
        self._untold = 0
        self.lines_lost = 0
        self._bytes_written = 0
        self._is_mid_line = False
        threading.Thread(target=self._write_forever, daemon=True).start()

    def put(self, data: bytes) -> None:
        backlog = self._backlog
        with self._changed:
            if len(backlog) + len(data) > MAX_BACKLOG_BYTES and not self._is_behind:
                self._is_behind = not self._changed.wait_for(
                    lambda: len(backlog) <= MAX_BACKLOG_BYTES // 2, _CATCH_UP_SECONDS
                )
            backlog += data
            if (excess := len(backlog) - MAX_BACKLOG_BYTES) > 0:
                cut = backlog.find(b"\n", excess - 1) + 1 or len(backlog)
                self._lose(backlog.count(b"\n", 0, cut) or 1)
                del backlog[:cut]
            self._changed.notify_all()

    def flush(self, patience_seconds: float) -> None:
        """Returns when all is written, or when nothing has been for that long."""
        with self._changed:
            written = -1
            while written != self._bytes_written:
                written = self._bytes_written
                if self._changed.wait_for(self._is_idle, patience_seconds):
                    return

    def _is_idle(self) -> bool:
        return not (self._backlog or self._is_writing)

    def _lose(self, lines: int) -> None:
        self._untold += lines
        self.lines_lost += lines

    def _write_forever(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._is_behind &= bool(self._backlog)
                self._changed.notify_all()
                if not self._backlog:
                    self._changed.wait(_RETRY_SECONDS if self._untold else None)
                # Whole lines that a pipe takes at once, since other processes may share it.
                size = self._backlog.rfind(b"\n", 0, select.PIPE_BUF) + 1 or select.PIPE_BUF
                piece, untold = bytes(self._backlog[:size]), self._untold
                del self._backlog[:size]
                self._is_writing = True
            # Nothing goes past a gap until the gap has been told of.
            is_told = not (untold and self._write(b"\n" * self._is_mid_line + self._notice(untold)))
            unwritten = self._write(piece) if is_told else piece
            with self._changed:
                self._untold -= untold * is_told
                self._lose(unwritten.count(b"\n"))

    def _write(self, data: bytes) -> bytes:
        """Returns the part that was refused."""
        while data:
            try:
                count = os.write(self._descriptor, data)
            except BlockingIOError:  # Whoever shares the descriptor has made it so.
                select.select([], [self._descriptor], [])
                continue
            except OSError:
                break
            self._bytes_written += count
            self._is_mid_line, data = not data.endswith(b"\n", 0, count), data[count:]
        return data
