"""Merges concurrent requests into batches, and gives each caller its own rows back."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import numpy.typing as npt

from carpool_batching.backlog import MAX_SIGNATURES
from carpool_batching.errors import Code, SessionError
from carpool_batching.fan_out import FanOut, check_agreement, rows_of
from carpool_batching.layout import Buffer, Layout, flatten
from carpool_batching.merging import with_rows
from carpool_batching.observer import Observer
from carpool_batching.options import BatchingOptions, Signature
from carpool_batching.padding import Padding
from carpool_batching.policy import Instances
from carpool_batching.pool import DEFAULT_POOL
from carpool_batching.queued_session import (
    DEFAULT_BATCHING,
    QueuedSession,
    common_rows,
    resized,
    settle_strings,
)
from carpool_batching.result import CloseReason, Result, RunMetadata
from carpool_batching.scheduler import Scheduler
from carpool_batching.session import DEFAULT_OPTIONS, RunOptions, Session
from carpool_batching.task import Plan, Task

logger = logging.getLogger(__name__)

_WARNING_INTERVAL_SECONDS = 60.0


class BatchingSession(QueuedSession):
    """Wraps a session whose rows are independent.

    Each of `signatures` is batched with its own options, and every other one with `options`. If
    that is `None`, the others are not batched: `run` calls the wrapped session on the caller's
    thread, whatever `instances` says, and `submit` queues them to run alone.
    """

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
        def with_padding(chosen: BatchingOptions) -> tuple[BatchingOptions, Padding | None]:
            return chosen, Padding(chosen, session.spec) if chosen.pad or chosen.trim else None

        self._declared = {key: with_padding(value) for key, value in (signatures or {}).items()}
        self._default = with_padding(options) if options else None
        self._max_signatures = MAX_SIGNATURES + len(self._declared)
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
        signature = Signature((tensor.name for tensor in layout), alone.fetches)
        chosen = self._declared.get(signature, self._default)
        if chosen is None:
            self._warn_undeclared(signature)
        if chosen is None or self._feeds_a_weight(layout):
            return alone
        batching, padding = chosen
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
            signature=str(signature),
            # An empty request gets what the model makes of no rows, as it would alone.
            key=repr((str(signature), alone.pool, dtypes, shapes, parameters, rows == 0)),
            merges=True,
            rows=rows,
            max_rows=_max_rows(batching, alone.nbytes // (rows or 1)),
            width=max(1, sum(tensor.size for tensor in layout) // (rows or 1)),
        )

    def enqueue(self, task: Task) -> None:
        plan = task.plan
        if plan.strings:
            settle_strings(task)
        if plan.rows <= plan.max_rows or not plan.merges:
            self._tenant.add(task)
        else:
            pieces = math.ceil(plan.rows / plan.max_rows)
            # Few pieces wait at a time, so that other callers get their turn in between.
            _Split(task, pieces, self._tenant, self.scheduler).start(2 * self._instances.limit)

    def run(
        self,
        feeds: Mapping[str, npt.ArrayLike],
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Result:
        if self._default is None:
            _refuse_targets(targets)
            signature = Signature(feeds, fetches or (self.spec.outputs if self.spec else ()))
            if signature not in self._declared:
                self._warn_undeclared(signature)
                return self._run_in_line(feeds, fetches, options)
        return super().run(feeds, fetches, targets, options)

    def _run_in_line(
        self, feeds: Mapping[str, npt.ArrayLike], fetches: Sequence[str] | None, options: RunOptions
    ) -> Result:
        started = self.scheduler.clock()
        arrays = {name: np.asarray(feed) for name, feed in feeds.items()}
        outputs = self._session.run(arrays, fetches, (), options)
        seconds = self.scheduler.clock() - started
        metadata = RunMetadata(0.0, seconds, seconds, 1, 0, 0, CloseReason.UNBATCHED)
        return Result(*flatten(outputs), tuple(fetches or outputs), metadata)

    def _feeds_a_weight(self, layout: Layout) -> bool:
        """An optional input without rows applies to a whole run, so the run cannot be shared."""
        inputs = [self.spec.inputs[tensor.name] for tensor in layout] if self.spec else []
        return any(spec.optional and not spec.has_rows for spec in inputs)

    def _warn_undeclared(self, signature: Signature) -> None:
        now = self.scheduler.clock()
        if now - self._warned_at >= _WARNING_INTERVAL_SECONDS:
            self._warned_at = now
            logger.warning("Signature %s is not declared, so it runs unbatched", signature)


class _Split(FanOut):
    """A request with more rows than a batch holds."""

    def piece(self, index: int) -> tuple[Plan, list[Buffer]]:
        plan = self.request.plan
        start = index * plan.max_rows
        stop = min(start + plan.max_rows, plan.rows)
        buffers = [rows_of(buffer, plan.rows, start, stop) for buffer in self.request.buffers]
        return resized(plan, with_rows(plan.layout, stop - start), stop - start), buffers

    def joined_layout(self, layouts: Sequence[Layout]) -> Layout:
        whole = [with_rows(layout, self.request.plan.rows) for layout in layouts]
        check_agreement(whole, "piece")
        return whole[0]


def _max_rows(options: BatchingOptions, row_bytes: int) -> int:
    return max(1, min(options.max_batch_size, options.max_batch_bytes // (row_bytes or 1)))


def _refuse_targets(targets: Sequence[str]) -> None:
    if targets:
        raise SessionError(
            Code.PERMISSION_DENIED,
            "a batching session does not support target nodes; turn batching off to run them",
        )
