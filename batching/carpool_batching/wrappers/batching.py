"""Merges concurrent requests into batches, and gives each caller its own rows back."""

import logging
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from carpool_batching.core.bundle import Bundle
from carpool_batching.core.errors import Code, SessionClosed, SessionError, as_outcome
from carpool_batching.core.layout import Buffer, Layout, rows_of, with_rows
from carpool_batching.core.observer import Observer
from carpool_batching.core.options import DEFAULT_POOL, BatchingOptions, Signature
from carpool_batching.core.padding import Padding
from carpool_batching.core.result import Result
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Session
from carpool_batching.core.task import Plan, Task, settle_strings
from carpool_batching.policy import Instances
from carpool_batching.scheduling.dispatcher import Dispatcher
from carpool_batching.scheduling.scheduler import Scheduler
from carpool_batching.wrappers.fan_out import FanOut, check_agreement
from carpool_batching.wrappers.queued import (
    DEFAULT_BATCHING,
    QueuedSession,
    common_rows,
    resized,
)
from carpool_batching.wrappers.sharing import RowsOf, without_inputs

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_SECONDS = 60.0


class BatchingSession(QueuedSession):
    """Wraps a session whose rows are independent.

    Each of `signatures` is batched with its own options, and every other one with `options`. If
    that is `None`, the others are not batched: `run` calls the wrapped session on the caller's
    thread, whatever `instances` says, and `submit` queues them to run alone.
    """

    _declared: dict[str, tuple[BatchingOptions, Padding | None]]

    def __init__(
        self,
        session: Session,
        options: BatchingOptions | None = DEFAULT_BATCHING,
        *,
        signatures: Mapping[Signature, BatchingOptions] | None = None,
        scheduler: Scheduler | None = None,
        pool: str = DEFAULT_POOL,
        instances: int | Instances = 1,
        observer: Observer | None = None,
    ) -> None:
        self.spec = spec = session.spec

        def settled(chosen: BatchingOptions) -> tuple[BatchingOptions, Padding | None]:
            if spec is not None and spec.stateful:
                chosen = replace(chosen, rerun_failed=False)
            if spec is not None and spec.measure:
                chosen = replace(
                    chosen, group_by_length=True, padding_cost=spec.measure.padding_cost
                )
            return chosen, Padding(chosen, spec) if chosen.pad or chosen.trim else None

        self._declared = {
            self._signature(key.feeds, key.fetches): settled(value)
            for key, value in (signatures or {}).items()
        }
        self._default = settled(options) if options else None
        self._warned_at = -math.inf
        super().__init__(
            session,
            options or DEFAULT_BATCHING,
            scheduler=scheduler,
            pool=pool,
            instances=instances,
            observer=observer,
        )

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        _refuse_targets(targets)
        alone = super().prepare(layout, fetches, (), options)
        layout = alone.layout
        signature = self._signature([tensor.name for tensor in layout], alone.fetches)
        chosen = self._declared.get(signature, self._default)
        if chosen is None:
            self._warn_undeclared(signature)
            return alone
        batching, padding = chosen
        of_rows = without_inputs(alone, batching.shared_inputs) if batching.shared_inputs else alone
        if self._feeds_a_weight(of_rows.layout) or (layout and not of_rows.layout):
            return alone
        merging = self._merging(of_rows, signature, batching, padding)
        if len(of_rows.layout) < len(layout):
            return replace(alone, alone=alone, of_rows=merging)
        return merging

    def _merging(
        self, alone: Plan, signature: str, batching: BatchingOptions, padding: Padding | None
    ) -> Plan:
        layout = alone.layout
        rows = common_rows(layout)
        shapes = padding.batch_shapes(layout) if padding and rows else None
        if shapes is None:
            padding, shapes = None, [tensor.shape[1:] for tensor in layout]
        dtypes = [tensor.dtype for tensor in layout]
        parameters = sorted(alone.parameters.items())
        return replace(
            alone,
            options=batching,
            padding=padding,
            signature=signature,
            # An empty request gets what the model makes of no rows, as it would alone.
            key=repr((signature, alone.pool, dtypes, shapes, parameters, rows == 0)),
            merges=True,
            alone=alone,
            rows=rows,
            max_rows=batching.rows_per_run(alone.nbytes // (rows or 1)),
            width=max(1, sum(tensor.size for tensor in layout) // (rows or 1)),
        )

    def enqueue(self, task: Task) -> None:
        if task.plan.of_rows:
            rows = RowsOf(task, task.plan.of_rows)
            try:
                BatchingSession.enqueue(self, rows)
            except SessionError:
                task.forget(rows.cancel)  # Or the two would keep each other alive.
                raise
            return
        plan = task.plan
        piece_rows = plan.max_rows
        if plan.strings:
            settle_strings(task)
            if self._measurer and plan.rows:
                self._measurer.add(task)
                return
            if plan.merges and task.nbytes > plan.options.max_batch_bytes:
                piece_rows = plan.options.rows_per_run(_largest_row_bytes(task))
        if plan.rows <= piece_rows or not plan.merges:
            self._dispatcher.add(task)
        else:
            # Few pieces wait at a time, so that other callers get their turn in between.
            _Split(task, piece_rows, self._dispatcher, self.scheduler).start(
                2 * self._instances.limit
            )

    def enqueue_bundle(self, bundle: Bundle) -> None:
        plan = bundle.member_plan
        if plan.merges and 0 < plan.rows <= plan.max_rows and not bundle.cancelled:
            try:
                self._dispatcher.add_bundle(bundle)
            except SessionClosed as error:
                bundle.refuse(as_outcome(error))
        else:
            super().enqueue_bundle(bundle)

    def run(
        self,
        feeds: Mapping[str, npt.ArrayLike],
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Result:
        if self._default is not None or self._signature(feeds, fetches) in self._declared:
            return super().run(feeds, fetches, targets, options)
        try:
            return self._run_through(self._run_in_line, feeds, fetches, targets, options)
        except SessionError as error:
            if isinstance(error.__cause__, KeyboardInterrupt):
                raise KeyboardInterrupt from None
            raise

    def _run_in_line(self, task: Task) -> None:
        settle_strings(task)
        self._dispatcher.run_in_line(task)

    def _signature(self, feeds: Iterable[str], fetches: Collection[str] | None) -> str:
        return str(Signature(feeds, list(fetches or (self.spec.outputs if self.spec else ()))))

    def _feeds_a_weight(self, layout: Layout) -> bool:
        """An optional input without rows applies to a whole run, so the run cannot be shared."""
        inputs = [self.spec.inputs[tensor.name] for tensor in layout] if self.spec else []
        return any(spec.optional and not spec.has_rows for spec in inputs)

    def _warn_undeclared(self, signature: str) -> None:
        now = self.scheduler.clock()
        if now - self._warned_at >= _WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            logger.warning("Signature %s is not declared, so it runs unbatched", signature)


class _Split(FanOut):
    """A request with more rows than a batch holds."""

    def __init__(
        self, request: Task, rows: int, dispatcher: Dispatcher, scheduler: Scheduler
    ) -> None:
        super().__init__(request, math.ceil(request.plan.rows / rows), dispatcher, scheduler)
        self._piece_rows = rows

    def piece(self, index: int) -> tuple[Plan, list[Buffer]]:
        plan = self.request.plan
        start = index * self._piece_rows
        stop = min(start + self._piece_rows, plan.rows)
        buffers = [rows_of(buffer, plan.rows, start, stop) for buffer in self.request.buffers]
        return resized(plan, with_rows(plan.layout, stop - start), stop - start), buffers

    def joined_layout(self, layouts: Sequence[Layout]) -> Layout:
        whole = [with_rows(layout, self.request.plan.rows) for layout in layouts]
        check_agreement(whole, "piece")
        return whole[0]


def _largest_row_bytes(task: Task) -> int:
    plan = task.plan
    lengths = [np.fromiter(map(len, task.buffers[index]), np.int64) for index in plan.strings]
    by_row = np.hstack([each.reshape(plan.rows, -1) for each in lengths]).sum(axis=1)
    return plan.nbytes // plan.rows + int(by_row.max())


def _refuse_targets(targets: Sequence[str]) -> None:
    if targets:
        raise SessionError(
            Code.PERMISSION_DENIED,
            "a batching session does not support target nodes; turn batching off to run them",
        )
