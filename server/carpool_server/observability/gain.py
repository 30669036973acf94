"""Reads the learned cost curve out, and says in a sentence what batching is gaining."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from carpool_batching.policy import CostPoint
from carpool_server.observability.traffic import Recent

# A size that has been run once may have been run cold, which would flatter every other size.
_TRUSTED_RUNS = 2
# Rows on one curve differ in length by less than this, so a run this much larger has more rows.
_LARGER = 1.99
_WORTHWHILE = 1.2
_LONE_REQUESTS_PER_RUN = 1.05
# No model runs more rows in less time. A curve that says so by this much has measured interference.
_IMPOSSIBLE = 1.5


class Curve(NamedTuple):
    """The cost of runs whose rows have about `width` elements, smallest run first."""

    tensors: str
    """The feeds and fetches of those runs."""
    width: int
    points: Sequence[CostPoint]


class Gain(NamedTuple):
    sentence: str
    factor: float | None = None
    """Rows a second at the batch size in use, over those at the smallest size measured."""


def curves(learned: Mapping[str, Sequence[CostPoint]]) -> list[Curve]:
    """One for each set of tensors and doubling of row width, as they are learned. Busiest first."""
    groups: defaultdict[tuple[str, int], list[CostPoint]] = defaultdict(list)
    for tensors, points in learned.items():
        for point in points:
            groups[tensors, point.width.bit_length()].append(point)
    found = [_at_one_width(tensors, points) for (tensors, _), points in groups.items()]
    return sorted(found, key=lambda c: sum(p.seconds * p.runs for p in c.points), reverse=True)


def gain(learned: Sequence[Curve], recent: Recent) -> Gain:
    """Compares two points of the busiest curve. Nothing is read between or beyond its points."""
    points = [p for p in learned[0].points if p.runs >= _TRUSTED_RUNS] if learned else []
    if not points:
        return Gain("Too few requests have run to measure what batching gains.")
    smallest = points[0]
    larger = [point for point in points if point.rows >= _LARGER * smallest.rows]
    lone = (recent.requests_per_run or math.inf) < _LONE_REQUESTS_PER_RUN
    if not larger:
        why = "Requests come one at a time, and only" if lone else "Only"
        return Gain(f"{why} runs of about {_rows(smallest)} are measured, so no gain is known yet.")
    rows_now = None if lone else recent.rows_per_run
    batch = _in_use(larger, rows_now)
    if _contradicted(smallest, points) or _contradicted(batch, points):
        return Gain("Run times are too uneven to measure a gain; other work may be taking the CPU.")
    compared = _compared(batch, smallest)
    if not rows_now:
        why = "Requests come one at a time" if lone else "No run has ended lately"
        return Gain(f"{why}, so nothing is merged now. {compared}")
    if _in_use([smallest, batch], rows_now) is smallest:
        return Gain(f"Runs average {rows_now:.1f} rows, so little is gained now. {compared}")
    return Gain(compared, _factor(batch, smallest))


def _in_use(points: Sequence[CostPoint], rows_now: float | None) -> CostPoint:
    """The size nearest to the present one, or else the one that has carried the most rows."""
    if rows_now:
        return min(points, key=lambda point: abs(point.rows - rows_now))
    return max(points, key=lambda point: point.rows * point.runs)


def _contradicted(point: CostPoint, points: Sequence[CostPoint]) -> bool:
    return any(p.rows > point.rows and _IMPOSSIBLE * p.seconds < point.seconds for p in points)


def _at_one_width(tensors: str, points: Sequence[CostPoint]) -> Curve:
    """Cost is learned against elements, so sizes compare only as rows of one width."""
    width = points[0].width
    scaled = [p._replace(rows=p.rows * p.width / width, width=width) for p in points]
    return Curve(tensors, width, scaled)


def _factor(point: CostPoint, smallest: CostPoint) -> float:
    return (point.rows / point.seconds) / (smallest.rows / smallest.seconds)


def _compared(point: CostPoint, smallest: CostPoint) -> str:
    factor = _factor(point, smallest)
    verdict = "gets" if factor >= _WORTHWHILE else "gets only"
    return (
        f"Batching {verdict} {factor:.1f} times the rows a second from the model: a run of "
        f"{_rows(point)} takes {_time(point)}, and a run of {_rows(smallest)} {_time(smallest)}."
    )


def _rows(point: CostPoint) -> str:
    rows = max(1, round(point.rows))
    return "1 row" if rows == 1 else f"{rows} rows"


def _time(point: CostPoint) -> str:
    return f"{point.seconds:.2f} s" if point.seconds >= 0.9995 else f"{point.seconds * 1e3:.3g} ms"
