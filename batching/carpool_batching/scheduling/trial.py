"""Runs requests through a real queue on the caller's thread, where no observer counts them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from carpool_batching.core.errors import SessionError, as_outcome
from carpool_batching.core.layout import flatten
from carpool_batching.core.options import DEFAULT_POOL, BatchingOptions, PoolOptions
from carpool_batching.core.result import Result
from carpool_batching.core.session import Tensors
from carpool_batching.core.task import CallbackTask, Outcome
from carpool_batching.scheduling.scheduled import ScheduledSession
from carpool_batching.scheduling.scheduler import Scheduler

_UNBOUNDED = 2**62


def trial_scheduler() -> Scheduler:
    """It has no threads, so a session on it needs no closing."""
    return Scheduler({DEFAULT_POOL: PoolOptions(threads=0)})


def trial_options(options: BatchingOptions) -> BatchingOptions:
    """Batches of the same shapes, which take all that is waiting and never wait for more."""
    return replace(
        options,
        batch_timeout_ms=0,
        policy=None,
        queue_timeout_ms=None,
        max_queued_rows=_UNBOUNDED,
        max_queued_bytes=_UNBOUNDED,
    )


def run_together(
    session: ScheduledSession, requests: Sequence[Tensors], fetches: Sequence[str] | None = None
) -> list[Result]:
    """Queues all the requests before any runs. Raises the error of the first that fails."""
    outcomes: dict[int, Outcome] = {}
    plan_for = cache(partial(session.prepare, fetches=fetches))
    # A large trial batch is a few requests, over and over.
    flat = {key: flatten(feeds) for key, feeds in {id(each): each for each in requests}.items()}
    tasks = [
        CallbackTask(plan_for(layout), buffers, partial(outcomes.__setitem__, index))
        for index, (layout, buffers) in enumerate(flat[id(feeds)] for feeds in requests)
    ]
    for task in tasks:
        try:
            session.enqueue(task)
        except SessionError as error:
            task.complete(as_outcome(error))
    while len(outcomes) < len(requests):
        session.scheduler.step()
    results = []
    for _, outcome in sorted(outcomes.items()):
        if isinstance(outcome, SessionError):
            raise outcome
        results.append(outcome)
    return results
