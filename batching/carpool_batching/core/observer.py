"""How batching reports what it does, without knowing who listens."""

import enum
import logging
from typing import NamedTuple

from carpool_batching.core.errors import Code, SessionError
from carpool_batching.core.result import CloseReason

logger = logging.getLogger(__name__)


class Drop(enum.Enum):
    """Why a request never ran, and what its caller is told."""

    QUEUE_FULL = (Code.UNAVAILABLE, "the queue is full")
    REFUSED = (Code.DEADLINE_EXCEEDED, "the deadline cannot be met behind the work that is waiting")
    HOPELESS = (Code.DEADLINE_EXCEEDED, "the deadline can no longer be met")
    EXPIRED = (Code.DEADLINE_EXCEEDED, "the deadline passed before the request could run")
    QUEUE_TIMEOUT = (Code.UNAVAILABLE, "the request waited as long as the model's queue allows")
    CANCELLED = (Code.CANCELLED, "the request was cancelled")
    ABORTED = (Code.UNAVAILABLE, "the session was shut down before the request could run")
    POLICY_FAILED = (Code.INTERNAL, "the batching policy failed")

    def error(self) -> SessionError:
        return SessionError(*self.value)


class RunReport(NamedTuple):
    """One run of the wrapped session."""

    rows: int
    padding_rows: int
    elements: int
    """Input elements that came from callers."""
    padding_elements: int
    """Input elements added to them, in rows and in length."""
    seconds: float
    close_reason: CloseReason
    rerun: bool
    failed: bool


class Observer:
    """Called on any thread, with no lock held. Override what you need, and return quickly."""

    def on_run(self, report: RunReport) -> None:
        """Called once for each run, however many requests were in it."""

    def on_drop(self, reason: Drop) -> None:
        """Called for each request that was refused or taken out of the queue."""


class GuardedObserver(Observer):
    """Keeps a faulty observer from costing a pool its thread or a caller its answer."""

    def __init__(self, observer: Observer) -> None:
        self._observer = observer

    def on_run(self, report: RunReport) -> None:
        try:
            self._observer.on_run(report)
        except Exception:
            logger.exception("The observer raised")

    def on_drop(self, reason: Drop) -> None:
        try:
            self._observer.on_drop(reason)
        except Exception:
            logger.exception("The observer raised")
