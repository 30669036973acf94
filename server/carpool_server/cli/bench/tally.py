"""What one step of a benchmark asked for, and what came of it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np

# A generator with less time to spare than this sends late and reads answers late.
BUSY_LIMIT = 0.8


@dataclass(frozen=True)
class Step:
    """It has either `concurrency` or `rate`."""

    concurrency: int | None
    rate: float | None
    seconds: float
    max_requests: int

    def shares(self, processes: int) -> list[Self]:
        """One for each process that there is work for."""
        count = min(processes, self.concurrency or processes, self.max_requests)
        return [
            replace(
                self,
                concurrency=self.concurrency and (self.concurrency + index) // count,
                rate=self.rate and self.rate / count,
                max_requests=(self.max_requests + index) // count,
            )
            for index in range(count)
        ]


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    """Of each answered request, in seconds from when it was due."""
    runs: float = 0.0
    """A request in a batch of n counts for 1/n of a model run."""
    errors: Counter[str] = field(default_factory=Counter)
    """By status code."""
    first_error: str = ""
    unsent: int = 0
    """Requests that came due, but that there was no time or no room to send."""
    seconds: float = 0.0
    """From the start to the last answer."""
    busy: float = 0.0
    """The share of the time for which the generator, or the busiest of them, was not waiting."""

    @classmethod
    def of_all(cls, parts: Sequence[Self]) -> Self:
        return cls(
            [latency for part in parts for latency in part.latencies],
            sum(part.runs for part in parts),
            sum((part.errors for part in parts), Counter()),
            next((part.first_error for part in parts if part.first_error), ""),
            sum(part.unsent for part in parts),
            max(part.seconds for part in parts),
            max(part.busy for part in parts),
        )

    @property
    def throughput(self) -> float:
        return len(self.latencies) / self.seconds if self.latencies else 0.0

    @property
    def mean_batch(self) -> float | None:
        return len(self.latencies) / self.runs if self.runs else None

    @property
    def generator_is_the_limit(self) -> bool:
        return self.busy > BUSY_LIMIT

    def percentile_ms(self, percent: float) -> float | None:
        """Always a latency that was seen, so that a small sample does not flatter its tail."""
        if not self.latencies:
            return None
        return 1000 * float(np.percentile(self.latencies, percent, method="inverted_cdf"))
