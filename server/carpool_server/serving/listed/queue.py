"""Batches requests that the model is given one by one, and that each get an answer of their own.

Nothing is merged that the model did not merge itself, so there is nothing for a safety check to
find, and a failed batch is never run again.
"""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from carpool_batching import (
    DEFAULT_OPTIONS,
    BatchingOptions,
    Code,
    InvalidInput,
    Observer,
    PoolOptions,
    QueuedSession,
    Result,
    RunMetadata,
    RunOptions,
    RunReport,
    Session,
    SessionClosed,
    SessionError,
    Tensors,
)
from carpool_batching.core.bundle import Bundle, one_by_one
from carpool_batching.core.errors import as_outcome, as_session_error, without_frames
from carpool_batching.core.layout import Layout, flatten, rows_of, with_rows
from carpool_batching.core.session import refuse_targets
from carpool_batching.core.task import Plan, Task
from carpool_batching.policy import Batch
from carpool_batching.scheduling import merging
from carpool_batching.scheduling.isolation import Outcomes
from carpool_batching.scheduling.runner import Runner
from carpool_batching.wrappers.queued import common_rows
from carpool_server.backends.python.triton import messages
from carpool_server.backends.python.triton.messages import NOTES, Entry
from carpool_server.serving.request_ids import ids_behind


class ToldAside(SessionError):
    """The run of a decoupled model failed, and the request hears so after its replies."""


