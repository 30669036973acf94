"""How a pipeline's node, or a call from a Python model, is a step of another model's sequence."""

from collections.abc import Sequence

from carpool_batching import (
    DEFAULT_OPTIONS,
    Code,
    RunOptions,
    ScheduledSession,
    SessionClosed,
    SessionError,
)
from carpool_batching.core.layout import Layout
from carpool_batching.core.task import Outcome, Plan, Task
from carpool_batching.wrappers.sequences import no_step
from carpool_server.serving.gateway import Header
from carpool_server.serving.registry import Registry
from carpool_server.serving.request_ids import ids_behind
from carpool_server.serving.sequences import StepRequest
from carpool_server.serving.served import ServedVersion


class JoiningSession(ScheduledSession):
    """Sends each task in as a caller's step is, so that it is ordered, owned and counted as one.

    `to` says where it goes, and `version` is what answers there just now.
    """

    def __init__(self, registry: Registry, version: ServedVersion, to: Header) -> None:
        self._registry, self._to = registry, to
        self._session = version.signature(to.signature).session
        self.spec, self.scheduler = self._session.spec, self._session.scheduler

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        if options.step is None:
            raise no_step()
        return self._session.prepare(layout, fetches, targets, options)

    def enqueue(self, task: Task) -> None:
        plan, asked = task.plan, task.plan.asked or DEFAULT_OPTIONS
        header = self._to._replace(
            layout=plan.layout,
            fetches=plan.fetches,
            priority=task.priority,
            step=asked.step,
            streamed=asked.streamed,
            caller_parameters=asked.caller_parameters,
        )
        request = _JoinedStep(header, task.buffers, task.deadline, ids_behind(task)[0])
        request.task = task
        task.on_cancel(request.cancel)
        self._registry.submit_step(request)

    def abort(self) -> None:
        """The model is aborted by its owner."""


class _JoinedStep(StepRequest):
    task: Task

    def answer(self, outcome: Outcome, version: ServedVersion | None) -> None:
        if isinstance(outcome, SessionClosed):  # The gateway has looked for a successor already.
            outcome = SessionError(Code.UNAVAILABLE, outcome.message)
        self.task.forget(self.cancel)
        self.task.complete(outcome)
