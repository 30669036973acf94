"""Runs one batch on a pool thread: merge, run the wrapped session, split."""

import logging
import math
import sys
import threading
from collections.abc import Callable, Sequence
from functools import partial

from carpool_batching.core.errors import (
    Code,
    InvalidInput,
    SessionError,
    as_session_error,
    without_frames,
)
from carpool_batching.core.layout import TensorInfo, flatten
from carpool_batching.core.observer import Drop, Observer, RunReport
from carpool_batching.core.options import PoolOptions
from carpool_batching.core.result import Result, RunMetadata
from carpool_batching.core.session import RunOptions, Session, Tensors
from carpool_batching.core.spec import SessionSpec
from carpool_batching.core.task import Task
from carpool_batching.policy import Batch
from carpool_batching.scheduling import merging
from carpool_batching.scheduling.isolation import Isolator, Outcomes

logger = logging.getLogger(__name__)


class Runner:
    def __init__(self, session: Session, observer: Observer, clock: Callable[[], float]) -> None:
        self._session = session
        self._observer = observer
        self._clock = clock
        self._isolator = Isolator(partial(_abandoned, observer, clock))
        # When each thread that is inside the model went in. A thread writes only its own entry.
        self._entered: dict[int, float] = {}
        self.after_answers: Callable[[Outcomes], object] | None = None
        """Sees the outcomes of each batch that one successful run answered."""

    def execute(self, batch: Batch, pool: PoolOptions) -> tuple[Outcomes, bool]:
        """Returns every task's outcome, and whether one successful run gave them all."""
        try:
            outcomes, clean = self._isolator.run(batch.tasks, partial(self._attempt, batch, pool))
            if clean and (after_answers := self.after_answers):
                after_answers(outcomes)
            return outcomes, clean
        except Exception as error:  # Such as a MemoryError, which may come anywhere.
            logger.exception("A batch could not be run")
            message = f"the batch that held this request failed with {type(error).__name__}"
            return [(task, SessionError(Code.INTERNAL, message)) for task in batch.tasks], False

    def longest_call_seconds(self) -> float:
        now = self._clock()
        return now - min(self._entered.copy().values(), default=now)

    def _attempt(
        self, batch: Batch, pool: PoolOptions, tasks: Sequence[Task], reruns: int
    ) -> Outcomes | SessionError:
        started = self._clock()
        plan = tasks[0].plan
        rows = elements = 0
        for task in tasks:
            rows += task.plan.rows
            elements += task.rows * task.plan.width
        padded_rows = plan.options.padded_rows(rows)
        fed, error, outer = 0, None, sys.exception()
        try:
            parts, fed = self._run(tasks, rows, padded_rows, pool)
        except BaseException as raised:  # A model that calls sys.exit must not end this thread.
            error = without_frames(as_session_error(raised), outer)
        seconds, padding_rows, reason = self._clock() - started, padded_rows - rows, batch.reason
        padding = max(0, fed - elements)
        self._observer.on_run(
            RunReport(
                rows, padding_rows, elements, padding, seconds, reason, reruns > 0, bool(error)
            )
        )
        if error:
            return error
        outcomes: Outcomes = []
        for task, (layout, buffers) in zip(tasks, parts, strict=True):
            waited = batch.started - task.arrived
            share = task.rows * task.plan.width / (elements * task.count)
            metadata = RunMetadata(
                waited, seconds, seconds * share, rows, padding_rows, reruns, reason
            )
            outcomes.append((task, Result(layout, buffers, task.plan.fetches, metadata)))
        return outcomes

    def _run(
        self, tasks: Sequence[Task], rows: int, padded_rows: int, pool: PoolOptions
    ) -> tuple[list[merging.Part], int]:
        """Returns each task's outputs, and how many elements were merged to feed the model."""
        plan = tasks[0].plan
        if len(tasks) == 1 and padded_rows == rows:
            feeds = merging.feeds_of(tasks[0], copy=self._session.shares_memory)
            layout, buffers = self._call(feeds, tasks, pool)
            if plan.merges:
                merging.check_rows(layout, rows)
            return [(layout, buffers)], 0
        if (padding := merging.needs_padding(tasks)) is not None:
            feeds = merging.merge_padded(padding, tasks, padded_rows)
        else:
            feeds = merging.merge(tasks, rows, padded_rows)
        fed = sum([feed.size for feed in feeds.values()])
        layout, buffers = self._call(dict(feeds), tasks, pool)
        merging.check_rows(layout, padded_rows)
        if padding is not None:
            return merging.split_padded(padding, layout, buffers, feeds, tasks), fed
        return merging.split(layout, buffers, tasks, padded_rows), fed

    def _call(self, feeds: Tensors, tasks: Sequence[Task], pool: PoolOptions) -> merging.Part:
        plan, deadline, priority = tasks[0].plan, tasks[0].deadline, tasks[0].priority
        for task in tasks:
            if task.last_deadline > deadline:
                deadline = task.last_deadline
            if task.priority > priority:
                priority = task.priority
        options = RunOptions(
            deadline=deadline if deadline < math.inf else None,
            priority=priority,
            # One caller's cancellation must never stop a run that others are in.
            cancellation=tasks[0] if len(tasks) == 1 == tasks[0].count else None,
            pool=plan.pool,
            parameters=plan.parameters,
            intra_op_threads=pool.intra_op_threads,
        )
        if plan.shared:
            feeds = {**feeds, **{name: value.copy() for name, value in plan.shared.items()}}
        thread = threading.get_ident()
        self._entered[thread] = self._clock()
        try:
            outputs = self._session.run(feeds, plan.fetches or None, plan.targets, options)
        finally:
            self._entered.pop(thread, None)
        return self._own(outputs, plan.fetches)

    def _own(self, outputs: Tensors, fetches: Sequence[str]) -> merging.Part:
        """The outputs that were asked for, in memory that the next run will not overwrite."""
        try:
            layout, buffers = flatten({name: outputs[name] for name in fetches or outputs})
        except KeyError as missing:
            raise SessionError(Code.INTERNAL, f"the model gave no output {missing}") from None
        except InvalidInput as error:
            raise SessionError(Code.INTERNAL, f"the model gave a bad output: {error}") from None
        if self._session.shares_memory:
            buffers = [merging.join(t, [buffer]) for t, buffer in zip(layout, buffers, strict=True)]
        if self._session.spec and not all(map(len, buffers)):
            layout = tuple(_as_declared(tensor, self._session.spec) for tensor in layout)
        return layout, buffers


def reason_to_drop(task: Task, now: float) -> Drop | None:
    """Why nobody is waiting for a task any more, if that is so."""
    if task.cancelled:
        return Drop.CANCELLED
    return Drop.EXPIRED if task.deadline <= now else None


def _as_declared(output: TensorInfo, spec: SessionSpec) -> TensorInfo:
    """An empty array of objects does not show whether it is text or bytes."""
    declared = spec.outputs.get(output.name)
    if declared and not output.size and declared.accepts_dtype(output.dtype):
        return output._replace(dtype=declared.dtype)
    return output


def _abandoned(observer: Observer, clock: Callable[[], float], task: Task) -> SessionError | None:
    reason = reason_to_drop(task, clock())
    if reason is None:
        return None
    if task.counts_as_dropped():
        observer.on_drop(reason)
    return reason.error()
