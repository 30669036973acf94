"""Runs requests through a real queue on the caller's thread, where no observer counts them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from carpool_batching.core.errors import SessionError
from carpool_batching.core.options import DEFAULT_POOL, BatchingOptions, PoolOptions
from carpool_batching.core.result import Result
from carpool_batching.core.session import Tensors
from carpool_batching.core.task import Outcome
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
    for index, feeds in enumerate(requests):
        session.submit(feeds, fetches, on_done=partial(outcomes.__setitem__, index))
    while len(outcomes) < len(requests):
        session.scheduler.step()
    results = []
    for _, outcome in sorted(outcomes.items()):
        if isinstance(outcome, SessionError):
            raise outcome
        results.append(outcome)
    return results
