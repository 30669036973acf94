"""Where requests wait, within their deadlines, for a model to be loaded."""

import asyncio
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from time import monotonic
from typing import TypeAlias

from carpool_batching import Code, SessionError
from carpool_batching.core.errors import as_outcome
from carpool_batching.core.observer import Drop
from carpool_batching.core.task import Task
from carpool_server.settings import BatchingSettings

logger = logging.getLogger(__name__)

Resume: TypeAlias = Callable[[Task], object]
"""Sends a task on its way, or raises `SessionError`."""

_TOO_LATE = "the deadline passed while the model was loading"


class WaitingRoom:
    """It opens once, when the load has ended, well or not. `on_asked` is called with no lock."""

    def __init__(self, limits: BatchingSettings, on_asked: Callable[[], object]) -> None:
        self.is_asked = False
        """Whether anything has come to wait."""
        self.emptied: Future[None] = Future()
        self.emptied.set_running_or_notify_cancel()  # So that no waiter can cancel it.
        self._limits = limits
        self._on_asked = on_asked
        self._changed = threading.Condition(threading.Lock())  # Guards the rest.
        self._waiting: dict[Task, Resume] = {}
        self.rows = self._bytes = 0
        self._is_open = self._is_timed = False
        self._next_deadline = math.inf

    def ask(self) -> None:
        """The load has begun when this returns."""
        self.is_asked = True
        self._on_asked()

    def block(self) -> None:
        with self._asking():
            self.emptied.result()

    async def until_open(self, deadline: float = math.inf) -> None:
        try:
            async with asyncio.timeout(deadline - monotonic() if deadline < math.inf else None):
                with self._asking():
                    await asyncio.wrap_future(self.emptied)
        except TimeoutError:
            raise SessionError(Code.DEADLINE_EXCEEDED, _TOO_LATE) from None

    @contextmanager
    def _asking(self) -> Iterator[None]:
        """A caller who waits for the spec counts as one row."""
        with self._changed:
            self.rows += 1
        try:
            self.ask()
            yield
        finally:
            with self._changed:
                self.rows -= 1

    def enter(self, task: Task, resume: Resume) -> None:
        """Either raises `SessionError`, or sees to it that the task is completed."""
        with self._changed:
            if not (is_open := self._is_open):
                self._seat(task, resume)
        if is_open:
            resume(task)
        elif task.cancelled:
            self.withdraw(task)
        elif not self.is_asked:
            self.ask()

    def withdraw(self, task: Task) -> None:
        with self._changed:
            was_waiting = self._take(task)
        if was_waiting:
            task.complete(Drop.CANCELLED.error())

    def unbundle(self, task: Task) -> Sequence[Task]:
        return [task]  # Callers come in one by one.

    def open(self, instead: Resume | None = None) -> None:
        with self._changed:
            if self._is_open:
                return
            self._is_open = True
            waiting = [(task, self._take(task)) for task in list(self._waiting)]
            self._changed.notify_all()
        for task, resume in waiting:
            assert resume is not None
            try:
                try:
                    (instead or resume)(task)
                except SessionError as error:
                    task.complete(as_outcome(error))
            except Exception:  # The others still have to be answered.
                logger.exception("A completion callback raised")
        self.emptied.set_result(None)

    def abort(self) -> None:
        self.open(lambda task: task.complete(Drop.ABORTED.error()))

    def _seat(self, task: Task, resume: Resume) -> None:
        rows, nbytes, limits = self.rows + task.rows, self._bytes + task.nbytes, self._limits
        if self._waiting and (rows > limits.max_queued_rows or nbytes > limits.max_queued_bytes):
            raise Drop.QUEUE_FULL.error()
        if task.deadline < self._next_deadline:
            if not self._is_timed:
                threading.Thread(target=self._expire, name="carpool-wait", daemon=True).start()
            self._is_timed, self._next_deadline = True, task.deadline
            self._changed.notify_all()
        self._waiting[task], task.holder = resume, self
        self.rows, self._bytes = rows, nbytes

    def _take(self, task: Task) -> Resume | None:
        if resume := self._waiting.pop(task, None):
            task.holder = None
            self.rows -= task.rows
            self._bytes -= task.nbytes
        return resume

    def _expire(self) -> None:
        while not self._is_open:
            with self._changed:
                while not self._is_open and (left := self._next_deadline - monotonic()) > 0:
                    self._changed.wait(min(left, threading.TIMEOUT_MAX))
                now = monotonic()
                late = [t for t in list(self._waiting) if t.deadline <= now and self._take(t)]
                self._next_deadline = min((t.deadline for t in self._waiting), default=math.inf)
            while late:
                late.pop().complete(SessionError(Code.DEADLINE_EXCEEDED, _TOO_LATE))
