"""Sends one step's requests from one event loop, each as a call of its own.

At a fixed rate, requests are due at times that no answer can move, and latency counts from then.
So a server that stalls is charged for every request that it held up, even one that was sent late.
"""

import asyncio
import itertools
import math
import selectors
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from carpool_batching import Tensors
from carpool_client import AsyncClient, CarpoolError, Outputs
from carpool_server.cli.bench.tally import Step, Tally
from carpool_server.cli.common.connecting import Target
from carpool_server.feeds.reading import request_bytes

MAX_IN_FLIGHT = 4096
MAX_BYTES_IN_FLIGHT = 2**30
# Of a step's time. It is not counted: the connection opens, and the server learns the new load.
_WARM_UP_SHARE = 0.1
# A request that is due may still be sent this long after its step has ended.
GRACE_SECONDS = 0.25

Call = Callable[[], Awaitable[Outputs]]


@dataclass(frozen=True)
class Workload:
    target: Target
    requests: Sequence[Tensors]
    """They are sent in turn, over and over."""
    timeout: float

    @property
    def most_in_flight(self) -> int:
        largest = max(map(request_bytes, self.requests))
        return max(1, min(MAX_IN_FLIGHT, MAX_BYTES_IN_FLIGHT // (largest or 1)))


def generate(workload: Workload, step: Step, seed: int) -> Tally:
    selector = _TimedSelector()
    target, requests = workload.target, itertools.cycle(workload.requests)
    how, most_in_flight = {"timeout": workload.timeout, **target.choices}, workload.most_in_flight
    warm_up, measured = parts_of(step)

    async def warm_and_measure() -> Tally:
        async with target.connection.open(AsyncClient) as client:

            def call() -> Awaitable[Outputs]:
                return client.run(target.model, next(requests), **how)

            await apply_load(call, warm_up, most_in_flight, seed)
            started, idle = time.monotonic(), selector.idle_seconds
            tally = await apply_load(call, measured, most_in_flight, seed)
            tally.busy = 1 - (selector.idle_seconds - idle) / (time.monotonic() - started)
            return tally

    with asyncio.Runner(loop_factory=lambda: asyncio.SelectorEventLoop(selector)) as runner:
        return runner.run(warm_and_measure())


async def apply_load(call: Call, step: Step, most_in_flight: int, seed: int) -> Tally:
    """Stops sending when the step's time or count is up, and waits for what is in flight."""
    tally, clock = Tally(), asyncio.get_running_loop().time
    started = clock()
    ends, tickets = started + step.seconds, iter(range(step.max_requests))

    async def request(due: float) -> None:
        try:
            outputs = await call()
        except CarpoolError as error:
            tally.errors[error.code.name] += 1
            tally.first_error = tally.first_error or str(error)
        else:
            tally.latencies.append(clock() - due)
            tally.runs += 1 / max(1, outputs.metadata.batch_size)

    async def caller() -> None:
        for _ in tickets:
            await request(clock())
            if clock() >= ends:
                return

    async def arrivals(group: asyncio.TaskGroup, rate: float) -> None:
        room = asyncio.Semaphore(most_in_flight)
        schedule = (started + offset for offset in arrival_times(step, rate, seed))
        for due in schedule:
            await asyncio.sleep(due - clock())
            await room.acquire()
            if clock() > ends + GRACE_SECONDS:
                tally.unsent = 1 + sum(1 for _ in schedule)
                return
            group.create_task(request(due)).add_done_callback(lambda _: room.release())

    async with asyncio.TaskGroup() as group:
        for _ in range(step.concurrency or 0):
            group.create_task(caller())
        if step.rate:
            await arrivals(group, step.rate)
    tally.seconds = max(clock() - started, span(step))
    return tally


def arrival_times(step: Step, rate: float, seed: int) -> Iterator[float]:
    """As many as the rate asks for, at independent times, as from many callers who never meet."""
    count = max(1, round(rate * span(step)))
    return map(float, np.sort(np.random.default_rng(seed).uniform(0, span(step), count)))


def span(step: Step) -> float:
    """The time over which its requests are due, if it has a rate."""
    return min(step.seconds, step.max_requests / step.rate) if step.rate else 0.0


def parts_of(step: Step) -> tuple[Step, Step]:
    """Its warm-up, and what is measured."""
    seconds, count = step.seconds * _WARM_UP_SHARE, math.ceil(step.max_requests * _WARM_UP_SHARE)
    warm_up = replace(step, seconds=seconds, max_requests=count)
    return warm_up, replace(step, seconds=step.seconds - seconds)


class _TimedSelector(selectors.SelectSelector):
    """Counts the time that its loop has to spare.

    `select` can sleep for microseconds. `epoll` would round up to milliseconds, and send late.
    """

    idle_seconds = 0.0

    def select(self, timeout: float | None = None) -> Any:
        started = time.monotonic()
        try:
            return super().select(timeout)
        finally:
            if timeout != 0:
                self.idle_seconds += time.monotonic() - started
