"""The one way from a protocol to a model.

A protocol turns its message into a `Header` and buffers. The gateway finds the session, checks the
header once for all the requests that repeat it, queues the request and counts what came of it.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Sequence
from functools import partial
from time import monotonic, time
from typing import NamedTuple, TypeAlias

from carpool_batching import (
    Code,
    Result,
    RunOptions,
    ScheduledSession,
    Scheduler,
    SessionClosed,
    SessionError,
)
from carpool_batching.core.bundle import Bundle
from carpool_batching.core.errors import as_outcome
from carpool_batching.core.layout import Buffer, Layout
from carpool_batching.core.replies import Opening
from carpool_batching.core.session import Step
from carpool_batching.core.task import NodeCall, Outcome, Plan, Task, code_and_run
from carpool_batching.wrappers.sequences import Started
from carpool_server.serving.answer_sizes import declared_bytes
from carpool_server.serving.failures import NO_MODEL, Failures
from carpool_server.serving.following import Ended, Follower, Identities, the_caller
from carpool_server.serving.meters import RequestMeter, RequestMeters
from carpool_server.serving.registry import Registry, Share, Unopened
from carpool_server.serving.request_ids import RequestId, shown_id
from carpool_server.serving.rollout import Dealer
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.sleeping import SleepingVersion, WaitingSession
from carpool_server.serving.slowest import KEPT_PER_MINUTE, SlowRequest
from carpool_server.serving.spare_ones import without_spare_ones
from carpool_server.serving.tryout import Tryout

logger = logging.getLogger(__name__)

# Callers choose shapes, so the number of headers remembered needs a bound.
_MAX_ROUTES = 8192
_MAX_KEPT_TEXT = 1024
# Such as for a model to load.
_NOTABLE_WAIT_SECONDS = 0.001


class Header(NamedTuple):
    """All of a request but its data."""

    api: str
    """Our own name for the method that it came through, such as `Run`. It labels metrics."""
    model: str
    layout: Layout
    version: int | None = None
    label: str = ""
    signature: str = ""
    fetches: tuple[str, ...] = ()
    targets: tuple[str, ...] = ()
    priority: int = 0
    repeat: bool = False
    """Whether an earlier copy of the request may have run."""
    spare_ones: bool = False
    """Whether a shape may end in a 1 that the model's does not have."""
    parameters: tuple[tuple[str, str | int | float | bool], ...] = ()
    """For the model, as `RunOptions` has them."""
    step: Step | None = None
    """A step goes in through `Sequences`."""
    streamed: bool = False
    """Whether its caller can take many replies."""
    caller_parameters: str = ""
    """A JSON object of the parameters that mean nothing to the server."""
    picked: bool = False
    """Whether `version` is the server's own choice, for a request that named none."""

    @property
    def is_shared_out(self) -> bool:
        return self.picked or (self.version is None and not self.label)

    @property
    def recurs(self) -> bool:
        """Whether its route is worth keeping. Only the model can tell whether targets are real."""
        return not (self.targets or self.step or len(self.caller_parameters) > _MAX_KEPT_TEXT)


class Route(NamedTuple):
    version: ServedVersion
    session: ScheduledSession
    plan: Plan
    meter: RequestMeter
    header: Header
    gateway: "Gateway"
    answer_bytes: int | None = None
    """If the model declares it."""
    share: Share | None = None
    """Set if it is one of several routes that the header's requests are shared among."""


# Called once, on any thread, with the outcome and the version that gave it. It must not block.
OnDone: TypeAlias = Callable[[Outcome, ServedVersion], object]


