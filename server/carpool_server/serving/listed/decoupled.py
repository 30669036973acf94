"""Serves a model that sends its replies when it likes, over its side channel."""

import threading
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from time import monotonic

from carpool_batching import (
    CloseReason,
    Drop,
    Result,
    RunMetadata,
    ScheduledSession,
    SessionError,
)
from carpool_batching.core.layout import flatten
from carpool_batching.core.replies import OnReply, Opening, Replies
from carpool_batching.core.task import CallbackTask, Outcome, Task
from carpool_batching.wrappers.streams import StreamingSession
from carpool_server.backends.python.triton import messages
from carpool_server.serving.listed.link import Link
from carpool_server.serving.listed.queue import ToldAside
from carpool_server.serving.meters import VersionMeters


class DecoupledSession(StreamingSession):
    """A request opens at its first reply, or when `execute` has returned.

    On trial it waits for that reply, so that an error can still send it to the version that works.
    """

    def __init__(
        self,
        queues: Sequence[ScheduledSession],
        links: Sequence[Link],
        max_streams: int,
        meters: VersionMeters,
    ) -> None:
        super().__init__(queues, max_streams)
        self._links = links
        self.meters = meters

    def open(self, task: Task, place: int, number: int) -> None:
        link = self._links[place]
        pushed = link.listeners[number] = _Pushed(self, link, place, number, task)
        plan = replace(task.plan, parameters={**task.plan.parameters, "stream": number})
        run = CallbackTask(plan, task.buffers, pushed.ran, task.deadline, task.priority, task)
        self.opened(place, number, pushed)
        try:
            self._queues[place].enqueue(run)
        except SessionError:
            del link.listeners[number]
            raise


class _Pushed(Replies):
    def __init__(
        self, session: DecoupledSession, link: Link, place: int, number: int, task: Task
    ) -> None:
        super().__init__()
        self.is_accepted = False
        self._link, self._number, self._fetches = link, number, task.plan.fetches
        self._ended = partial(session.ended, place, number)
        self._meters = meters = session.meters
        self._is_on_trial = bool(meters.on_first_answer) and not meters.has_answered
        self._is_step = session.spec is not None and session.spec.takes_sequence_id
        self._began = monotonic()
        self._run = RunMetadata(0.0, 0.0, 0.0, task.plan.rows, 0, 0, CloseReason.UNBATCHED)
        self._lock = threading.Lock()  # Guards the rest, and is never held while calling out.
        self._task: Task | None = task
        self._unread: deque[tuple[Outcome | None, bool, int]] = deque()
        self._reader: OnReply | None = None
        self._is_complete = self._has_failed = False
        self._read_bytes = 0
        self._owed = -1  # Once `execute` has returned, how many of its replies are unread.

    def ran(self, outcome: Outcome) -> None:
        """Once the model has the request, all news of it comes in order over the link."""
        if isinstance(outcome, SessionError) and not (
            self.is_accepted or isinstance(outcome, ToldAside)
        ):
            self.push(outcome, True)

    def returned(self) -> None:
        """A model may keep a sender for many steps, so the next waits only for what is sent."""
        with self._lock:
            self._owed = owed = len(self._unread)
        if self._is_step or not self._is_on_trial:
            self._open()
        if not owed:
            self.settle()

    def _open(self) -> None:
        with self._lock:
            task, self._task = self._task, None
        if task:
            Opening(self, self._run._replace(queue_seconds=monotonic() - self._began)).offer_to(
                task
            )

    def push(self, answer: messages.Answer, is_last: bool) -> None:
        outcome: Outcome | None
        weight = messages.weight(answer)
        if answer is None or isinstance(answer, SessionError):
            outcome = answer
        else:
            outcome = Result(*flatten(answer), (), self._run).only(self._fetches)
            outcome = outcome.annotated(messages.parameters_of(answer))
        with self._lock:
            if self._is_complete:
                return
            self._has_failed |= isinstance(outcome, SessionError)
            is_last |= self._has_failed and self._is_on_trial and self._task is not None
            self._is_complete, refused = is_last, None
            if is_last and isinstance(outcome, SessionError):
                refused, self._task = self._task, None
            self._unread.append((outcome, is_last, weight))
        if is_last:
            self._link.listeners.pop(self._number, None)
            if isinstance(outcome, SessionError):
                self._link.cancel(self._number)
            self._ended()
        if not self._has_failed:
            self._meters.answered()
        if refused and outcome is not None:
            refused.complete(outcome)
        self._open()
        self._hand_over()

    def next(self, on_reply: OnReply) -> None:
        self._reader = on_reply
        self._hand_over()

    def close(self) -> None:
        self.push(Drop.ABORTED.error(), True)
        self.settle()

    def _hand_over(self) -> None:
        with self._lock:
            if not (self._reader and self._unread):
                return
            reader, self._reader = self._reader, None
            outcome, is_last, weight = self._unread.popleft()
            read = self._read_bytes + weight
            is_due = 16 * read >= messages.MOST_UNREAD_BYTES
            self._read_bytes = 0 if is_due else read
            self._owed = owed = self._owed - 1
        if is_due:
            self._link.send("read", self._number, read)
        reader(outcome, is_last)
        if is_last or not owed:
            self.settle()