class ListQueue(QueuedSession):
    """It has a scheduler of its own, so that a run which waits for other models holds no thread
    that they need. `cancel` tells the model of a request, by number, whose caller has gone.
    """

    def __init__(
        self,
        session: Session,
        options: BatchingOptions,
        cancel: Callable[[int], object],
        merges: bool,
        **queueing: Any,
    ) -> None:
        assert session.spec is not None
        self._most_rows, self._cancel = session.spec.listed_rows, cancel
        self._options = replace(options, max_batch_size=max(1, self._most_rows)) if merges else None
        super().__init__(session, options, **queueing)

    def make_runner(self, session: Session, observer: Observer) -> Runner:
        return _ListRunner(session, observer, self.scheduler.clock, self._cancel)

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        refuse_targets(targets)
        asked = RunOptions(step=options.step, caller_parameters=options.caller_parameters)
        plan = replace(super().prepare(layout, fetches), asked=asked)
        if not (self._most_rows and layout):
            return plan
        if not 0 < (rows := common_rows(layout)) <= self._most_rows:
            raise InvalidInput(
                f"the request has {rows} rows, and its batch-size must be from 1 to "
                f"{self._most_rows}"
            )
        if self._options is None:
            return plan
        return replace(
            plan,
            options=self._options,
            signature=str([tensor.name for tensor in layout]),
            key=repr(with_rows(plan.layout, 0)),
            merges=True,
            max_rows=max(rows, self._options.rows_per_run(plan.nbytes // rows)),
        )

    def enqueue(self, task: Task) -> None:
        super().enqueue(task)
        self.scheduler.wake()

    def enqueue_bundle(self, bundle: Bundle) -> None:
        if not bundle.member_plan.merges or bundle.cancelled:
            super().enqueue_bundle(bundle)
            return
        try:
            self._dispatcher.add_bundle(bundle)
        except SessionClosed as error:
            bundle.refuse(as_outcome(error))
        self.scheduler.wake()


class _ListRunner(Runner):
    def __init__(
        self,
        session: Session,
        observer: Observer,
        clock: Callable[[], float],
        cancel: Callable[[int], object],
    ) -> None:
        super().__init__(session, observer, clock)
        self._cancel = cancel
        self._has_rows = bool(session.spec and session.spec.listed_rows)
        self._lock = threading.Lock()  # Guards the next.
        self._last_number = 0

    def execute(self, batch: Batch, pool: PoolOptions) -> tuple[Outcomes, bool]:
        tasks, started = batch.tasks, self._clock()
        rows, count = sum([task.plan.rows for task in tasks]), sum([task.count for task in tasks])
        outcomes: Outcomes
        try:
            outputs = self._outputs(tasks, rows, count)
            seconds = self._clock() - started
            run = RunMetadata(0.0, seconds, seconds / count, rows, 0, 0, batch.reason)
            outcomes = self._outcomes(batch, outputs, count, run)
        except Exception as raised:
            error = without_frames(as_session_error(raised), None)
            seconds, outcomes = self._clock() - started, [(task, error) for task in tasks]
        failed = not any(isinstance(outcome, Result) for _, outcome in outcomes)
        elements = rows * tasks[0].plan.width
        self._observer.on_run(RunReport(rows, 0, elements, 0, seconds, batch.reason, False, failed))
        return outcomes, not failed

    def _outputs(self, tasks: Sequence[Task], rows: int, count: int) -> Tensors:
        with self._lock:
            number, self._last_number = self._last_number + 1, self._last_number + count
        entries, watched = [], []
        for task in tasks:
            entries.append(entry := self._entry(task, number))
            number += task.count
            if task.count == 1:
                watched.append((task, cancel := partial(self._cancel, entry.number)))
                task.on_cancel(cancel)
        is_one = len(tasks) == 1
        feeds = merging.feeds_of(tasks[0], False) if is_one else merging.merge(tasks, rows, rows)
        thread = threading.get_ident()
        self._entered[thread] = self._clock()
        try:
            return self._session.run(feeds | {NOTES: messages.as_tensor(entries)})
        finally:
            del self._entered[thread]
            for task, cancel in watched:
                task.forget(cancel)

    def _entry(self, task: Task, number: int) -> Entry:
        plan, told = task.plan, task.plan.parameters
        asked = plan.asked or DEFAULT_OPTIONS
        step: Any = asked.step or (0, False, False)
        if "sequence_id" in told:
            step = told["sequence_id"], told["sequence_start"], told["sequence_end"]
        ids = ids_behind(task)
        left = 0 if task.deadline == math.inf else max(1, (task.deadline - self._clock()) * 1e6)
        return Entry(
            int(told.get("stream", number)),
            [each if isinstance(each, str) else each.decode(errors="replace") for each in ids],
            plan.rows // task.count if self._has_rows and plan.layout else None,
            plan.fetches,
            asked.caller_parameters,
            int(left),
            step[0],
            step[1] + 2 * step[2],
            int(told["sequence_slot"]) if "sequence_slot" in told else None,
        )

    def _outcomes(self, batch: Batch, outputs: Tensors, count: int, run: RunMetadata) -> Outcomes:
        def result(task: Task, layout: Layout, buffers: Sequence[Any]) -> Result:
            metadata = run._replace(queue_seconds=batch.started - task.arrived)
            return Result(layout, buffers, (), metadata).only(task.plan.fetches)

        outcomes: Outcomes
        if NOTES not in outputs:
            layout, buffers = flatten(outputs)
            if len(batch.tasks) == 1 or not layout:
                return [(task, result(task, layout, buffers)) for task in batch.tasks]
            outcomes, end, each = [], 0, layout[0].shape[0] // count
            for task in batch.tasks:
                start, end = end, end + task.count
                own = [rows_of(buffer, count, start, end) for buffer in buffers]
                outcomes.append((task, result(task, with_rows(layout, each * task.count), own)))
            return outcomes
        batch.tasks[:] = one_by_one(batch.tasks)
        by_place: list[dict[str, Any]] = [{} for _ in batch.tasks]
        for key, array in outputs.items():
            if key != NOTES:
                place, _, name = key.partition("/")
                by_place[int(place)][name] = array
        outcomes, remarks = [], messages.from_tensor(outputs[NOTES])
        for task, remark, arrays in zip(batch.tasks, remarks, by_place, strict=True):
            if remark is None:
                outcomes.append((task, ToldAside(Code.INTERNAL, "execute raised")))
            elif isinstance(error := messages.answer_from(remark, {}), SessionError):
                outcomes.append((task, error))
            else:
                outcomes.append((task, result(task, *flatten(arrays)).annotated(remark)))
        return outcomes
