"""What a REST reply to an inference says of itself: which version ran it, and its timing."""

from aiohttp import web

from carpool_batching import Result
from carpool_batching.core.task import Outcome
from carpool_server.serving.gateway import OnDone
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.aiohttp.timing import NOTED, Noted


def noted(outcome: Outcome, version: ServedVersion | None) -> Noted:
    run = outcome.metadata if isinstance(outcome, Result) else None
    return Noted(
        [("X-Model-Version", str(version.number))] if version else [],
        {"queue": run.queue_seconds, "compute": run.compute_seconds} if run else {},
    )


def noting(request: web.Request) -> OnDone:
    """Whatever the request is then answered with has these headers, even a failure."""

    def note(outcome: Outcome, version: ServedVersion) -> None:
        request[NOTED] = noted(outcome, version)

    return note
