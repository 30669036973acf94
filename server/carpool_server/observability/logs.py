"""The server's log, on standard error: plain text or JSON.

Records quote callers and models, tracebacks most of all. So the guard is here, where every record
passes, and not at each call: only the formatter can begin a line with anything but `_MARGIN`.
"""

import json
import logging
import re
import sys
import threading
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import TextIO

from carpool_server.observability.repeats import PERIOD_SECONDS, Repeats, left_out

# What a record may carry in `extra`.
_FIELDS = (
    *("model", "version", "api", "status", "reason", "request_id"),
    *("seconds", "queue_seconds", "compute_seconds", "batch_size"),
)
ACCESS_LOG = "carpool_server.access"
EACH = "each"
"""In `extra`, it makes a record a line for each of these dicts of further fields."""
_MARGIN = "  | "
_MAX_CHARACTERS = 8000
# A message that begins with its model or file. A hundred models that load are not repeats.
_SUBJECT = re.compile(r"Model %s( version %d)?|%s(?=:)")
_MOST_KINDS = 10_000

logger = logging.getLogger(__name__)


def configure_logging(log_format: str, level: str) -> None:
    """For a process that is ours. Libraries are heard from at warnings and above."""
    handler = BoundedHandler()
    handler.setFormatter(JsonFormatter() if log_format == "json" else PlainFormatter())
    number = logging.getLevelNamesMapping()[level.upper()]
    logging.basicConfig(handlers=[handler], level=max(number, logging.WARNING), force=True)
    for package in ("carpool_server", "carpool_batching"):
        logging.getLogger(package).setLevel(number)
    # Python would write these three to standard error itself, unguarded.
    logging.captureWarnings(True)
    threading.excepthook = _log_thread_exception
    sys.unraisablehook = _log_unraisable


def as_one_entry(text: str) -> str:
    """Puts later lines behind a margin, and escapes whatever else a terminal would act on."""
    return f"\n{_MARGIN}".join(
        line if line.isprintable() else "".join(map(_visible, line)) for line in text.split("\n")
    )


class BoundedHandler(logging.StreamHandler[TextIO]):
    """Leaves out repeats, which are records from one line of code.

    It lets debugging and the access log through.
    """

    def __init__(self, stream: TextIO | None = None) -> None:
        super().__init__(stream)
        self._repeats = Repeats[tuple[str, int, str]]()  # The handler's lock guards it.
        self._has_closed = threading.Event()
        threading.Thread(target=self._keep_time, name="carpool-log", daemon=True).start()

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno <= logging.DEBUG or record.name == ACCESS_LOG:
            super().emit(record)
            return
        subject = _subject(record) if len(self._repeats) < _MOST_KINDS else ""
        kind = record.pathname, record.lineno, subject
        # Not the record itself, whose traceback would keep a request alive.
        gist = record.name, record.levelno, _message(record)
        if self._repeats.admits(kind, gist):
            super().emit(record)

    def end_period(self) -> None:
        self.acquire()
        try:
            for count, (name, level, last) in self._repeats.end_period():
                text = left_out(count, last)
                super().emit(logging.LogRecord(name, level, __file__, 0, text, None, None))
        finally:
            self.release()

    def close(self) -> None:
        self._has_closed.set()
        self.end_period()
        super().close()

    def _keep_time(self) -> None:
        while not self._has_closed.wait(PERIOD_SECONDS):
            self.end_period()


class PlainFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = f"{_time(record)} {record.levelname} {_message(record)}{_plain(_fields(record))}"
        entry = as_one_entry(f"{line}\n{_traceback(self, record)}".rstrip())
        return "\n".join([entry + _plain(own) if own else entry for own in _each(record)])


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {
            "time": _time(record),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _message(record),
            **_fields(record),
        }
        if traceback := _traceback(self, record):
            entry["exception"] = traceback
        line = json.dumps(entry, default=repr)  # In ASCII, so no reader finds a line break in it.
        return "\n".join(
            [f"{line[:-1]}, {json.dumps(x)[1:]}" if x else line for x in _each(record)]
        )


def _each(record: logging.LogRecord) -> Sequence[Mapping[str, str]]:
    return getattr(record, EACH, None) or [{}]


def _plain(fields: Mapping[str, object]) -> str:
    return "".join([f" {name}={value!r}" for name, value in fields.items()])


def _subject(record: logging.LogRecord) -> str:
    start = _SUBJECT.match(record.msg) if isinstance(record.msg, str) else None
    if start and isinstance(record.args, tuple) and record.name.startswith("carpool_"):
        return str(record.args[: start[0].count("%")])
    return ""


def _time(record: logging.LogRecord) -> str:
    moment = datetime.fromtimestamp(record.created, UTC)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")


def _message(record: logging.LogRecord) -> str:
    try:
        return _bounded(record.getMessage().rstrip())
    except Exception as error:  # Or `logging` would print it with no formatter.
        return _bounded(f"{record.msg!r} could not be formatted: {error!r}")


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: getattr(record, name) for name in _FIELDS if hasattr(record, name)}


def _traceback(formatter: logging.Formatter, record: logging.LogRecord) -> str:
    return _bounded(formatter.formatException(record.exc_info)) if record.exc_info else ""


def _bounded(text: str) -> str:
    """Keeps both ends, since a traceback has its cause at one and its place at the other."""
    half, excess = _MAX_CHARACTERS // 2, len(text) - _MAX_CHARACTERS
    return f"{text[:half]} [{excess} characters left out] {text[-half:]}" if excess > 0 else text


def _visible(character: str) -> str:
    return character if character.isprintable() else repr(character)[1:-1]


def _log_thread_exception(raised: threading.ExceptHookArgs) -> None:
    if raised.exc_type is not SystemExit:
        name = raised.thread.name if raised.thread else "unknown"
        logger.error("Thread %s ended with an exception", name, exc_info=raised.exc_value)


def _log_unraisable(raised: "sys.UnraisableHookArgs") -> None:
    logger.warning("%s", raised.err_msg or "An exception was ignored", exc_info=raised.exc_value)
