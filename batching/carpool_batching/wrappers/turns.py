"""A queue for one instance of a model that has work in hand between its runs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from carpool_batching.core.errors import SessionError, as_outcome
from carpool_batching.core.layout import Layout
from carpool_batching.core.session import DEFAULT_OPTIONS, RunOptions
from carpool_batching.core.task import CallbackTask, Outcome, Plan
from carpool_batching.wrappers.queued import QueuedSession

_SIGNATURE = "turns"


class TurnQueue(QueuedSession):
    """All its requests and turns wait in one line, so a long piece of work blocks no short one."""

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        plan = super().prepare(layout, fetches, targets, options)
        return replace(plan, signature=_SIGNATURE, key=plan.pool)

    def turn(
        self,
        parameters: Mapping[str, str | int | float | bool],
        on_done: Callable[[Outcome], object] = lambda _: None,
        priority: int = 0,
    ) -> None:
        """A run without feeds, for work that was accepted earlier. No limit refuses it."""
        plan = Plan(
            layout=(),
            fetches=(),
            pool=self._pool,
            parameters=parameters,
            options=self._unbatched,
            signature=_SIGNATURE,
            key=self._pool,
        )
        try:
            self._dispatcher.add_piece(CallbackTask(plan, (), on_done, priority=priority))
        except SessionError as error:
            on_done(as_outcome(error))
        self.scheduler.wake()
