"""Shares the requests that name no version among several, and notices one that fails too often.

Only requests that were shared out are evidence. They come from the same callers on every version,
so whatever those callers do wrong falls on all alike.
"""

import itertools
import math
import random
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from carpool_batching import Code, Result
from carpool_batching.core.task import Outcome

T = TypeVar("T")

LEAST_INCIDENTS = 5
"""Requests that fail together are one incident, and one is never enough."""
# The likelihood-ratio statistic that chance alone passes about once in 100,000 looks.
_LEAST_EVIDENCE = 20.0
_LEAST_ODDS_RATIO = 2.0
# When the smallest share has had this many requests, all counts are halved.
_REMEMBERED = 2000
# A caller that allows less than this many times the usual latency is at fault itself.
_FAIR_PATIENCE = 4
_FAULTS = (Code.INTERNAL, Code.UNKNOWN, Code.UNAVAILABLE)
_GAVE_UP = (Code.DEADLINE_EXCEEDED, Code.CANCELLED)
# Its multiples fill the unit interval evenly, and fall into step with no pattern of callers.
_GOLDEN = (math.sqrt(5) - 1) / 2


class Dealer(Generic[T]):
    """Any thread may use it."""

    def __init__(self, weighted: Sequence[tuple[T, float]]) -> None:
        total = sum(weight for _, weight in weighted)
        self._choices = [choice for choice, _ in weighted]
        self._edges = [*itertools.accumulate(weight / total for _, weight in weighted[:-1]), 1.0]
        self._turns = itertools.count(random.randrange(2**20))

    def deal(self, count: int) -> list[tuple[T, int]]:
        """Each gets its part of `count`, rounded up or down so as to be right over time."""
        offset, dealt, hands = next(self._turns) * _GOLDEN % 1, 0, []
        for choice, edge in zip(self._choices, self._edges, strict=True):
            if (reached := min(count, int(count * edge + offset))) > dealt:
                hands.append((choice, reached - dealt))
                dealt = reached
        return hands

    def pick(self) -> T:
        return self.deal(1)[0][0]


@dataclass
class _Tally:
    answered: float = 0
    failed: float = 0
    incidents: float = 0
    seconds: float = 0
    """Over those that were answered."""

    @property
    def total(self) -> float:
        return self.answered + self.failed


class Rollout:
    """The evidence on one division of the traffic. `on_verdict` is called with no lock held."""

    def __init__(self, shares: Mapping[int, float], on_verdict: Callable[[], object]) -> None:
        self.shares = shares
        """By version. They add up to 1."""
        self.verdicts: Mapping[int, str] = {}
        """Why a version should be withdrawn."""
        self._dealer = Dealer(list(shares.items()))
        self._on_verdict = on_verdict
        self._lock = threading.Lock()  # Guards the tallies.
        self._tallies = {number: _Tally() for number in shares}

    def pick(self) -> int:
        return self._dealer.pick()

    def count(self, number: int, outcome: Outcome, seconds: float, requests: int = 1) -> None:
        """For those that ran out of time, `seconds` is what their callers allowed."""
        with self._lock:
            tally = self._tallies[number]
            if isinstance(outcome, Result):
                tally.answered += requests
                tally.seconds += requests * seconds
                if tally.answered > _REMEMBERED:
                    self._fade()
                return
            if not (outcome.code in _FAULTS or (outcome.code in _GAVE_UP and self._ample(seconds))):
                return
            tally.failed += requests
            tally.incidents += 1
            if number in self.verdicts or not (verdict := self._verdict(number, outcome.code)):
                return
            self.verdicts = {**self.verdicts, number: verdict}
        self._on_verdict()

    def _ample(self, seconds: float) -> bool:
        usual = (t.seconds / t.answered for t in self._tallies.values() if t.answered)
        return seconds > _FAIR_PATIENCE * min(usual, default=math.inf)

    def _fade(self) -> None:
        if min(tally.total for tally in self._tallies.values()) > _REMEMBERED:
            for number, t in self._tallies.items():
                halves = t.answered / 2, t.failed / 2, t.incidents / 2, t.seconds / 2
                self._tallies[number] = _Tally(*halves)

    def _verdict(self, number: int, code: Code) -> str:
        own, others = self._tallies[number], [t for n, t in self._tallies.items() if n != number]
        rest = _Tally(sum(t.answered for t in others), sum(t.failed for t in others))
        if self.shares[number] >= 0.5 or own.incidents < LEAST_INCIDENTS:
            return ""
        if own.failed * rest.answered <= _LEAST_ODDS_RATIO * rest.failed * own.answered:
            return ""
        both = _Tally(own.answered + rest.answered, own.failed + rest.failed)
        if 2 * (_fit(own) + _fit(rest) - _fit(both)) < _LEAST_EVIDENCE:
            return ""
        # A model's message may quote a caller's input, so only the log has that.
        return (
            f"it failed {own.failed:.0f} of {own.total:.0f} requests, the last with {code.name}, "
            f"while the other versions failed {rest.failed:.0f} of {rest.total:.0f}"
        )


def _fit(tally: _Tally) -> float:
    """The log-likelihood of its outcomes, at its own rate of failure."""
    return sum(n * math.log(n / tally.total) for n in (tally.answered, tally.failed) if n)
