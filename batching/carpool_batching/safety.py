"""Finds out whether a row gets the same answer in a batch as it does alone.

A free leading dimension does not promise that. Dynamic quantisation takes its scale from the whole
batch, a layer left in training mode takes its mean, and a wrong padding value is read as data.
"""

import enum
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from carpool_batching.batching_session import BatchingSession
from carpool_batching.closeness import Gap, gap, is_float, tolerance
from carpool_batching.dtypes import Array
from carpool_batching.errors import Code, SessionError
from carpool_batching.layout import flatten
from carpool_batching.made_up import made_up_rows
from carpool_batching.options import BatchingOptions
from carpool_batching.queued_session import DEFAULT_BATCHING, common_rows
from carpool_batching.result import Result
from carpool_batching.session import Session, Tensors
from carpool_batching.trial import run_together, trial_options, trial_scheduler

_ROWS = 4
_MAX_SAMPLE_ROWS = 64
# Once answers have differed: how often each way is run in all, and how many times larger than the
# model's own noise a difference must be, in every one of those runs, to count as a leak.
_REPEATS = 3
_ABOVE_NOISE = 4
_NUDGES = 6

_Answers: TypeAlias = Sequence[Result]


class Finding(enum.Enum):
    SAFE = enum.auto()
    RANDOM = enum.auto()
    """Answers differ from run to run even alone, and no more than that in a batch."""
    UNVERIFIED = enum.auto()
    LEAKS = enum.auto()
    """A row's answer depends on the rows beside it, or on its place among them."""
    BAD_PADDING = enum.auto()
    """A row's answer changes when it is padded and trimmed."""
    CANNOT_MERGE = enum.auto()
    """Rows run alone but not together, or an output lacks a row for each."""


@dataclass(frozen=True)
class Verdict:
    finding: Finding
    reason: str
    """A clause for people, with no capital or full stop."""
    output: str | None = None
    """The output that differed."""

    @property
    def unsafe(self) -> bool:
        return self.finding in (Finding.LEAKS, Finding.BAD_PADDING, Finding.CANNOT_MERGE)


def check_batch_safety(
    session: Session,
    options: BatchingOptions = DEFAULT_BATCHING,
    *,
    samples: Sequence[Tensors] | None = None,
    precision: str = "float64",
) -> Verdict:
    """Runs a few rows alone, then merged as `options` would merge them, on this thread.

    The rows come from `samples`, or else are made up. `precision` is the coarsest dtype that the
    model computes in, if its inputs and outputs do not show it. Raises `ValueError` if `options`
    do not fit the session, and never for what the model does.
    """
    options = replace(trial_options(options), rerun_failed=True)
    batcher = BatchingSession(session, options, scheduler=trial_scheduler())
    if obstacle := _why_untestable(session, options, samples):
        return Verdict(Finding.UNVERIFIED, obstacle)
    source = "made-up inputs" if samples is None else "samples"
    try:
        even, uneven = _rows_to_try(batcher, options, samples)
        verdicts = []
        for rows, fault in ((even, Finding.LEAKS), (uneven, Finding.BAD_PADDING)):
            if len(rows) > 1:
                verdicts.append(_Comparison(batcher, rows, precision).verdict(fault, source))
                if verdicts[-1].unsafe:
                    return verdicts[-1]
    except SessionError as error:
        if error.code is Code.FAILED_PRECONDITION:
            return Verdict(Finding.CANNOT_MERGE, error.message)
        return Verdict(Finding.UNVERIFIED, f"it could not run the {source} ({_brief(error)})")
    if not verdicts or (options.pad and len(uneven) < 2):
        lacking = "rows of two lengths" if verdicts else "two different rows that can share a batch"
        return Verdict(Finding.UNVERIFIED, f"the {source} do not have {lacking}")
    return next((each for each in verdicts if each.finding is not Finding.SAFE), verdicts[-1])


def _why_untestable(
    session: Session, options: BatchingOptions, samples: Sequence[Tensors] | None
) -> str | None:
    if options.max_batch_size == 1:
        return "max_batch_size is 1"
    if session.spec is None:
        return "it declares no inputs to make up" if samples is None else None
    return session.spec.why_not_batchable() if samples is None or session.spec.stateful else None


