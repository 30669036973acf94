"""How batching reports what it does, without knowing who listens."""

import enum
from typing import NamedTuple

from carpool_batching.errors import Code, SessionError
from carpool_batching.result import CloseReason


class Drop(enum.Enum):
    """Why a request never ran, and what its caller is told."""

    QUEUE_FULL = (Code.UNAVAILABLE, "the queue is full")
    REFUSED = (Code.DEADLINE_EXCEEDED, "the deadline cannot be met behind the work that is waiting")
    HOPELESS = (Code.DEADLINE_EXCEEDED, "the deadline can no longer be met")
    EXPIRED = (Code.DEADLINE_EXCEEDED, "the deadline passed before the request could run")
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