class Request(Task):
    __slots__ = ("caller", "calls", "id", "on_done", "route", "started")

    caller: Identities
    """Set only if the gateway has followers."""
    calls: list[NodeCall]
    """Set only by `node_calls`."""
    id: RequestId
    on_done: OnDone
    route: Route
    started: float

    def ids(self) -> Sequence[RequestId]:
        return [self.id]

    def identities(self) -> Identities:
        return self.caller

    def node_calls(self) -> list[NodeCall] | None:
        if not self.route.gateway.followers:
            return None
        self.calls = getattr(self, "calls", [])
        return self.calls

    def enqueue(self) -> None:
        self.route.session.enqueue(self)

    def complete(self, outcome: Outcome) -> None:
        if not (isinstance(outcome, SessionClosed) and self.moved()):
            self.count_outcome(outcome)
            self.on_done(outcome, self.route.version)

    def count_outcome(self, outcome: Outcome) -> float:
        """Once for each of its callers. Returns the seconds that it took."""
        version, _, _, meter, header, gateway, _, share = self.route
        meters, seconds = version.meters, monotonic() - self.started
        if isinstance(outcome, Result):
            meter.latency.observe_all([seconds] * self.count)
            meters.queue_seconds.observe_all([outcome.metadata.queue_seconds] * self.count)
        else:
            gateway.failures.ended(version.name, version.number, outcome, self.count)
            if outcome.code is Code.INTERNAL or logger.isEnabledFor(logging.DEBUG):
                for request_id in self.ids():
                    meter.failed(outcome.code, seconds)
                    _log_failure(header.api, request_id, outcome, version)
            else:  # Nothing is logged, and under overload most requests end here.
                meter.failed(outcome.code, seconds, self.count)
        if share:
            is_late = isinstance(outcome, SessionError) and outcome.code is Code.DEADLINE_EXCEEDED
            allowed = self.deadline - self.started if is_late else seconds
            share.rollout.count(share.number, outcome, allowed, self.count)
        if seconds > meters.slowest.bar:
            for request_id in self.ids()[:KEPT_PER_MINUTE]:
                meters.slowest.add(self._as_slow(request_id, outcome, seconds))
        if gateway.followers:
            self._tell_followers(outcome, seconds)
        return seconds

    def _tell_followers(self, outcome: Outcome, seconds: float) -> None:
        """Of a stream, once it has ended."""
        route, started, (code, run) = self.route, self.started, code_and_run(outcome)
        if run and (before_its_queue := self.arrived - started) > _NOTABLE_WAIT_SECONDS:
            run = run._replace(queue_seconds=run.queue_seconds + before_its_queue)
        to = route.header.api, route.version.name, route.version.number
        ended = Ended(*to, code, started, seconds, run, getattr(self, "calls", ()))
        first = outcome.first if isinstance(outcome, Started) else outcome
        if isinstance(first, Opening):
            first.watch(partial(route.gateway.tell_of_stream, ended, self.identities()))
        else:
            route.gateway.tell(ended, self.identities())

    def can_move(self) -> bool:
        return self._successor() is not None

    def _successor(self) -> Route | None:
        with contextlib.suppress(SessionError):
            route = self.route.gateway.route(self.route.header)
            return None if route.session is self.route.session else route
        return None

    def moved(self) -> bool:
        """Queues it for the version that has replaced its own, on which it never ran."""
        if (route := self._successor()) is None:
            return False
        self.route = route
        self.replan(route.plan)
        try:
            self.enqueue()
        except SessionError as error:
            self.complete(as_outcome(error))
        route.gateway.wake()
        return True

    def _as_slow(self, request_id: RequestId, outcome: Outcome, seconds: float) -> SlowRequest:
        status, run = (
            ("OK", outcome.metadata) if isinstance(outcome, Result) else (outcome.code.name, None)
        )
        api, layout = self.route.header.api, self.route.plan.layout
        return SlowRequest(seconds, time(), shown_id(request_id), api, layout, status, run)


