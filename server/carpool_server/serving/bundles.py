"""The gateway's way in for many requests that have one header."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from time import monotonic
from typing import Self, TypeAlias

from carpool_batching import Code, SessionClosed, SessionError
from carpool_batching.core.bundle import Bundle
from carpool_batching.core.errors import as_outcome
from carpool_batching.core.layout import Buffer
from carpool_batching.core.task import Outcome
from carpool_server.serving.following import Identities, as_caller
from carpool_server.serving.gateway import Gateway, Header, Request
from carpool_server.serving.request_ids import HTTP_HEADER, RequestId
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Callers

# Called on any thread for each part of a bundle, with its callers, their outcome, the version that
# gave it (None for a refusal, of which nothing ran) and the seconds taken. It must not block.
OnAnswers: TypeAlias = Callable[[Callers, Outcome, ServedVersion | None, float], object]


class Requests(Request, Bundle):
    callers: Callers
    on_answers: OnAnswers

    def hand_over(self, count: int, head: Self) -> None:
        head.route, head.started, head.on_answers = self.route, self.started, self.on_answers
        head.callers = self.callers.cut(count)
        self.route.gateway.bundles.add(head)

    def any_gone(self) -> bool:
        return self.callers.any_gone()

    def ids(self) -> Sequence[RequestId]:
        return _ids(self.callers)

    def identities(self) -> Identities:
        return Identities(self.ids, self.callers.headers)

    def complete(self, outcome: Outcome) -> None:
        self._end(outcome, self.route.version)

    def refuse(self, error: SessionError) -> None:
        self._end(error, None)

    def enqueue(self) -> None:
        self.route.session.enqueue_bundle(self)

    def _end(self, outcome: Outcome, version: ServedVersion | None) -> None:
        if isinstance(outcome, SessionClosed) and self.moved():
            return
        self.route.gateway.bundles.discard(self)
        self.on_answers(self.callers, outcome, version, self.count_outcome(outcome))


def submit_bundle(
    gateway: Gateway,
    header: Header,
    callers: Callers,
    buffers: Sequence[Buffer],
    deadlines: Sequence[float] | None,
    on_answers: OnAnswers,
) -> None:
    """Gives every caller to `on_answers` exactly once. It never blocks."""
    try:
        if gateway.draining:
            raise SessionError(Code.UNAVAILABLE, "the server is shutting down")
        *others, (route, _) = gateway.deal(header, len(callers))
    except SessionError as error:
        to = header.model, header.version, header.label, header.signature
        headers = cache(callers.headers)
        for place, request_id in enumerate(_ids(callers)):
            count = partial(gateway.count_refusal, request_id=request_id)
            as_caller(partial(_header, headers, place), count, header.api, error, *to)
        on_answers(callers, as_outcome(error), None, 0.0)
        return
    requests = Requests(route.plan, buffers, len(callers), deadlines, header.priority)
    requests.route, requests.started = route, monotonic()
    requests.callers, requests.on_answers = callers, on_answers
    gateway.bundles.add(requests)
    for other, members in others:
        part = requests.cut(members)
        part.route = other
        part.replan(other.plan)
        part.enqueue()
    route.session.enqueue_bundle(requests)


def _header(headers: Callable[[str], list[str]], place: int, name: str) -> str:
    return headers(name)[place]


def _ids(callers: Callers) -> list[RequestId]:
    pairs = zip(callers.ids(), callers.headers(HTTP_HEADER), strict=True)
    return [own or from_header for own, from_header in pairs]
