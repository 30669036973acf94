"""Machines drift, so contenders take turns in short rounds and are compared round by round."""

import statistics
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias


class Sample(NamedTuple):
    """One contender's round."""

    rate: float
    p50_ms: float | None = None
    p99_ms: float | None = None


# Runs for about this many seconds, and leaves its server idle.
Contender: TypeAlias = Callable[[float], Sample]
Results: TypeAlias = dict[str, list[Sample]]


class Spread(NamedTuple):
    median: float
    low: float
    high: float

    @staticmethod
    def of(values: Iterable[float]) -> "Spread":
        ordered = sorted(values)
        return Spread(statistics.median(ordered), ordered[0], ordered[-1])


class Rounds(NamedTuple):
    count: int
    seconds: float

    def longer(self, factor: float) -> "Rounds":
        return Rounds(self.count, self.seconds * factor)

    def alternate(self, contenders: Mapping[str, Contender]) -> Results:
        """Half a round warms each up. The order then reverses every round, which cancels drift."""
        for contender in contenders.values():
            contender(self.seconds / 2)
        results: Results = {name: [] for name in contenders}
        order = list(contenders)
        for number in range(self.count):
            for name in order:
                results[name].append(contenders[name](self.seconds))
            _progress(f"round {number + 1}", {name: results[name][-1].rate for name in results})
            order.reverse()
        return results

    def screen(self, contenders: Mapping[str, Contender], keep: int = 1) -> dict[str, Contender]:
        """The fastest in half a round. That figure holds the winner's luck, so it is not kept."""
        if len(contenders) <= keep:
            return dict(contenders)
        rates = {}
        for name, contender in contenders.items():
            contender(self.seconds / 10)
            rates[name] = contender(self.seconds / 2).rate
        _progress("screening", rates)
        return {name: contenders[name] for name in sorted(rates, key=rates.get)[-keep:]}

    def best(self, contenders: Mapping[str, Contender], finalists: int) -> dict[str, Contender]:
        """The one fastest, settled in rounds that do not count, for the same reason."""
        kept = self.screen(contenders, finalists)
        name = fastest(Rounds(3, self.seconds / 2).alternate(kept), kept)
        return {name: kept[name]}


def spread(samples: Sequence[Sample], field: str = "rate") -> Spread:
    return Spread.of(getattr(sample, field) for sample in samples)


def ratio(ours: Sequence[Sample], theirs: Sequence[Sample], field: str = "rate") -> Spread:
    pairs = zip(ours, theirs, strict=True)
    return Spread.of(getattr(a, field) / getattr(b, field) for a, b in pairs)


def fastest(results: Results, names: Iterable[str]) -> str:
    return max(names, key=lambda name: spread(results[name]).median)


def _progress(stage: str, rates: Mapping[str, float]) -> None:
    figures = "; ".join(f"{name}: {rate:,.0f}/s" for name, rate in rates.items())
    print(f"  {stage}: {figures}", file=sys.stderr)
