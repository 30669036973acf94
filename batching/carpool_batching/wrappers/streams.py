"""Serves a model that gives many replies to a request, one for each of its runs.

The first run has the feeds, and the parameter `stream`, a number for the request. Later ones have
only that number and `turn`, which is `next` or `close`. A run that gives no outputs is the end.
Each run waits its turn in the queue, and is queued only when the reader has asked for a reply.
"""

import itertools
import threading
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from carpool_batching.core.errors import Code, InvalidInput, SessionClosed, SessionError
from carpool_batching.core.layout import Layout
from carpool_batching.core.observer import Drop
from carpool_batching.core.replies import OnReply, Opening, Replies
from carpool_batching.core.result import Result
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions
from carpool_batching.core.task import CallbackTask, Outcome, Plan, Task
from carpool_batching.scheduling.scheduled import ScheduledSession
from carpool_batching.wrappers.turns import TurnQueue


class StreamingSession(ScheduledSession):
    """Completes each task with an `Opening`, and closes only when all its replies have ended.

    `queues` has one for each instance. A request stays on the one that had the fewest.
    """

    def __init__(self, queues: Sequence[ScheduledSession], max_streams: int) -> None:
        self.spec = queues[0].spec
        self.scheduler = queues[0].scheduler
        self._queues = queues
        self._max_streams = max_streams
        self._numbers = itertools.count(1)
        self._changed = threading.Condition(threading.Lock())  # Guards the rest.
        self._open: list[dict[int, Replies | None]] = [{} for _ in queues]
        self._closing = False

    @abstractmethod
    def open(self, task: Task, place: int, number: int) -> None:
        """As `enqueue`. Unless it raises, `ended` must follow."""

    def inner(self) -> Sequence[ScheduledSession]:
        return self._queues

    def live_streams(self) -> int:
        return sum(map(len, self._open))

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        if not options.streamed:
            raise SessionError(
                Code.UNIMPLEMENTED,
                "this model streams its replies (a decoupled transaction policy), so call it with "
                "`client.stream` or a sequence's `stream`, the methods Stream or "
                "ModelStreamInfer, or generate_stream",
            )
        if targets:
            raise InvalidInput("a model that streams has no target nodes")
        return self._queues[0].prepare(layout, fetches, (), options)

    def enqueue(self, task: Task) -> None:
        with self._changed:
            if self._closing:
                raise SessionClosed
            if (live := self.live_streams()) >= self._max_streams:
                message = f"the model has {live} streams, and execution.max_streams allows no more"
                raise SessionError(Code.UNAVAILABLE, message)
            place = min(range(len(self._open)), key=lambda each: len(self._open[each]))
            number = next(self._numbers)
            self._open[place][number] = None
        try:
            self.open(task, place, number)
        except BaseException:
            self.ended(place, number)
            raise

    def opened(self, place: int, number: int, replies: Replies) -> None:
        with self._changed:
            self._open[place][number] = replies

    def ended(self, place: int, number: int) -> None:
        with self._changed:
            self._open[place].pop(number, None)
            self._changed.notify_all()

    def abort(self) -> None:
        with self._changed:
            self._closing = True
            live = [replies for each in self._open for replies in each.values() if replies]
        for replies in live:
            replies.close()
        for queue in self._queues:
            queue.abort()

    def close(self) -> None:
        with self._changed:
            self._closing = True
            self._changed.wait_for(lambda: not self.live_streams())
        for queue in self._queues:
            queue.close()


class GeneratorSession(StreamingSession):
    _queues: Sequence[TurnQueue]

    def open(self, task: Task, place: int, number: int) -> None:
        parameters = {**task.plan.parameters, "stream": number}
        plan = replace(task.plan, fetches=(), parameters=parameters)
        done = partial(self._first_done, task, place, number)
        first = CallbackTask(plan, task.buffers, done, task.deadline, task.priority, task)
        self._queues[place].enqueue(first)

    def _first_done(self, task: Task, place: int, number: int, outcome: Outcome) -> None:
        if not isinstance(outcome, Result):
            self.ended(place, number)
            task.complete(outcome)
            return
        turns = _Turns(self, self._queues[place], place, number, task, outcome)
        self.opened(place, number, turns)
        Opening(turns, outcome.metadata).offer_to(task)


class _Turns(Replies):
    def __init__(
        self,
        session: StreamingSession,
        queue: TurnQueue,
        place: int,
        number: int,
        task: Task,
        first: Result,
    ) -> None:
        super().__init__()
        self._queue, self._number = queue, number
        self._fetches, self._priority = task.plan.fetches, task.priority
        self._ended = partial(session.ended, place, number)
        self._first: Result | None = first
        self._lock = threading.Lock()  # Guards the next, so that a close is queued only once.
        self._is_over = False

    def next(self, on_reply: OnReply) -> None:
        first, self._first = self._first, None
        if self._is_over:
            on_reply(Drop.ABORTED.error(), True)
        elif first is not None:
            self._turn_done(on_reply, first)
        else:
            parameters: dict[str, str | int] = {"stream": self._number, "turn": "next"}
            self._queue.turn(parameters, partial(self._turn_done, on_reply), self._priority)

    def close(self) -> None:
        if self._end():
            parameters: dict[str, str | int] = {"stream": self._number, "turn": "close"}
            self._queue.turn(parameters, self._closed, self._priority)

    def _closed(self, _: Outcome) -> None:
        self._ended()
        self.settle()

    def _end(self) -> bool:
        with self._lock:
            was_over, self._is_over = self._is_over, True
        return not was_over

    def _turn_done(self, on_reply: OnReply, outcome: Outcome) -> None:
        if not isinstance(outcome, Result):
            self.close()  # The turn may never have reached the model.
            on_reply(outcome, True)
        elif outcome.layout:
            on_reply(outcome.only(self._fetches), False)
        else:
            if self._end():
                self._ended()
            on_reply(None, True)
            self.settle()
