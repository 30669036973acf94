"""Stands between a server and its standard output and error, so that no write blocks or fails.

Models, native libraries and workers write to descriptors 1 and 2 themselves, so those become pipes
that are always read. A process reads them, not a thread: a library may write while it holds the
GIL, and a crash's last words must outlive the server. It ends once every writer has.
"""

import atexit
import contextlib
import io
import logging
import os
import re
import select
import signal
import socket
import sys
import termios
import time
import tty
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from carpool_server.observability.logs import JsonFormatter, PlainFormatter
from carpool_server.observability.outlet import Outlet
from carpool_server.observability.repeats import PERIOD_SECONDS, Repeats, left_out

_OUTPUT, _ERROR = 1, 2
_USE_JSON, _FLUSH = b"j", b"f"
# These reach a whole process group, and the server has more to say after them.
_IGNORED_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
# At the end, a reader that takes nothing for this long is given up.
_PATIENCE_SECONDS = 1.0
_LONGEST_FLUSH_SECONDS = 5.0
_READ_BYTES = 2**20  # More than a pipe holds, so that one read empties it.
# A line from gRPC, TensorFlow, PyTorch or ONNX Runtime, which name the place that logged it.
_NATIVE_LINE = re.compile(
    rb"^(?:\[?[IWE]\d{3,4} |\S{0,12}\d{4}-\d\d-\d\d [\d:.]+ \[?[IWE]\b)"
    rb"[^\n]{0,200}?[ /](\w+\.(?:cc|cpp|h):\d+)[] ][^\n]*\n",
    re.MULTILINE,
)

_control: socket.socket | None = None


def relay_output() -> None:
    """For a process that is ours, before it has started any thread."""
    global _control
    while (spare := os.open(os.devnull, os.O_RDWR)) <= _ERROR:  # It fills those that are closed.
        os.set_inheritable(spare, True)
    os.close(spare)
    # Where both lead to one place, one pipe keeps their lines in order.
    error = _channel_like(_ERROR)
    output = error if os.path.sameopenfile(_OUTPUT, _ERROR) else _channel_like(_OUTPUT)
    ours, theirs = socket.socketpair()
    if (child := os.fork()) == 0:
        ours.close()
        for _, write_end in {output, error}:
            os.close(write_end)
        _become_relay({output[0]: _OUTPUT, error[0]: _ERROR}, theirs)
    with contextlib.suppress(ChildProcessError):  # As when SIGCHLD is ignored.
        os.waitpid(child, 0)
    theirs.close()
    os.dup2(output[1], _OUTPUT)
    os.dup2(error[1], _ERROR)
    for descriptor in {*output, *error}:
        os.close(descriptor)
    sys.stdout, sys.stderr = _text_stream(_OUTPUT), _text_stream(_ERROR)
    ours.settimeout(_LONGEST_FLUSH_SECONDS)
    _control = ours
    atexit.register(flush_output)


def relay_in_format(log_format: str) -> None:
    """The format of the relay's own lines."""
    if _control and log_format == "json":
        with contextlib.suppress(OSError):
            _control.send(_USE_JSON)


def flush_output() -> None:
    """Before an exit: whoever waits for this process may read its log at once, or end the relay."""
    logging.shutdown()
    with contextlib.suppress(OSError, ValueError):
        sys.stdout.flush()
        sys.stderr.flush()
    if _control:
        with contextlib.suppress(OSError):
            _control.send(_FLUSH)
            _control.recv(1)


def _channel_like(descriptor: int) -> tuple[int, int]:
    """The end to read and the end to write. In place of a terminal it is a terminal."""
    if not os.isatty(descriptor):
        return os.pipe()
    read_end, write_end = os.openpty()
    tty.setraw(write_end)  # The real one translates line ends.
    _copy_size(descriptor, write_end)
    return read_end, write_end


