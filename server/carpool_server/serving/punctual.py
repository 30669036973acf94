"""For a deadline that the transport does not know of, and so does not answer by itself."""

import contextlib
from collections.abc import Sequence
from time import monotonic

from carpool_batching import Code, SessionError
from carpool_batching.core.cancellation import CancellationToken
from carpool_batching.core.layout import Buffer
from carpool_batching.core.task import Outcome
from carpool_batching.scheduling.alarms import ALARMS
from carpool_server.serving.gateway import Gateway, Header, OnDone
from carpool_server.serving.request_ids import RequestId
from carpool_server.serving.served import ServedVersion


def submit_punctually(
    gateway: Gateway,
    header: Header,
    buffers: Sequence[Buffer],
    deadline: float,
    on_done: OnDone,
    request_id: RequestId = "",
) -> CancellationToken:
    """`Gateway.submit`, but `on_done` is called by the deadline, even if the model is running."""
    unanswered, alarms = [on_done], list[int]()

    def answer(outcome: Outcome, version: ServedVersion) -> None:
        tell = None
        with contextlib.suppress(IndexError):  # Of two threads, only one can take it.
            tell = unanswered.pop()
        for alarm in alarms:
            ALARMS.clear(alarm)
        if tell:
            tell(outcome, version)

    def give_up() -> None:
        answer(SessionError(Code.DEADLINE_EXCEEDED, "the deadline passed"), request.route.version)
        request.cancel()

    request = gateway.submit(header, buffers, deadline, answer, request_id)
    alarms.append(ALARMS.set(deadline - monotonic(), give_up))
    if not unanswered:
        ALARMS.clear(alarms[0])
    return request
