"""A graph as a session: it checks, admits and drains requests, and owns no thread."""

import logging
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import fields, replace

from carpool_batching.core.errors import SessionClosed, SessionError
from carpool_batching.core.layout import Layout
from carpool_batching.core.observer import Drop, GuardedObserver, Observer, RunReport
from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.result import CloseReason
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions
from carpool_batching.core.spec import SessionSpec
from carpool_batching.core.task import Outcome, Plan, Task, settle_strings
from carpool_batching.graph.definition import Graph
from carpool_batching.graph.instance import GraphPlan, Instance
from carpool_batching.graph.pins import Pins
from carpool_batching.graph.traversal import Traversal
from carpool_batching.scheduling.scheduled import ScheduledSession
from carpool_batching.scheduling.scheduler import Scheduler
from carpool_batching.wrappers.queued import DEFAULT_BATCHING, checked_plan

logger = logging.getLogger(__name__)


class GraphSession(ScheduledSession):
    """Calls the nodes that a request's fetches need, each through that node's own queue.

    Raises `GraphError` if the graph's parts do not fit. Targets are nodes to run although no
    fetch needs them. Of `options`, only the limits on the queue apply, to the requests in flight.
    `observer` hears of each request as one run. Closing the graph leaves its nodes open.
    """

    spec: SessionSpec

    def __init__(
        self,
        graph: Graph,
        options: BatchingOptions = DEFAULT_BATCHING,
        *,
        scheduler: Scheduler | None = None,
        observer: Observer | None = None,
    ) -> None:
        self._instance = Instance(graph)
        self.spec = self._instance.spec
        self.scheduler = scheduler or next(iter(graph.nodes.values())).resolve().session.scheduler
        self._options = options
        self._observer = GuardedObserver(observer or Observer())
        # Guards the fields below it. It is never held while calling out.
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._runs: set[Traversal] = set()
        self._rows = self._bytes = 0
        # The threads that are inside callers' callbacks, which `close` waits for too.
        self._delivering: list[int] = []

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        plan = checked_plan(self.spec, layout, fetches, targets, options)
        key = repr((options.pool, sorted(options.parameters.items())))
        asked = RunOptions(step=options.step, caller_parameters=options.caller_parameters)
        plan = replace(plan, options=self._options, key=key, asked=asked)
        known = {field.name: getattr(plan, field.name) for field in fields(plan) if field.init}
        program = self._instance.program(plan.fetches, targets)
        return GraphPlan(program=program, repeatable=options.repeatable, **known)

    def enqueue(self, task: Task) -> None:
        if task.plan.strings:
            settle_strings(task)
        run = Traversal(self._instance, task, self.scheduler, self._end)
        try:
            if run.owns_pins:
                self._pin(run.pins)
            run.check_pins()
            if not self._admit(run):
                self._observer.on_drop(Drop.QUEUE_FULL)
                raise Drop.QUEUE_FULL.error()
        except BaseException:
            run.release_pins()
            raise
        run.start()

    def check(self) -> None:
        """Raises `SessionError` unless every node has a session just now, and they still fit."""
        self._instance.check()

    def abort(self) -> None:
        """Takes no more requests, and fails those in flight once their running nodes have ended."""
        with self._changed:
            self._closed = True
            runs = list(self._runs)
        for run in runs:
            run.fail(Drop.ABORTED.error())

    def close(self) -> None:
        """Refuses new requests and waits until those accepted have been answered."""
        with self._changed:
            if threading.get_ident() in self._delivering:
                raise RuntimeError(
                    "close waits for the session's callbacks, so they cannot call it"
                )
            self._closed = True
        self.scheduler.wake()
        with self._changed:
            self._changed.wait_for(lambda: not self._runs and not self._delivering)

    def _pin(self, pins: Pins) -> None:
        instances, visits = [self._instance], Counter[Instance]()
        for instance in instances:  # It grows as it is walked.
            visits[instance] += 1
            if visits[instance] <= 2:  # The second tells that its nodes are called more than once.
                sessions = (callee.session for callee in pins.take(instance, instance.nodes))
                instances += [s._instance for s in sessions if isinstance(s, GraphSession)]

    def _admit(self, run: Traversal) -> bool:
        with self._changed:
            if self._closed:
                raise SessionClosed
            rows, nbytes = self._rows + run.request.rows, self._bytes + run.request.nbytes
            options = self._options
            if self._runs and (rows > options.max_queued_rows or nbytes > options.max_queued_bytes):
                return False
            self._runs.add(run)
            self._rows, self._bytes = rows, nbytes
            return True

    def _end(self, run: Traversal, outcome: Outcome) -> None:
        request, thread = run.request, threading.get_ident()
        run.release_pins()
        # Its place is free before the caller has the answer, so one that comes straight back fits.
        with self._changed:
            self._runs.remove(run)
            self._rows -= request.rows
            self._bytes -= request.nbytes
            self._delivering.append(thread)
        self._observer.on_run(
            RunReport(
                rows=request.plan.rows,
                padding_rows=0,
                elements=sum(tensor.size for tensor in request.plan.layout),
                padding_elements=0,
                seconds=run.clock() - run.started,
                close_reason=CloseReason.UNBATCHED,
                rerun=False,
                failed=isinstance(outcome, SessionError),
            )
        )
        try:
            request.complete(outcome)
        except BaseException:  # The thread has other requests to answer.
            logger.exception("A completion callback raised")
        with self._changed:
            self._delivering.remove(thread)
            self._changed.notify_all()
