"""Serves many rows with a model that takes one at a time."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from carpool_batching.core.errors import Code, InvalidInput, SessionError
from carpool_batching.core.layout import Buffer, Layout, TensorInfo, rows_of
from carpool_batching.core.observer import Observer
from carpool_batching.core.options import DEFAULT_POOL, BatchingOptions
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Session
from carpool_batching.core.spec import SessionSpec, TensorSpec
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


class MapSession(QueuedSession):
    """Runs the wrapped session once for each row, concurrently, and stacks the results in order.

    If the wrapped session declares a first dimension of 1 or a free one on every mapped input, it
    gets rows of shape `[1, ...]`. Otherwise it gets them without that dimension. Every row gets
    the whole of each of `shared_inputs`. `max_rows_in_flight` bounds the rows of one request that
    are queued or running; by default it is twice `instances`.
    """

    def __init__(
        self,
        session: Session,
        options: BatchingOptions = DEFAULT_BATCHING,
        *,
        shared_inputs: Collection[str] = (),
        max_rows_in_flight: int | None = None,
        scheduler: Scheduler | None = None,
        pool: str = DEFAULT_POOL,
        instances: int | Instances = 1,
        observer: Observer | None = None,
    ) -> None:
        if max_rows_in_flight is not None and max_rows_in_flight < 1:
            raise ValueError(f"max_rows_in_flight is {max_rows_in_flight}; it must be at least 1")
        super().__init__(
            session, options, scheduler=scheduler, pool=pool, instances=instances, observer=observer
        )
        self._in_flight = max_rows_in_flight or 2 * self._instances.limit
        self._shapes = _RowShapes(session.spec, frozenset(shared_inputs))
        self.spec = self._shapes.outer_spec

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        plan = super().prepare(layout, fetches, targets, options)
        rows = common_rows(tuple(t for t in plan.layout if t.name not in self._shapes.shared))
        if not rows:
            raise InvalidInput("the request has no rows, and this model runs once for each row")
        width = sum(tensor.size for tensor in self._shapes.row_layout(plan.layout))
        return replace(plan, rows=rows, width=max(1, width))

    def enqueue(self, task: Task) -> None:
        settle_strings(task)
        _Rows(task, self._shapes, self._dispatcher, self.scheduler).start(self._in_flight)


class _RowShapes:
    """How the shapes of a request relate to those of one row."""

    def __init__(self, spec: SessionSpec | None, shared: frozenset[str]) -> None:
        self.shared = shared
        self.outer_spec = None
        self._inputs_keep_axis = False
        self._outputs_with_axis: set[str] = set()
        if spec is None:
            return
        if unknown := sorted(shared - spec.inputs.keys()):
            raise ValueError(
                f"cannot share {unknown[0]!r}; the inputs are {', '.join(spec.inputs)}"
            )
        mapped = {n: s for n, s in spec.inputs.items() if n not in shared and not s.optional}
        if not mapped:
            raise ValueError("there is no input to map over")
        self.shared = frozenset(spec.inputs.keys() - mapped.keys())
        self._inputs_keep_axis = all(map(_takes_one_row, mapped.values()))
        if self._inputs_keep_axis:
            self._outputs_with_axis = {n for n, s in spec.outputs.items() if _takes_one_row(s)}
        inputs = {name: _with_rows(s, self._inputs_keep_axis) for name, s in mapped.items()}
        outputs = {n: _with_rows(s, n in self._outputs_with_axis) for n, s in spec.outputs.items()}
        self.outer_spec = replace(spec, inputs={**spec.inputs, **inputs}, outputs=outputs)

    def row_layout(self, layout: Layout) -> Layout:
        axis = (1,) if self._inputs_keep_axis else ()
        return tuple(
            t if t.name in self.shared else t._replace(shape=axis + t.shape[1:]) for t in layout
        )

    def stacked(self, output: TensorInfo, rows: int) -> TensorInfo:
        if output.name not in self._outputs_with_axis:
            return output._replace(shape=(rows, *output.shape))
        if output.shape[:1] != (1,):
            raise SessionError(
                Code.FAILED_PRECONDITION,
                f"output {output.name!r} has shape {list(output.shape)} for one input row, "
                "expected one row",
            )
        return output._replace(shape=(rows, *output.shape[1:]))


class _Rows(FanOut):
    def __init__(
        self, request: Task, shapes: _RowShapes, dispatcher: Dispatcher, scheduler: Scheduler
    ) -> None:
        super().__init__(request, request.plan.rows, dispatcher, scheduler)
        self._shapes = shapes
        self._row_plan = resized(request.plan, shapes.row_layout(request.plan.layout), 1)

    def piece(self, index: int) -> tuple[Plan, list[Buffer]]:
        plan, shared = self.request.plan, self._shapes.shared
        return self._row_plan, [
            buffer if tensor.name in shared else rows_of(buffer, plan.rows, index, index + 1)
            for tensor, buffer in zip(plan.layout, self.request.buffers, strict=True)
        ]

    def joined_layout(self, layouts: Sequence[Layout]) -> Layout:
        check_agreement(layouts, "row")
        return tuple(self._shapes.stacked(output, len(layouts)) for output in layouts[0])

    def blame(self, index: int, error: SessionError) -> SessionError:
        blamed = SessionError(error.code, f"row {index}: {error.message}")
        blamed.__cause__ = error.__cause__ or error
        return blamed


def _takes_one_row(spec: TensorSpec) -> bool:
    return spec.shape is not None and spec.shape[:1] in ((1,), (None,))


def _with_rows(spec: TensorSpec, has_axis: bool) -> TensorSpec:
    if spec.dims is None:
        return spec
    max_shape = None if spec.max_shape is None else (None, *spec.max_shape[has_axis:])
    return TensorSpec(spec.dtype, (None, *spec.dims[has_axis:]), max_shape=max_shape)
