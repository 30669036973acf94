"""When simulated requests arrive."""

import math
import random
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Traffic:
    deadline: float = math.inf
    """Seconds after its arrival by which a request must be answered."""
    tokens: int | None = 32
    """`None` is log-normal, with a median of 12, from 4 to 128."""

    def arrivals(self, seconds: float, chance: random.Random) -> Iterator[float]:
        """The times of the requests that do not depend on an answer, in order."""
        raise NotImplementedError

    def next_after_answer(self, chance: random.Random) -> float | None:
        """How long a caller takes to send its next request, if it sends one."""
        return None

    def length(self, chance: random.Random) -> int:
        return self.tokens or min(128, max(4, round(chance.lognormvariate(math.log(12), 0.6))))


@dataclass(frozen=True, kw_only=True)
class Steady(Traffic):
    """Poisson arrivals."""

    rate: float

    def arrivals(self, seconds: float, chance: random.Random) -> Iterator[float]:
        time = 0.0
        while (time := time + chance.expovariate(self.rate)) < seconds:
            yield time


@dataclass(frozen=True, kw_only=True)
class Bursty(Traffic):
    """Bursts at random times, of `burst` requests on average, 20 microseconds apart."""

    rate: float
    burst: int

    def arrivals(self, seconds: float, chance: random.Random) -> Iterator[float]:
        starts = Steady(rate=self.rate / self.burst).arrivals(seconds, chance)
        sizes = range(1, 2 * self.burst)
        yield from sorted(t + 20e-6 * i for t in starts for i in range(chance.choice(sizes)))


@dataclass(frozen=True, kw_only=True)
class ClosedLoop(Traffic):
    """Each caller sends again once it has its answer, after `away` seconds on average."""

    callers: int
    away: float

    def arrivals(self, seconds: float, chance: random.Random) -> Iterator[float]:
        yield from sorted(chance.uniform(0, self.away) for _ in range(self.callers))

    def next_after_answer(self, chance: random.Random) -> float:
        return self.away * chance.uniform(0.5, 1.5)