def _text_stream(descriptor: int) -> io.TextIOWrapper:
    """Python's own remember what they were opened on. These hold no whole line back."""
    encoding = sys.stdout.encoding if sys.stdout else None
    return open(descriptor, "w", 1, encoding, "backslashreplace", closefd=False)


def _copy_size(terminal: int, other: int) -> None:
    with contextlib.suppress(termios.error):
        termios.tcsetwinsize(other, termios.tcgetwinsize(terminal))


def _become_relay(targets: dict[int, int], control: socket.socket) -> NoReturn:
    try:
        for number in _IGNORED_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        # Once more, so that the server's only children are its workers.
        if os.fork() == 0:
            os.close(0)
            _Relay(targets, control).run()
    finally:
        os._exit(0)


class _Relay:
    """`targets` gives the real descriptor for each that is read."""

    def __init__(self, targets: dict[int, int], control: socket.socket) -> None:
        self._sources = targets
        self._control = control
        self._formatter: logging.Formatter = PlainFormatter()
        self._outlets = {t: Outlet(t, partial(self._loss, t)) for t in targets.values()}
        self._output_lines_told = 0
        self._native = Repeats[bytes]()

    def run(self) -> None:
        signal.signal(signal.SIGWINCH, self._resize)
        for source in self._sources:
            os.set_blocking(source, False)
        readers: dict[int, Callable[[], bool]] = {s: partial(self._pass, s) for s in self._sources}
        readers[self._control.fileno()] = self._obey
        period_ends = time.monotonic() + PERIOD_SECONDS
        while self._sources:
            wait = max(0.0, period_ends - time.monotonic())
            for ready in select.select(list(readers), [], [], wait)[0]:
                if not readers[ready]():
                    del readers[ready]
                    self._sources.pop(ready, None)
            if time.monotonic() >= period_ends:
                period_ends = time.monotonic() + PERIOD_SECONDS
                self._tell_counts()
        self._flush()

    def _pass(self, source: int) -> bool:
        """False at the end of the source, which a terminal gives as an error."""
        try:
            data = os.read(source, _READ_BYTES)
        except BlockingIOError:
            return True
        except OSError:
            return False
        target = self._sources[source]
        kept = _NATIVE_LINE.sub(self._bounded, data) if target == _ERROR else data
        self._outlets[target].put(kept)
        return bool(data)

    def _bounded(self, line: re.Match[bytes]) -> bytes:
        return line[0] if self._native.admits(line[1], line[0][:1000]) else b""

    def _obey(self) -> bool:
        with contextlib.suppress(OSError):
            if (order := self._control.recv(1)) == _USE_JSON:
                self._formatter = JsonFormatter()
            elif order == _FLUSH:
                for source in self._sources:
                    self._pass(source)
                self._flush()
                self._control.send(_FLUSH)
            return bool(order)
        return False

    def _flush(self) -> None:
        if output := self._outlets.get(_OUTPUT):
            output.flush(_PATIENCE_SECONDS)
        self._tell_counts()
        self._outlets[_ERROR].flush(_PATIENCE_SECONDS)

    def _tell_counts(self) -> None:
        log = self._outlets[_ERROR]
        for count, last in self._native.end_period():
            log.put(self._entry(left_out(count, last.decode(errors="replace"))))
        # Standard output may never work again, so the log hears of its losses too.
        output = self._outlets.get(_OUTPUT)
        if output and (lost := output.lines_lost - self._output_lines_told):
            self._output_lines_told += lost
            log.put(self._loss(_OUTPUT, lost))

    def _loss(self, target: int, lines: int) -> bytes:
        name = "output" if target == _OUTPUT else "error"
        return self._entry(f"Lost {lines} lines of standard {name}, which was full or closed")

    def _entry(self, message: str) -> bytes:
        record = logging.LogRecord(__name__, logging.WARNING, __file__, 0, message, None, None)
        return f"{self._formatter.format(record)}\n".encode()

    def _resize(self, *_: object) -> None:
        for source, target in self._sources.items():
            _copy_size(target, source)
