"""The virtual clock. It stands in for the scheduler's threads, and for nothing else."""

import heapq
import itertools
import math
import random
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from benchmarks.simulation.machines import Machine
from benchmarks.simulation.traffic import Traffic
from carpool_batching import BatchingOptions, BatchingSession, FunctionSession, Instances
from carpool_batching.core.bundle import Bundle, one_by_one
from carpool_batching.core.layout import TensorInfo
from carpool_batching.core.options import DEFAULT_POOL
from carpool_batching.core.task import Plan
from carpool_batching.policy import Batch
from carpool_batching.scheduling.backlog import Backlog, Dropped


@dataclass
class Tally:
    seconds: float
    latencies: list[float] = field(default_factory=list)
    """Of the requests that were answered in time."""
    late: int = 0
    drops: Counter = field(default_factory=Counter)
    batches: list[Batch] = field(default_factory=list)

    @property
    def rate(self) -> float:
        return len(self.latencies) / self.seconds

    @property
    def mean_latency(self) -> float:
        return sum(self.latencies) / len(self.latencies)


def simulate(
    machine: Machine,
    traffic: Traffic,
    options: BatchingOptions,
    seconds: float,
    seed: int = 0,
    turn_seconds: float = 0.0,
) -> Tally:
    """Counts from a cold start. A seed gives every policy the same independent arrivals.

    Requests that arrive within `turn_seconds` of each other are bundled.
    """
    return _Simulation(machine, traffic, options, seconds, seed, turn_seconds).run()


class _Members(Bundle):
    def hand_over(self, count: int, head: Bundle) -> None:
        """Simulated callers are all alike."""


class _Simulation:
    def __init__(
        self,
        machine: Machine,
        traffic: Traffic,
        options: BatchingOptions,
        seconds: float,
        seed: int,
        turn_seconds: float,
    ) -> None:
        self._turn_seconds = turn_seconds
        self._turn: dict[Plan, list[float]] = {}
        self._machine, self._traffic = machine, traffic
        self._callers, self._noise = random.Random(seed), random.Random(seed + 1)
        self._backlog = Backlog(Instances(machine.instances))
        self._session = BatchingSession(FunctionSession(dict), options)
        self._plan = cache(self._prepare)
        self._tally = Tally(seconds)
        self._events: list[tuple[float, int, Callable[[], None]]] = []
        self._order = itertools.count()
        self._now = 0.0
        self._next_look = math.inf

    def run(self) -> Tally:
        arrivals = self._traffic.arrivals(self._tally.seconds, self._callers)
        self._events = [(time, next(self._order), self._arrive) for time in arrivals]
        while self._events or self._next_look < math.inf:
            if self._events and self._events[0][0] <= self._next_look:
                self._now, _, happen = heapq.heappop(self._events)
                if self._now > self._tally.seconds:
                    break
                happen()
            else:
                self._now = self._next_look
            self._dispatch()
        return self._tally

    def _prepare(self, tokens: int) -> Plan:
        return self._session.prepare((TensorInfo("ids", "int64", (1, tokens)),))

    def _at(self, delay: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._events, (self._now + delay, next(self._order), happen))

    def _arrive(self) -> None:
        plan = self._plan(self._traffic.length(self._callers))
        is_first = not self._turn
        self._turn.setdefault(plan, []).append(self._now + self._traffic.deadline)
        if not self._turn_seconds:
            self._end_turn()
        elif is_first:
            self._at(self._turn_seconds, self._end_turn)

    def _end_turn(self) -> None:
        """The requests of one length that came in one turn are a bundle."""
        turn, self._turn = self._turn, {}
        for plan, deadlines in turn.items():
            refused = []
            bundle = _Members(plan, (), len(deadlines), deadlines)
            self._backlog.add_members(bundle, self._now, refused)
            self._drop(refused)

    def _drop(self, dropped: Dropped) -> None:
        for task, reason in dropped:
            self._tally.drops[reason] += task.count
            for _ in range(task.count):
                self._answered()

    def _dispatch(self) -> None:
        self._next_look = math.inf
        while self._backlog.queues and self._backlog.instances.any_free:
            dropped = []
            taken = self._backlog.take(DEFAULT_POOL, self._now, dropped)
            self._drop(dropped)
            if not isinstance(taken, Batch):
                self._next_look = taken
                return
            tokens = max(task.plan.width for task in taken.tasks)
            progress, first = self._now / self._tally.seconds, not self._tally.batches
            rows = taken.tasks[0].plan.options.padded_rows(taken.rows)
            seconds = self._machine.run_seconds(rows, tokens, progress, first, self._noise)
            self._tally.batches.append(taken)
            self._at(seconds, partial(self._finish, taken, seconds))

    def _finish(self, batch: Batch, seconds: float) -> None:
        self._backlog.finish(batch, seconds, self._now)
        for task in one_by_one(batch.tasks):
            if self._now <= task.deadline:
                self._tally.latencies.append(self._now - task.arrived)
            else:
                self._tally.late += 1
            self._answered()

    def _answered(self) -> None:
        if (away := self._traffic.next_after_answer(self._callers)) is not None:
            self._at(away, self._arrive)
