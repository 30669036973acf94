"""Sessions that take a request without making a thread wait for it."""

import math
import threading
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from queue import Empty, SimpleQueue

import numpy.typing as npt

from carpool_batching.core.bundle import Bundle
from carpool_batching.core.cancellation import CancellationToken
from carpool_batching.core.errors import Code, SessionError, as_outcome
from carpool_batching.core.layout import Layout, flatten
from carpool_batching.core.result import Result
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Session
from carpool_batching.core.task import CallbackTask, Outcome, Plan, Task
from carpool_batching.scheduling.scheduler import Scheduler


class ScheduledSession(Session):
    """Offers three ways in, each built on the one before.

    A server calls `prepare` once for a layout, `enqueue` for each request and `scheduler.wake` for
    each burst. `submit` does all three for arrays. `run` is `submit` plus a wait.
    """

    scheduler: Scheduler
    shares_memory = False

    @abstractmethod
    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        """Checks all of a request but its data. Of `options`, `pool` and `parameters` count."""

    @abstractmethod
    def enqueue(self, task: Task) -> None:
        """Either raises `SessionError`, or completes the task exactly once. It never blocks."""

    def enqueue_bundle(self, bundle: Bundle) -> None:
        """`enqueue` for many callers, each of whom is completed, even if it is refused.

        Only a session that merges requests gains by it. Any other takes them one by one.
        """
        for member in bundle.apart():
            try:
                self.enqueue(member)
            except SessionError as error:
                member.refuse(as_outcome(error))

    @abstractmethod
    def abort(self) -> None:
        """Takes no more requests and fails those not yet running. `close` would run them."""

    def inner(self) -> Sequence["ScheduledSession"]:
        """The queues that it owns and passes its requests to."""
        return ()

    def submit(
        self,
        feeds: Mapping[str, npt.ArrayLike],
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
        *,
        on_done: Callable[[Outcome], object],
    ) -> CancellationToken:
        """Returns at once, with a token that cancels the request.

        `on_done` gets a `Result` or a `SessionError`, exactly once, on any thread, and must not
        block. Leave the feeds unchanged until then.
        """
        return self._submit_through(self.enqueue, feeds, fetches, targets, options, on_done)

    def run(
        self,
        feeds: Mapping[str, npt.ArrayLike],
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Result:
        return self._run_through(self.enqueue, feeds, fetches, targets, options)

    def _submit_through(
        self,
        start: Callable[[Task], None],
        feeds: Mapping[str, npt.ArrayLike],
        fetches: Sequence[str] | None,
        targets: Sequence[str],
        options: RunOptions,
        on_done: Callable[[Outcome], object],
    ) -> CancellationToken:
        try:
            layout, buffers = flatten(feeds)
            plan = self.prepare(layout, fetches, targets, options)
        except SessionError as error:
            on_done(as_outcome(error))
            return CancellationToken()
        deadline = math.inf if options.deadline is None else options.deadline
        task = CallbackTask(
            plan, buffers, on_done, deadline, options.priority, options.cancellation
        )
        try:
            start(task)
        except SessionError as error:
            task.complete(as_outcome(error))
        self.scheduler.wake()
        return task

    def _run_through(
        self,
        start: Callable[[Task], None],
        feeds: Mapping[str, npt.ArrayLike],
        fetches: Sequence[str] | None,
        targets: Sequence[str],
        options: RunOptions,
    ) -> Result:
        done: SimpleQueue[Outcome] = SimpleQueue()
        token = self._submit_through(start, feeds, fetches, targets, options, done.put)
        left = math.inf if options.deadline is None else options.deadline - self.scheduler.clock()
        try:
            outcome = done.get(timeout=max(0.0, left) if left < threading.TIMEOUT_MAX / 2 else None)
        except Empty:
            token.cancel()
            raise SessionError(Code.DEADLINE_EXCEEDED, "the deadline passed") from None
        except BaseException:  # Such as Ctrl-C.
            token.cancel()
            raise
        if isinstance(outcome, Result):
            return outcome
        try:
            raise outcome
        finally:
            del outcome  # Or the error and this frame would keep each other, and the feeds, alive.