def _rows_to_try(
    batcher: BatchingSession, options: BatchingOptions, samples: Sequence[Tensors] | None
) -> tuple[Sequence[Tensors], Sequence[Tensors]]:
    """Different rows of one shape, and rows of different shapes that padding lets share a batch."""
    if samples is None:
        assert batcher.spec is not None
        uneven = made_up_rows(batcher.spec, _ROWS, uneven=options.pad) if options.pad else []
        return made_up_rows(batcher.spec, _ROWS), uneven
    by_shape: dict[object, list[Tensors]] = defaultdict(list)
    by_queue: dict[str, list[Tensors]] = defaultdict(list)
    for row in _single_rows(samples):
        plan = batcher.prepare(flatten(row)[0])
        alike = by_shape[plan.layout]
        if not plan.merges or len(alike) == _ROWS or any(_same(row, other) for other in alike):
            continue
        if not alike:
            by_queue[plan.key].append(row)
        alike.append(row)
    even, padded = (max(each.values(), key=len, default=[]) for each in (by_shape, by_queue))
    return even, padded[:_ROWS]


def _single_rows(samples: Sequence[Tensors]) -> Iterable[Tensors]:
    for feeds in samples:
        for index in range(min(common_rows(flatten(feeds)[0]), _MAX_SAMPLE_ROWS)):
            yield {name: array[index : index + 1] for name, array in feeds.items()}


def _same(row: Tensors, other: Tensors) -> bool:
    return all(np.array_equal(row[name], other[name]) for name in row)


class _Comparison:
    """Some rows, run both ways. They are run again only if the answers differ."""

    def __init__(self, batcher: BatchingSession, rows: Sequence[Tensors], precision: str) -> None:
        self._batcher = batcher
        self._rows = rows
        self._alone = [self._run_alone(rows)]
        self._together = [run_together(batcher, rows)]
        tensors = [*rows[0].values(), *self._alone[0][0].values()]
        self._tolerance = tolerance([precision, *(tensor.dtype.name for tensor in tensors)])

    def verdict(self, fault: Finding, source: str) -> Verdict:
        way = "padded to share a batch" if fault is Finding.BAD_PADDING else "in a batch"
        alone, together = self._alone[0], self._together[0]
        if any(result.metadata.reruns for result in together):
            return Verdict(Finding.CANNOT_MERGE, f"rows that run alone fail when they are {way}")
        if not any(
            _has_values(output) for result in (*alone, *together) for output in result.values()
        ):
            return Verdict(Finding.UNVERIFIED, f"it gives no values to compare for the {source}")
        differing = [name for name in alone[0] if self._gap(name, alone, together).size > 1]
        if differing:
            self._repeat()
        for name in sorted(differing, key=lambda name: not is_float(alone[0][name])):
            if leak := self._leak(name):
                return Verdict(fault, f"output {name!r} {leak.text} when a row is {way}", name)
        for name in differing:
            if self._noise(name) > 1:
                reason = f"output {name!r} is random, and no more so in a batch than alone"
                return Verdict(Finding.RANDOM, reason, name)
        return Verdict(Finding.SAFE, f"{source} get the same answers alone and {way}")

    def _run_alone(self, rows: Sequence[Tensors]) -> _Answers:
        return [run_together(self._batcher, [row])[0] for row in rows]

    def _repeat(self) -> None:
        for _ in range(_REPEATS - 1):
            self._alone.append(self._run_alone(self._rows))
            self._together.append(run_together(self._batcher, self._rows))

    def _gap(self, name: str, expected: _Answers, actual: _Answers) -> Gap:
        return gap([x[name] for x in expected], [x[name] for x in actual], self._tolerance)

    def _noise(self, name: str) -> float:
        pairs = [*pairwise(self._alone), *pairwise(self._together)]
        return max(self._gap(name, *pair).size for pair in pairs)

    def _leak(self, name: str) -> Gap | None:
        least = min(self._gap(name, *two) for two in zip(self._alone, self._together, strict=True))
        if least.size <= max(1, _ABOVE_NOISE * self._noise(name)):
            return None
        # A float is not excused this way: in a quantised model a nudge grows as large as the leak.
        if not is_float(self._alone[0][0][name]) and any(
            self._gap(name, self._alone[0], nudged).size > 1 for nudged in self._nudged
        ):
            return None
        return least

    @cached_property
    def _nudged(self) -> list[_Answers]:
        """Answers to inputs that differ by rounding. A label that they change is a tie."""
        if not any(map(is_float, self._rows[0].values())):
            return []
        random = np.random.default_rng(0)

        def nudge(array: Array) -> Array:
            if not is_float(array):
                return array
            factors = 1 + self._tolerance / 10 * random.uniform(-1, 1, array.shape)
            return np.asarray(array * factors, array.dtype)

        return [
            self._run_alone([{name: nudge(x) for name, x in row.items()} for row in self._rows])
            for _ in range(_NUDGES)
        ]


def _has_values(output: Array) -> bool:
    return bool(np.isfinite(output).any() if is_float(output) else output.size)


def _brief(error: SessionError) -> str:
    text = " ".join(error.message.split())
    return text if len(text) <= 200 else f"{text[:200]}..."
