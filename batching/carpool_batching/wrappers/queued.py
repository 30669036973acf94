"""A session behind a queue: each request gets a run of its own on a thread pool."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.errors import Code, InvalidInput, SessionError
from carpool_batching.core.layout import Layout
from carpool_batching.core.observer import GuardedObserver, Observer
from carpool_batching.core.options import DEFAULT_POOL, BatchingOptions, Signature
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions, Session
from carpool_batching.core.spec import SessionSpec
from carpool_batching.core.task import Plan, Task, settle_strings
from carpool_batching.policy import CostPoint, Instances
from carpool_batching.scheduling.backlog import Backlog
from carpool_batching.scheduling.dispatcher import Dispatcher
from carpool_batching.scheduling.runner import Runner
from carpool_batching.scheduling.scheduled import ScheduledSession
from carpool_batching.scheduling.scheduler import Scheduler
from carpool_batching.wrappers.measuring import Measurer

DEFAULT_BATCHING = BatchingOptions()
# No limit on bytes bounds the rows of empty tensors, and each piece of them costs a run.
MAX_EMPTY_ROWS = 2**16


class QueuedSession(ScheduledSession):
    """Gives any session deadlines, priorities, a bounded queue and a fair share of a pool.

    Of `options`, only the limits on the queue apply. `instances` is the most runs at once. Without
    a `scheduler` it has one of its own. Closing it closes the wrapped session.
    """

    _declared: Collection[str] = ()

    def __init__(
        self,
        session: Session,
        options: BatchingOptions = DEFAULT_BATCHING,
        *,
        scheduler: Scheduler | None = None,
        pool: str = DEFAULT_POOL,
        instances: int | Instances = 1,
        observer: Observer | None = None,
    ) -> None:
        if isinstance(instances, int):
            instances = Instances(instances)
        if instances.limit < 1:
            raise ValueError(f"instances is {instances.limit}; it must be at least 1")
        self.spec = session.spec
        self.scheduler = scheduler or Scheduler()
        self._session = session
        self._pool = self.scheduler.pool(pool).name
        self._instances = instances
        self._unbatched = BatchingOptions(
            max_queued_rows=options.max_queued_rows, max_queued_bytes=options.max_queued_bytes
        )
        observer = GuardedObserver(observer or Observer())
        self._runner = self.make_runner(session, observer)
        backlog = Backlog(instances, declared=self._declared)
        self._dispatcher = Dispatcher(
            self.scheduler, backlog, self._runner, observer, options.queue_timeout_ms
        )
        self._measurer: Measurer | None = None
        # A pool without threads is stepped by hand, and its runs must not depend on ours.
        if self.spec and self.spec.measure and self.scheduler.pool(pool).options.threads:
            self._measurer = Measurer(
                self.spec.measure, self._dispatcher, self.scheduler, 2 * instances.limit
            )

    def make_runner(self, session: Session, observer: Observer) -> Runner:
        return Runner(session, observer, self.scheduler.clock)

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        plan = checked_plan(self.spec, layout, fetches, targets, options)
        pool = self.scheduler.pool(options.pool or self._pool).name
        signature = f"{Signature((t.name for t in layout), plan.fetches)}, unbatched"
        key = repr((signature, pool))
        return replace(plan, pool=pool, options=self._unbatched, signature=signature, key=key)

    def enqueue(self, task: Task) -> None:
        if task.plan.strings:
            settle_strings(task)
            if self._measurer and task.plan.rows:
                self._measurer.add(task)
                return
        self._dispatcher.add(task)

    def abort(self) -> None:
        self._dispatcher.abort()

    def hand_back(self) -> None:
        """Gives up the waiting tasks that say that they `can_move`."""
        self._dispatcher.hand_back()

    def close(self) -> None:
        """Refuses new requests, answers those accepted, then closes the wrapped session."""
        self._dispatcher.close()
        if self._measurer:
            self._measurer.close()
        self._session.close()

    def queued_rows(self) -> int:
        return self._dispatcher.queued_rows()

    def cost_curves(self) -> dict[str, list[CostPoint]]:
        """What the learned policy has measured, by signature."""
        return self._dispatcher.cost_curves()

    def longest_run_seconds(self) -> float:
        """For how long the oldest call that is still inside the wrapped session has been there."""
        return self._runner.longest_call_seconds()


def checked_plan(
    spec: SessionSpec | None,
    layout: Layout,
    fetches: Sequence[str] | None,
    targets: Sequence[str],
    options: RunOptions,
) -> Plan:
    """Checks a request, and works out the part of its plan that is the same in any session."""
    if isinstance(fetches, str):
        raise InvalidInput(f"fetches must be a list of names, such as [{fetches!r}]")
    if len(set(fetches or ())) < len(fetches or ()):
        raise InvalidInput(f"an output is asked for twice in {list(fetches or ())}")
    rows = 1
    if spec is not None:
        spec.check_feeds(layout)
        fetches = spec.resolve_fetches(fetches)
        inputs = spec.inputs
        layout = tuple(tensor._replace(dtype=inputs[tensor.name].dtype) for tensor in layout)
        rows = next((t.shape[0] for t in layout if t.shape and inputs[t.name].has_rows), 1)
    return Plan(
        layout=layout,
        fetches=tuple(fetches or ()),
        targets=tuple(targets),
        pool=options.pool or "",
        parameters=dict(options.parameters),
        rows=rows,
        width=max(1, sum(tensor.size for tensor in layout) // (rows or 1)),
        nbytes=sum(tensor.length for tensor in layout if tensor.dtype not in STRING_DTYPES),
        strings=tuple(i for i, tensor in enumerate(layout) if tensor.dtype in STRING_DTYPES),
    )


def resized(plan: Plan, layout: Layout, rows: int) -> Plan:
    """The plan of a piece of a request."""
    nbytes = sum(tensor.length for tensor in layout if tensor.dtype not in STRING_DTYPES)
    return replace(plan, layout=layout, rows=rows, nbytes=nbytes)


def common_rows(layout: Layout) -> int:
    """The first dimension, which all inputs must have and agree on."""
    if not layout:
        raise InvalidInput("the request has no inputs to take rows from")
    for name, _, shape in layout:
        if not shape:
            raise InvalidInput(f"input {name!r} is a scalar, expected a first dimension of rows")
        if shape[0] != layout[0].shape[0]:
            raise InvalidInput(
                f"input {name!r} has {shape[0]} rows, expected {layout[0].shape[0]} "
                f"as in input {layout[0].name!r}"
            )
    rows = layout[0].shape[0]
    if rows > MAX_EMPTY_ROWS and not any(tensor.size for tensor in layout):
        raise SessionError(
            Code.RESOURCE_EXHAUSTED,
            f"the request has {rows} rows with nothing in them; the most is {MAX_EMPTY_ROWS}",
        )
    return rows
