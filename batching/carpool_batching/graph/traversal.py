"""One request on its way through a graph.

No thread waits for a node: whichever thread ends one starts those that it has made ready. The
request completes once, after its last started node has ended, with the first error if there was
one. An error or a cancellation cancels the nodes that are under way, and starts no more.
"""

import logging
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from carpool_batching.core.errors import Code, SessionClosed, SessionError, as_outcome
from carpool_batching.core.observer import Drop
from carpool_batching.core.result import CloseReason, Result, RunMetadata
from carpool_batching.core.task import CallbackTask, NodeCall, Outcome, Task, code_and_run
from carpool_batching.graph.definition import Callee
from carpool_batching.graph.instance import GraphPlan, Instance, Value
from carpool_batching.graph.pins import Pins
from carpool_batching.graph.wiring import ARGUMENTS, Origin
from carpool_batching.scheduling.scheduler import Scheduler

logger = logging.getLogger(__name__)

MAX_NESTING = 32
_NOTHING_RAN = RunMetadata(0.0, 0.0, 0.0, 0, 0, 0, CloseReason.UNBATCHED)


class Traversal:
    def __init__(
        self,
        instance: Instance,
        request: Task,
        scheduler: Scheduler,
        on_end: Callable[["Traversal", Outcome], object],
    ) -> None:
        assert isinstance(request.plan, GraphPlan), "a task goes to the session that prepared it"
        self.request = request
        self.calls = request.node_calls()
        self.graphs = _nested_in(request, instance)
        outer = caller.pins if (caller := caller_of(request)) else None
        is_pinned = outer and instance in outer.callees
        self.pins: Pins = outer if outer and is_pinned else Pins(outer, request.plan.repeatable)
        self.owns_pins = self.pins is not outer
        self.clock = scheduler.clock
        self.started = self.clock()
        self._instance = instance
        self._plan = request.plan
        self._program = program = request.plan.program
        self._scheduler = scheduler
        self._on_end = on_end
        # Guards the fields below it. It is never held while calling out.
        self._lock = threading.Lock()
        self._values = {
            Origin(ARGUMENTS, name): Value(dtype, shape, buffer)
            for (name, dtype, shape), buffer in zip(self._plan.layout, request.buffers, strict=True)
        }
        self._readers = dict(program.readers)
        self._waits = dict(program.waits)
        self._ready = deque(node for node, count in program.waits.items() if not count)
        self._live: dict[str, Task | None] = {}
        self._metadata: dict[str, RunMetadata] = {}
        self._error: SessionError | None = None
        # Whether a thread is in `_advance`, or has ended the request. That thread starts what
        # others make ready, so nodes that answer at once do not deepen the stack.
        self._advancing = False

    def check_pins(self) -> None:
        """Refuses a request that would lack a callee part of the way through."""
        pinned = self.pins.callees[self._instance]
        for node in self._program.waits:
            if isinstance(error := pinned.get(node), SessionError):
                raise SessionError(error.code, f"node {node!r}: {error.message}")

    def release_pins(self) -> None:
        if self.owns_pins:
            self.pins.release()

    def start(self) -> None:
        """Leaves waking the graph's own scheduler to the caller, who may have more to queue."""
        self.request.on_cancel(self._cancel)
        for scheduler in self._advance() - {self._scheduler}:
            scheduler.wake()

    def fail(self, error: SessionError) -> None:
        with self._lock:
            if self._error is not None:
                return
            self._error = error
            live = [task for task in self._live.values() if task is not None]
        for task in live:
            task.cancel()

    def node_done(self, node: str, outcome: Outcome) -> None:
        self._record(node, outcome)
        for scheduler in self._advance():
            scheduler.wake()

    def successor(self, task: "_NodeTask") -> Callee | None:
        """What has replaced the task's callee, unless the request is bound to that one."""
        node = self._instance.nodes[task.node]
        with suppress(SessionError):
            if not self.pins.is_shared(node):
                callee = node.resolve()
                is_new = callee.session is not task.callee.session
                return callee if is_new or (callee.rival and not task.callee.rival) else None
        return None

    def move(self, task: "_NodeTask", callee: Callee) -> None:
        tensors = zip(task.plan.layout, task.buffers, strict=True)
        inputs = {name: Value(dtype, shape, buffer) for (name, dtype, shape), buffer in tensors}
        try:
            self._enqueue(task.node, callee, inputs)
        except Exception as error:
            self.node_done(task.node, _told(error))
        callee.session.scheduler.wake()

    def _cancel(self) -> None:
        # A caller that gives up at its deadline has not changed its mind.
        expired = self.request.deadline <= self.clock()
        self.fail((Drop.EXPIRED if expired else Drop.CANCELLED).error())

    def _advance(self) -> set[Scheduler]:
        """Starts the ready nodes, or ends the request. Returns the schedulers to wake."""
        stirred: set[Scheduler] = set()
        with self._lock:
            if self._advancing:
                return stirred
            self._advancing = True
        while True:
            with self._lock:
                if self._error is not None or not self._ready:
                    ended = self._advancing = not self._live
                    break
                node = self._ready.popleft()
                self._live[node] = None
                inputs = self._take_inputs(node)
            try:
                stirred.add(self._call(node, inputs))
            except Exception as error:
                self._record(node, _told(error))
        if ended:
            self.request.forget(self._cancel)
            self._on_end(self, self._outcome())
        return stirred

    def _take_inputs(self, node: str) -> dict[str, Value]:
        """Lets go of a tensor when its last reader takes it."""
        inputs = {}
        for name, source in self._program.steps[node].inputs.items():
            if source in self._values:  # An optional argument may not be.
                inputs[name] = self._values[source]
                self._readers[source] -= 1
                if not self._readers[source]:
                    del self._values[source]
        return inputs

    def _call(self, node: str, inputs: dict[str, Value]) -> Scheduler:
        inputs = self._instance.with_constants(node, inputs, self._plan.options.max_queued_bytes)
        callee = self._callee(node)
        while True:
            try:
                self._enqueue(node, callee, inputs)
                return callee.session.scheduler
            except SessionError as error:
                # A session that closed since the look-up has a successor, unless it is found again.
                successor = self._callee(node) if isinstance(error, SessionClosed) else callee
                if successor.session is callee.session:
                    _report(callee, error, 0.0)
                    if self.calls is not None:
                        self.calls.append(NodeCall(node, error.code, self.clock(), 0.0, None, ()))
                    raise
                callee = successor

    def _callee(self, node: str) -> Callee:
        pinned = self.pins.callees.get(self._instance, {}).get(node)
        return pinned if isinstance(pinned, Callee) else self._instance.nodes[node].resolve()

    def _enqueue(self, node: str, callee: Callee, inputs: dict[str, Value]) -> None:
        session = callee.session
        if callee.rival and not self.pins.is_shared(self._instance.nodes[node]):
            session = callee.rival()
        plan, buffers = self._instance.request(node, session, inputs, self._plan)
        task = _NodeTask(plan, buffers, self.request.deadline, self.request.priority)
        task.run, task.node, task.callee, task.started = self, node, callee, self.clock()
        task.calls = None if self.calls is None else []
        with self._lock:
            self._live[node] = task
            task.cancelled = self._error is not None
        session.enqueue(task)

    def _record(self, node: str, outcome: Outcome) -> None:
        step = self._program.steps[node]
        if isinstance(outcome, Result):
            outputs = {
                Origin(node, name): Value(dtype, shape, buffer)
                for (name, dtype, shape), buffer in zip(
                    outcome.layout, outcome.buffers, strict=True
                )
                if name in step.outputs
            }
            if missing := [name for name in step.outputs if Origin(node, name) not in outputs]:
                outcome = SessionError(Code.FAILED_PRECONDITION, f"it gave no {missing[0]!r}")
        if isinstance(outcome, SessionError):
            blamed = SessionError(outcome.code, f"node {node!r}: {outcome.message}")
            blamed.__cause__ = outcome.__cause__
            self.fail(blamed)
        with self._lock:
            del self._live[node]
            if isinstance(outcome, Result) and self._error is None:
                self._values.update(outputs)
                self._metadata[node] = outcome.metadata
                for follower in step.followers:
                    self._waits[follower] -= 1
                    if not self._waits[follower]:
                        self._ready.append(follower)

    def _outcome(self) -> Outcome:
        values, self._values = self._values, {}
        if self._error is not None:
            return self._error
        try:
            layout, buffers = self._instance.results(self._program, values)
        except Exception as error:
            return _told(error)
        nodes = [self._metadata[node] for node in self._program.waits] or [_NOTHING_RAN]
        waited = sum(metadata.queue_seconds for metadata in nodes)
        metadata = RunMetadata.combine(nodes)._replace(queue_seconds=waited)
        return Result(layout, buffers, self._plan.fetches, metadata)