class Gateway:
    def __init__(self, registry: Registry, scheduler: Scheduler) -> None:
        self.registry = registry
        self._scheduler = scheduler
        self.wake = scheduler.wake
        """Starts what has been submitted. The gRPC transport calls it after each burst."""
        self.draining = False
        self.unrouted = RequestMeters()
        self.failures = Failures()
        self.bundles: set[Bundle] = set()
        """Those that have not been answered. Any thread adds and removes its own."""
        self.followers: list[Follower] = []
        """Added before the first request."""
        self._routes: dict[Header, Route] = {}
        self._dealers: dict[Header, Dealer[Route]] = {}
        registry.on_change(self._forget_routes)

    def submit(
        self,
        header: Header,
        buffers: Sequence[Buffer],
        deadline: float,
        on_done: OnDone,
        request_id: RequestId = "",
    ) -> Request:
        """Either raises `SessionError`, or calls `on_done` exactly once. It never blocks.

        `buffers` must have the lengths that the header's layout gives. `request_id` is the
        caller's name for the request, for the log and the record of the slowest.
        """
        route = None
        try:
            if self.draining:
                raise SessionError(Code.UNAVAILABLE, "the server is shutting down")
            route = self._routes.get(header) or self._route(header)
            while True:
                request = Request(route.plan, buffers, deadline, header.priority)
                request.route, request.on_done, request.started = route, on_done, monotonic()
                request.id = request_id
                if self.followers:
                    request.caller = the_caller(request_id)
                try:
                    route.session.enqueue(request)
                    return request
                except SessionClosed:
                    # Its version was replaced between the look-up and now.
                    closed, route = route, self._route(header)
                    if route.session is closed.session:
                        raise
        except SessionError as error:
            api, model, _, version, label, *_ = header
            if route and (share := route.share):
                version = route.version.number
                share.rollout.count(share.number, error, deadline - monotonic())
            to = (model, version, label, header.signature)
            self.count_refusal(api, error, *to, request_id=request_id)
            raise

    async def run(
        self,
        header: Header,
        buffers: Sequence[Buffer],
        deadline: float = math.inf,
        request_id: RequestId = "",
        note: OnDone = lambda outcome, version: None,
    ) -> tuple[Result, ServedVersion]:
        """`submit` for a coroutine. Cancelling it cancels the request.

        `note` is told first, on the caller's loop, since an error does not say whose it is.
        """
        loop = asyncio.get_running_loop()
        done: asyncio.Future[tuple[Outcome, ServedVersion]] = loop.create_future()

        def settle(outcome: Outcome, version: ServedVersion) -> None:
            if not done.done():
                done.set_result((outcome, version))

        def on_done(outcome: Outcome, version: ServedVersion) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
                loop.call_soon_threadsafe(settle, outcome, version)

        request = self.submit(header, buffers, deadline, on_done, request_id)
        self.wake()
        try:
            async with asyncio.timeout(deadline - monotonic() if deadline < math.inf else None):
                outcome, version = await done
        except TimeoutError:
            outcome = SessionError(Code.DEADLINE_EXCEEDED, "the deadline passed")
            version = request.route.version
        finally:
            if done.cancelled():
                request.cancel()
        note(outcome, version)
        if isinstance(outcome, SessionError):
            raise outcome
        return outcome, version

    def drop_departed(self) -> None:
        for bundle in self.bundles.copy():
            bundle.drop_departed()

    def count_refusal(
        self,
        api: str,
        error: SessionError,
        model: str = "",
        version: int | None = None,
        label: str = "",
        signature: str = "",
        *,
        request_id: RequestId = "",
    ) -> None:
        """Counts a request that a protocol turns away before `submit`, which counts its own."""
        served = None
        if is_known := model in self.registry.entries:
            with contextlib.suppress(SessionError):
                served = self.registry.resolve(model, version, label)
        (served.meter(api, signature) if served else self.unrouted[api]).failed(error.code)
        _log_failure(api, request_id, error, served)
        number = served.number if served else None
        self.failures.refused(model if is_known else NO_MODEL, number, error)
        if self.followers:
            to = api, shown_id(model), number
            self.tell(Ended(*to, error.code, monotonic(), 0.0), the_caller(request_id))

    def tell(self, ended: Ended, identities: Identities) -> None:
        for follower in self.followers:
            follower(ended, identities)

    def tell_of_stream(self, opened: Ended, identities: Identities, code: Code | None) -> None:
        self.tell(opened._replace(code=code, seconds=monotonic() - opened.started), identities)

    def count_late_failure(
        self, header: Header, error: SessionError, version: ServedVersion, request_id: RequestId
    ) -> None:
        """For a stream, which was counted as answered when it opened."""
        version.meter(header.api, header.signature).failed(error.code)
        self.failures.ended(version.name, version.number, error, 1)
        if header.is_shared_out and not header.step and (share := self.registry.share_of(version)):
            share.rollout.count(share.number, error, 0.0)
        _log_failure(header.api, request_id, error, version)

    def route(self, header: Header) -> Route:
        return self._routes.get(header) or self._route(header)

    def deal(self, header: Header, count: int) -> list[tuple[Route, int]]:
        """The routes for this many requests, and how many take each."""
        found = self._routes.get(header) or self._dealers.get(header) or self._look_up(header)
        return found.deal(count) if isinstance(found, Dealer) else [(found, count)]

    def _route(self, header: Header) -> Route:
        return self.deal(header, 1)[0][0]

    def _look_up(self, header: Header) -> Route | Dealer[Route]:
        # Taken before the look-up, so that a route that is already stale lands in a dropped dict.
        routes, dealers, registry = self._routes, self._dealers, self.registry
        if not header.recurs:
            routes, dealers = {}, {}
        if len(routes) + len(dealers) >= _MAX_ROUTES:
            routes.clear()
            dealers.clear()
        # A version that cannot take requests like this one leaves them to the others.
        weighted = []
        for share in registry.shares(header.model, header.version, header.label):
            with contextlib.suppress(SessionError):
                route = self.route_to(share.served, share.tryout, header)._replace(share=share)
                weighted.append((route, share.rollout.shares[share.number]))
        if weighted:
            dealers[header] = dealer = Dealer(weighted)
            return dealer
        try:
            version = registry.resolve(header.model, header.version, header.label)
        except Unopened as error:
            return self._route_to_wait(error.version, header)
        tryout = registry.tryout(version, header.version, header.label)
        route = self.route_to(version, tryout, header)
        if header.picked:
            route = route._replace(share=registry.share_of(version))
        routes[header] = route
        return route

    def _route_to_wait(self, unopened: SleepingVersion, header: Header) -> Route:
        def resume(task: Task) -> None:
            self.route(header)  # It raises what is wrong with the request, or with the model.
            task.complete(SessionClosed())

        session = WaitingSession(None, self._scheduler, unopened.room, resume)
        plan = session.prepare(header.layout)
        return Route(unopened, session, plan, self.unrouted[header.api], header, self)

    def route_to(self, version: ServedVersion, tryout: Tryout | None, header: Header) -> Route:
        signature = version.signature_for(header.signature, [t.name for t in header.layout])
        if tryout:
            credit = partial(_credit, tryout.candidate)
            session = tryout.session(version, signature, self.registry.is_stateful, credit)
        else:
            session = version.signature(signature).session
        may_run = [version, tryout.candidate] if tryout else [version]
        if header.repeat and any(self.registry.is_stateful(v, header.signature) for v in may_run):
            message = f"model {version.name!r} is stateful, and the request may already have run"
            raise SessionError(Code.FAILED_PRECONDITION, message)
        layout = header.layout
        if header.spare_ones:
            layout = without_spare_ones(layout, version, signature)
        options = RunOptions(
            parameters=dict(header.parameters),
            step=header.step,
            streamed=header.streamed,
            caller_parameters=header.caller_parameters,
            repeatable=header.version is not None and not header.picked,
        )
        plan = session.prepare(layout, header.fetches, header.targets, options)
        size = declared_bytes(version.signature(signature).spec, plan.fetches, plan.rows)
        meter = version.meter(header.api, signature)
        return Route(version, session, plan, meter, header, self, size)

    def _forget_routes(self) -> None:
        self._routes, self._dealers = {}, {}


def _credit(version: ServedVersion, request: Task) -> None:
    assert isinstance(request, Request)
    meter = version.meter(request.route.header.api, request.route.header.signature)
    request.route = request.route._replace(version=version, meter=meter)


def _log_failure(
    api: str, request_id: RequestId, error: SessionError, version: ServedVersion | None
) -> None:
    """Warns of a model's first faults, then of ever fewer, so that callers cannot flood the log.

    Every other failure is logged for debugging alone.
    """
    faults = 0
    if version and error.code is Code.INTERNAL:
        meters = list(version.meters.requests.values())
        faults = sum(meter.failures[Code.INTERNAL] for meter in meters)
    warn = faults.bit_count() == 1
    if not (warn or logger.isEnabledFor(logging.DEBUG)):
        return
    fields: dict[str, object] = {"api": api, "status": error.code.name}
    if version:
        fields |= {"model": version.name, "version": version.number}
    if request_id:
        fields["request_id"] = shown_id(request_id)
    if version and warn:
        logger.warning(
            "Model %s version %d failed (%d so far): %.500r",
            *(version.name, version.number, faults, error.message),
            exc_info=error.__cause__,
            extra=fields,
        )
    else:
        logger.debug("A request failed: %.500r", error.message, extra=fields)
