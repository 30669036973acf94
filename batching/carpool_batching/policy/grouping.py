"""Which requests of different lengths should share a batch.

Padding wastes elements, and each run has a fixed cost, which can be put in elements too. What is
waiting is cut into the ranges of length that make the sum of the two least. The range that holds
the first task of the queue runs, so no length starves.
"""

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.task import Task
from carpool_batching.policy.base import first_rows

# How far into the queue to look for company.
_LOOK_AHEAD = 512
# Lengths this close are never parted, which bounds the search.
_STEPS_PER_DOUBLING = 12
# Until this many runs have been measured, the fixed cost is taken to be that of a few rows.
_RUNS_NEEDED = 5
_FIRST_GUESS_ROWS = 2
_KEPT_PER_RUN = 1 - 1 / 512
# Past a few times the largest run so far, what padding costs is a guess.
_MOST_GROWTH = 3
# A group of this many times the fixed cost loses little by being halved.
_AMPLE = 32
# Now and then the first task runs alone, so that the cost of a small run stays known.
_FIRST_PROBES = (2, 4)
_PROBE_EVERY = 128


def nearest_in_length(tasks: Sequence[Task]) -> list[Task]:
    """The first task, then the others of its priority or above by how near they are in length."""
    first = tasks[0]
    return sorted(
        tasks[:_LOOK_AHEAD],
        key=lambda task: (task.priority < first.priority, abs(task.plan.width - first.plan.width)),
    )


class Group(NamedTuple):
    tasks: Sequence[Task]
    """The first task of the queue and those that join it, in order."""
    probe: bool = False
    ample: bool = False
    """Whether it is so large that a part of it might have a better rate."""


class FixedCost:
    """Fits the seconds of recent runs to a fixed part, a part per row and a part per element.

    Errors count in proportion to a run's time, so a stall moves the fit little.
    """

    def __init__(self) -> None:
        self._products = np.zeros((3, 3))
        self._sums = np.zeros(3)
        self._runs = self._most_elements = 0

    def record(self, rows: int, elements: int, seconds: float) -> None:
        terms = np.array((1, rows, elements)) / seconds
        self._products = _KEPT_PER_RUN * self._products + np.outer(terms, terms)
        self._sums = _KEPT_PER_RUN * self._sums + terms
        self._runs += 1
        self._most_elements = max(self._most_elements, elements)

    def in_elements(self) -> float | None:
        if self._runs < _RUNS_NEEDED:
            return None
        fixed, _, per_element = np.linalg.lstsq(self._products, self._sums)[0].tolist()
        most = _MOST_GROWTH * self._most_elements
        return max(1.0, min(fixed / per_element, most)) if per_element > 0 else most


class Grouper:
    def __init__(self, options: BatchingOptions) -> None:
        self._padded_rows = options.padded_rows
        self._padding_cost = options.padding_cost
        self._fixed_cost = FixedCost()
        self._choices = 0

    def record(self, rows: int, width: int, seconds: float) -> None:
        rows = self._padded_rows(rows)
        self._fixed_cost.record(rows, rows * width, seconds)

    def choose(self, tasks: Sequence[Task], max_rows: int) -> Group:
        self._choices += 1
        if self._choices in _FIRST_PROBES or self._choices % _PROBE_EVERY == 0:
            return Group(tasks[:1], probe=True)
        tasks, own = tasks[:_LOOK_AHEAD], tasks[0].plan.width
        fixed_cost = self._fixed_cost.in_elements() or _FIRST_GUESS_ROWS * own
        ranges = self._ranges(_in_steps(tasks), fixed_cost / self._padding_cost, max_rows)
        above, width = next((low, high) for low, high in ranges if low < own <= high)
        group = first_rows([task for task in tasks if above < task.plan.width <= width], max_rows)
        return Group(group, ample=sum([task.rows for task in group]) * width > _AMPLE * fixed_cost)

    def _ranges(
        self, steps: Sequence[tuple[int, int]], fixed_cost: float, max_rows: int
    ) -> list[tuple[int, int]]:
        """The cheapest ranges, each as the width that it is above and the one that it pads to."""
        # For each number of steps, their least cost, and how many precede the last range.
        best = [(0.0, 0)]
        for end, (width, _) in enumerate(steps, 1):
            options: list[tuple[float, int]] = []
            rows = 0
            for start in reversed(range(end)):
                shorter, added = steps[start]
                if (width - shorter) * added > fixed_cost and options:
                    break  # These would rather have a run of their own.
                rows += added
                cost = math.ceil(rows / max_rows) * fixed_cost + self._padded_rows(rows) * width
                options.append((best[start][0] + cost, start))
            best.append(min(options))
        ranges, end = [], len(steps)
        while end:
            start = best[end][1]
            ranges.append((steps[start - 1][0] if start else 0, steps[end - 1][0]))
            end = start
        return ranges


def _in_steps(tasks: Sequence[Task]) -> list[tuple[int, int]]:
    """The greatest width and the rows of each step, shortest first."""
    rows_by_width: Counter[int] = Counter()
    for task in tasks:
        rows_by_width[task.plan.width] += task.rows
    steps: dict[int, tuple[int, int]] = {}
    for width, rows in sorted(rows_by_width.items()):
        step = int(_STEPS_PER_DOUBLING * math.log2(width))
        steps[step] = (width, rows + steps.get(step, (0, 0))[1])
    return list(steps.values())