class _NodeTask(Task):
    __slots__ = ("callee", "calls", "node", "run", "started")

    callee: Callee
    calls: list[NodeCall] | None
    node: str
    run: Traversal
    started: float

    def node_calls(self) -> list[NodeCall] | None:
        return self.calls

    def can_move(self) -> bool:
        return self.run.successor(self) is not None

    def complete(self, outcome: Outcome) -> None:
        if isinstance(outcome, SessionClosed) and (callee := self.run.successor(self)):
            self.run.move(self, callee)
            return
        self.buffers = ()  # Its batch keeps the task until every caller in it has been answered.
        seconds = self.run.clock() - self.started
        _report(self.callee, outcome, seconds)
        if (calls := self.run.calls) is not None:
            code, run = code_and_run(outcome)
            calls.append(NodeCall(self.node, code, self.started, seconds, run, self.calls or ()))
        self.run.node_done(self.node, outcome)


def caller_of(request: Task) -> Traversal | None:
    """The run whose node made the request, even through a rival that passes on copies."""
    original = request.token if isinstance(request, CallbackTask) else request
    return original.run if isinstance(original, _NodeTask) else None


def _nested_in(request: Task, instance: Instance) -> tuple[Instance, ...]:
    """The graphs that a request is inside. A swap can close a cycle that no check has seen."""
    outer = caller.graphs if (caller := caller_of(request)) else ()
    if instance in outer:
        raise SessionError(Code.FAILED_PRECONDITION, "graphs call each other in a cycle")
    if len(outer) >= MAX_NESTING:
        raise SessionError(Code.FAILED_PRECONDITION, f"graphs nest more than {MAX_NESTING} deep")
    return (*outer, instance)


def _report(callee: Callee, outcome: Outcome, seconds: float) -> None:
    if callee.on_done is not None:
        try:
            callee.on_done(outcome, seconds)
        except Exception:
            logger.exception("A node's on_done raised")


def _told(error: Exception) -> SessionError:
    if isinstance(error, SessionError):
        return as_outcome(error)
    if isinstance(error, MemoryError):
        return SessionError(Code.RESOURCE_EXHAUSTED, "there is not enough memory for this request")
    logger.error("A node could not be called", exc_info=error)
    return SessionError(Code.INTERNAL, f"calling it raised {type(error).__name__}: {error}")
