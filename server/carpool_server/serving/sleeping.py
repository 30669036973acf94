"""What stands in the registry for a version that is out of memory until somebody calls it.

It has the version's specs and meters, so only a request that fits makes it load, and whatever only
describes or counts the version need not know that it sleeps.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from carpool_batching import (
    DEFAULT_OPTIONS,
    RunOptions,
    ScheduledSession,
    Scheduler,
    SessionClosed,
    SessionSpec,
)
from carpool_batching.core.layout import Layout
from carpool_batching.core.task import Plan, Task
from carpool_batching.wrappers.queued import checked_plan
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.waiting import Resume, WaitingRoom


class WaitingSession(ScheduledSession):
    def __init__(
        self, spec: SessionSpec | None, scheduler: Scheduler, room: WaitingRoom, resume: Resume
    ) -> None:
        self.spec, self.scheduler = spec, scheduler
        self._room, self._resume = room, resume

    def prepare(
        self,
        layout: Layout,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Plan:
        plan = checked_plan(self.spec, layout, fetches, targets, options)
        return replace(plan, asked=replace(options, cancellation=None))

    def enqueue(self, task: Task) -> None:
        self._room.enter(task, self._resume)

    def abort(self) -> None:
        self._room.abort()


@dataclass(frozen=True, eq=False, kw_only=True)
class SleepingVersion(ServedVersion):
    """One that has never been loaded has no signatures."""

    room: WaitingRoom

    @classmethod
    def of(
        cls, awake: ServedVersion, room: WaitingRoom, successor: Callable[[], ServedVersion]
    ) -> Self:
        """`successor` finds whatever has its number once the room opens."""
        signatures = {}
        for name, each in awake.signatures.items():
            resume = partial(_pass_on, successor, name)
            session = WaitingSession(each.spec, each.session.scheduler, room, resume)
            signatures[name] = replace(each, session=session)
        return cls(
            name=awake.name,
            number=awake.number,
            backend=awake.backend,
            settings=awake.settings,
            signatures=signatures,
            meters=awake.meters,
            verdicts=awake.verdicts,
            instances=awake.instances,
            isolated=awake.isolated,
            load_id=awake.load_id,
            room=room,
        )

    def queued_rows(self) -> int:
        return self.room.rows

    def abort(self) -> None:
        self.room.abort()

    def close(self) -> None:
        self.room.emptied.result()


def _pass_on(successor: Callable[[], ServedVersion], signature: str, task: Task) -> None:
    if task.can_move():
        task.complete(SessionClosed())
        return
    # A pipeline's call, which has to stay on this version, or a request with nowhere to go.
    session, plan = successor().signature(signature).session, task.plan
    options = replace(
        plan.asked or DEFAULT_OPTIONS, pool=plan.pool or None, parameters=plan.parameters
    )
    task.replan(session.prepare(plan.layout, plan.fetches, plan.targets, options))
    session.enqueue(task)
    session.scheduler.wake()
