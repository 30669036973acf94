"""What a run costs, learned from the runs that happen anyway.

Cost is a curve over the elements in a batch, one curve for each doubling of row width. A curve is
a few knots joined by straight lines. All curves share one level, which follows the machine as it
speeds up and slows down, so that sizes measured at different times stay comparable.

Outside the measured range an estimate is optimistic. That makes the policy try such sizes, and it
keeps a guess from turning a caller away.
"""

import math
from bisect import bisect_left, bisect_right
from collections import deque
from dataclasses import dataclass
from typing import NamedTuple

from carpool_batching.core.options import BatchingOptions

# Noise makes a run slower, hardly ever faster, so a young knot keeps the least of its samples.
_YOUNG_RUNS = 2
# The most that one sample can differ from the estimate, as a log ratio. Beyond it is an outlier,
# unless this many come in a row: then the model or the machine has changed.
_OUTLIER = 0.35
_OUTLIERS_TO_BELIEVE = 3
_LEVEL_GAIN = 0.2
# A rising level lifts no knot past this many times the slower of its last two samples. Stalls
# would otherwise lift, again and again, the knots that are not being measured.
_MOST_INFERRED = 2.0
# A knot measured run after run moves slowly, and leaves drift to the level. One not measured for
# `_STALE_RUNS` moves quickly, since what differs there is the shape of the curve.
_FRESH_GAIN, _STALE_GAIN, _STALE_RUNS = 0.03, 0.35, 16


class CostPoint(NamedTuple):
    """A measured point of the cost curve. `width` is elements in a row."""

    rows: float
    width: int
    seconds: float
    runs: int


@dataclass(slots=True)
class _Knot:
    step: int
    width: int
    runs: int
    last_run: int
    last_seconds: float = 0.0
    ceiling: float = math.inf


class _Curve:
    """Knots in rising order, at most one for each half of a doubling in elements."""

    def __init__(self) -> None:
        self.knots: list[_Knot] = []
        self.elements: list[float] = []
        self.costs: list[float] = []

    def at(self, elements: float) -> float:
        xs, ys = self.elements, self.costs
        above = bisect_left(xs, elements)
        if above == 0:
            return ys[0] * elements / xs[0]
        if above < len(xs):
            x, y = xs[above - 1], ys[above - 1]
            return y + (ys[above] - y) * (elements - x) / (xs[above] - x)
        # The slope between two close knots would be mostly noise.
        earlier = bisect_right(xs, 0.6 * xs[-1]) - 1
        slope = max(0.0, (ys[-1] - ys[earlier]) / (xs[-1] - xs[earlier])) if earlier >= 0 else 0.0
        return ys[-1] + slope * (elements - xs[-1])


class CostModel:
    def __init__(self, options: BatchingOptions) -> None:
        self._padded_rows = options.padded_rows
        self._curves: dict[int, _Curve] = {}
        self._level = self._level_when_checked = 1.0
        self._surprises: deque[float] = deque(maxlen=_OUTLIERS_TO_BELIEVE)
        self.runs = 0
        self.largest_rows = 0

    def estimate(self, rows: int, width: int) -> float:
        """Seconds for a run of `rows`, or 0 before anything is known."""
        curve = self._curves.get(width.bit_length()) or self._nearest_curve(width)
        return self._level * curve.at(self._padded_rows(rows) * width) if curve else 0.0

    def at_least(self, rows: int, width: int) -> float:
        """The cost of the next smaller run that was measured, which this one cannot beat."""
        if curve := self._curves.get(width.bit_length()):
            below = bisect_left(curve.elements, 0.8 * self._padded_rows(rows) * width)
            return self._level * curve.costs[below - 1] if below else 0.0
        return 0.0

    def record(self, rows: int, width: int, seconds: float) -> None:
        self.runs += 1
        self.largest_rows = max(self.largest_rows, rows)
        elements, cost = self._padded_rows(rows) * width, seconds / self._level
        step = round(2 * math.log2(elements))
        curve = self._curves.get(width.bit_length())
        if curve is None:
            curve = self._curves[width.bit_length()] = _Curve()
        index = bisect_left(curve.knots, step, key=lambda knot: knot.step)
        if index == len(curve.knots) or curve.knots[index].step != step:
            curve.knots.insert(index, _Knot(step, width, 0, self.runs))
            curve.elements.insert(index, elements)
            curve.costs.insert(index, cost)
        elif curve.knots[index].runs >= _YOUNG_RUNS:
            self._adjust(curve, index, elements, cost)
        elif cost / elements < curve.costs[index] / curve.elements[index]:
            curve.elements[index], curve.costs[index] = elements, cost
        knot = curve.knots[index]
        knot.runs, knot.last_run, knot.width = knot.runs + 1, self.runs, width
        knot.ceiling = _MOST_INFERRED * max(seconds, knot.last_seconds)
        knot.last_seconds = seconds
        if self._level > 1.1 * self._level_when_checked:
            self._hold_under_ceilings()
        self._level_when_checked = min(self._level_when_checked, self._level)

    def points(self) -> list[CostPoint]:
        return [
            CostPoint(elements / knot.width, knot.width, cost * self._level, knot.runs)
            for _, curve in sorted(self._curves.items())
            for knot, elements, cost in zip(curve.knots, curve.elements, curve.costs, strict=True)
        ]

    def _adjust(self, curve: _Curve, index: int, elements: int, cost: float) -> None:
        expected = curve.at(elements)
        surprise = math.log(cost / expected)
        self._surprises.append(surprise)
        least, most = min(self._surprises), max(self._surprises)
        if len(self._surprises) == _OUTLIERS_TO_BELIEVE and (least > _OUTLIER or most < -_OUTLIER):
            self._level *= math.exp(min(least, most, key=abs))
            self._surprises.clear()
            return
        knot = curve.knots[index]
        staleness = min(1.0, (self.runs - knot.last_run - 1) / _STALE_RUNS)
        if staleness == 1 and surprise < -2 * _OUTLIER:
            # No noise makes a run this much faster, and the next sample may be far off.
            curve.elements[index], curve.costs[index] = elements, cost
            return
        surprise = max(-_OUTLIER, min(surprise, _OUTLIER))
        gain = max(1 / knot.runs, _FRESH_GAIN + staleness * (_STALE_GAIN - _FRESH_GAIN))
        curve.costs[index] += gain * (expected * math.exp(surprise) - curve.costs[index])
        curve.elements[index] += gain * (elements - curve.elements[index])
        self._level *= math.exp(_LEVEL_GAIN * (1 - staleness) * (1 - gain) * surprise)

    def _hold_under_ceilings(self) -> None:
        """Also moves the level into the knots, so that it cannot wander off without bound."""
        for curve in self._curves.values():
            pairs = zip(curve.costs, curve.knots, strict=True)
            curve.costs = [min(cost * self._level, knot.ceiling) for cost, knot in pairs]
        self._level = self._level_when_checked = 1.0

    def _nearest_curve(self, width: int) -> _Curve | None:
        wanted = width.bit_length()
        nearest = min(self._curves, key=lambda known: abs(known - wanted), default=wanted)
        return self._curves.get(nearest)
