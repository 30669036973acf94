"""Why each model's requests have failed: a count and the latest reason, for each code.

They are kept by the model's name, so they outlast a swap and need no version to have loaded.
"""

import threading
from collections import Counter
from collections.abc import Container
from time import time
from typing import NamedTuple

from carpool_batching import Code, Drop, SessionError
from carpool_server.common.text import bounded_text

NO_MODEL = ""
"""Stands for every name that is not a model's, since callers choose those."""

_MAX_REASON_BYTES = 400
_DROPS = tuple(drop.value[1] for drop in Drop)


class Failure(NamedTuple):
    total: int
    time: float
    reason: str
    version: int | None


class Failures:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._by_model: dict[str, dict[Code, Failure]] = {}
        self._unserved: Counter[str] = Counter()

    def refused(self, model: str, version: int | None, error: SessionError) -> None:
        self._add(model, version, error.code, error.message, 1)

    def ended(self, model: str, version: int, error: SessionError, count: int) -> None:
        """For those that were let in. A model's own words are left out, as they may quote data."""
        reason = error.message
        if not reason.endswith(_DROPS):
            reason = (
                "the model failed; the log has its error"
                if error.code is Code.INTERNAL
                else "its caller was told why, and the log is at log_level debug"
            )
        self._add(model, version, error.code, reason, count)

    def of(self, model: str) -> dict[Code, Failure]:
        with self._lock:
            return dict(self._by_model.get(model, {}))

    def unserved(self) -> Counter[str]:
        """By model, those that reached no version, and so are in no version's meters."""
        with self._lock:
            return self._unserved.copy()

    def keep_only(self, models: Container[str]) -> None:
        with self._lock:
            for name in [n for n in self._by_model if n != NO_MODEL and n not in models]:
                del self._by_model[name], self._unserved[name]

    def _add(self, model: str, version: int | None, code: Code, reason: str, count: int) -> None:
        reason = bounded_text(reason, _MAX_REASON_BYTES)
        with self._lock:
            by_code = self._by_model.setdefault(model, {})
            before = by_code[code].total if code in by_code else 0
            by_code[code] = Failure(before + count, time(), reason, version)
            if version is None:
                self._unserved[model] += count
