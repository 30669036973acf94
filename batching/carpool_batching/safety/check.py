"""The batches that a model is tried on, from the gentlest to the largest."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import cycle, islice
from typing import TypeAlias

import numpy as np

from carpool_batching.core.errors import Code, SessionError
from carpool_batching.core.layout import flatten
from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.session import Session, Tensors
from carpool_batching.core.spec import SessionSpec
from carpool_batching.safety.closeness import is_float
from carpool_batching.safety.comparison import Comparison, has_gaps
from carpool_batching.safety.extremes import Extremes, extreme_rows
from carpool_batching.safety.made_up import made_up_feeds, made_up_rows, other_lengths
from carpool_batching.safety.verdict import Finding, Verdict
from carpool_batching.wrappers.queued import DEFAULT_BATCHING, common_rows
from carpool_batching.wrappers.sharing import WithShared

_ROWS = 4
_MOST_SAMPLE_ROWS = 16
_MOST_SHARED_VALUES = 4
_ROWS_READ_OF_A_SAMPLE = 64
# A cheap model is tried on more rows, and on a batch as large as any that will be served.
_SPARE_SECONDS = 0.25
_LARGE_BATCH_BYTES = 2**20

_Rows: TypeAlias = Sequence[Tensors]


def check_batch_safety(
    session: Session,
    options: BatchingOptions = DEFAULT_BATCHING,
    *,
    samples: _Rows | None = None,
    precision: str = "float64",
    extremes: Extremes | None = None,
) -> Verdict:
    """Runs rows alone, then merged as `options` would merge them, on this thread.

    The rows come from `samples`, or else are made up. `extremes` are derived from them: by default
    all for made-up rows, and none for samples. `precision` is the coarsest dtype that the model
    computes in, if its inputs and outputs do not show it. Raises `ValueError` if `options` do not
    fit the session, and never for what the model does.
    """
    verdicts = [
        _verdict(
            WithShared(session, shared) if shared else session, options, rows, precision, extremes
        )
        for shared, rows in _by_shared_values(session.spec, options.shared_inputs, samples)
    ]
    worst = min(verdicts, key=lambda each: (not each.unsafe, each.finding is Finding.UNVERIFIED))
    return replace(worst, unsteady=frozenset().union(*(each.unsteady for each in verdicts)))


def _by_shared_values(
    spec: SessionSpec | None, names: Collection[str], samples: _Rows | None
) -> Sequence[tuple[Tensors, _Rows | None]]:
    """A few values of the shared inputs, each with the samples that have it."""
    if samples is None and spec is not None and spec.inputs.keys() & set(names):
        with suppress(SessionError):
            shared = {name: x for name, x in made_up_feeds(spec).items() if name in names}
            # A flag may be what makes a model mix its rows, so it is tried both ways.
            zeros = {n: x if x.dtype.kind == "O" else np.zeros_like(x) for n, x in shared.items()}
            return [(shared, None), (zeros, None)]
    groups: list[tuple[Tensors, list[Tensors]]] = []
    for sample in samples if samples and names else ():
        shared = {name: x for name, x in sample.items() if name in names}
        rows = next(
            (r for own, r in groups if own.keys() == shared.keys() and _same(own, shared)), None
        )
        if rows is None:
            groups.append((shared, rows := []))
        rows.append({name: x for name, x in sample.items() if name not in names})
    groups.sort(key=lambda group: -len(group[1]))
    return groups[:_MOST_SHARED_VALUES] or [({}, samples)]


def _verdict(
    session: Session,
    options: BatchingOptions,
    samples: _Rows | None,
    precision: str,
    extremes: Extremes | None,
) -> Verdict:
    comparison = Comparison(session, options, precision)
    if obstacle := _why_untestable(session, options, samples):
        return Verdict(Finding.UNVERIFIED, obstacle)
    extremes = extremes or (Extremes.ALL if samples is None else Extremes.NONE)
    check = _Check(comparison, options, samples, extremes)
    try:
        verdict = check.verdict()
    except SessionError as error:
        if error.code is Code.FAILED_PRECONDITION:
            verdict = Verdict(Finding.CANNOT_MERGE, error.message)
        else:
            reason = f"it could not run the {check.source} ({_brief(error)})"
            verdict = Verdict(Finding.UNVERIFIED, reason)
    return replace(verdict, unsteady=frozenset(comparison.unsteady))


def _why_untestable(
    session: Session, options: BatchingOptions, samples: _Rows | None
) -> str | None:
    if options.max_batch_size == 1:
        return "max_batch_size is 1"
    if session.spec is None:
        return "it declares no inputs to make up" if samples is None else None
    return session.spec.why_not_batchable() if samples is None or session.spec.stateful else None


class _Check:
    def __init__(
        self,
        comparison: Comparison,
        options: BatchingOptions,
        samples: _Rows | None,
        extremes: Extremes,
    ) -> None:
        self.source = "made-up inputs" if samples is None else "samples"
        self._comparison = comparison
        self._options = options
        self._samples = samples
        self._extremes = extremes

    def verdict(self) -> Verdict:
        comparison, source, padded = self._comparison, self.source, bool(self._options.pad)
        even, uneven = self._ordinary_rows()
        if len(even) < 2 and len(uneven) < 2:
            if even:
                comparison.run_again(even[0])
            return _lacking(source, "two different rows that can share a batch")
        comparison.run_again(even[0])
        for batch in self._batches(even, uneven):
            if len(batch) > 1 and (fault := comparison.fault(batch)):
                return fault
        if not comparison.has_values():
            return Verdict(Finding.UNVERIFIED, f"it gives no values to compare for the {source}")
        if padded and len(uneven) < 2:
            return _lacking(source, "rows of two lengths")
        if name := min(comparison.unsteady, default=None):
            reason = f"output {name!r} is random, and no more so in a batch than alone"
            return Verdict(Finding.RANDOM, reason, name)
        if not comparison.tells_requests_apart:
            reason = f"all the {source} get one answer, which would hide a mix-up"
            return Verdict(Finding.UNVERIFIED, reason)
        way = "padded to share a batch" if padded else "in a batch"
        return Verdict(Finding.SAFE, f"{source} get the same answers alone and {way}")

    def _batches(self, even: _Rows, uneven: _Rows) -> Iterator[_Rows]:
        """Each is compared before the next is made. The model must accept the ordinary rows."""
        yield even
        started = time.perf_counter()
        yield even[::-1]
        row_seconds = (time.perf_counter() - started) / len(even)
        yield uneven
        plan = self._comparison.batcher.prepare(flatten(even[0])[0])
        affordable = _SPARE_SECONDS / row_seconds
        mixed: list[Tensors] = []
        for row in even[:_ROWS]:
            unlike = self._unlike(row)
            # A NaN fails every comparison, and so would hide what the other rows show.
            finite = [other for other in unlike if not has_gaps(other)]
            mixed = [*_interleaved(even, finite), row]
            yield mixed
            yield from ([*even[:_ROWS], other] for other in unlike if has_gaps(other))
            if len(mixed) > plan.max_rows:  # It ran in parts, so not all met an ordinary row.
                yield from ([row, other] for other in finite)
            # A label hides most changes, so it takes more rows to show one.
            affordable -= len(mixed) + len(unlike)
            if not unlike or affordable < 0 or _are_measures(self._comparison.alone(row)):
                break
        if self._samples is None:
            for length in other_lengths(self._spec):
                yield list(self._accepted(made_up_rows(self._spec, 3, length=length)))
        most = _SPARE_SECONDS / row_seconds, _LARGE_BATCH_BYTES / (plan.nbytes or 1)
        if (rows := int(min(plan.max_rows, *most))) > len(mixed):
            yield list(islice(cycle(mixed), rows))

    def _unlike(self, row: Tensors) -> _Rows:
        ways = extreme_rows(row, self._extremes)
        unlike = [other for rows in ways for other in islice(self._accepted(rows), 1)]
        for other in unlike:
            if _magnitude(other) > _magnitude(row):
                self._comparison.expect_rough_answers(other)
        return unlike

    def _accepted(self, rows: Iterable[Tensors]) -> Iterator[Tensors]:
        for row in rows:
            try:
                self._comparison.alone(row)
            except SessionError as error:
                if error.code in (Code.FAILED_PRECONDITION, Code.DEADLINE_EXCEEDED):
                    raise
            else:
                yield row

    @property
    def _spec(self) -> SessionSpec:
        spec = self._comparison.batcher.spec
        assert spec is not None, "only a session with a spec has inputs made up"
        return spec

    def _ordinary_rows(self) -> tuple[_Rows, _Rows]:
        """Different rows of one shape, and rows of different shapes that padding lets merge."""
        pad = self._options.pad
        if self._samples is None:
            padded = made_up_rows(self._spec, _ROWS, uneven=pad) if pad else []
            return made_up_rows(self._spec, _ROWS), padded
        by_shape: dict[object, list[Tensors]] = defaultdict(list)
        by_queue: dict[str, list[Tensors]] = defaultdict(list)
        for row in _single_rows(self._samples):
            plan = self._comparison.batcher.prepare(flatten(row)[0])
            alike = by_shape[plan.layout]
            is_full = len(alike) == _MOST_SAMPLE_ROWS
            if not plan.merges or is_full or any(_same(row, other) for other in alike):
                continue
            if not alike:
                by_queue[plan.key].append(row)
            alike.append(row)
        even, uneven = (max(each.values(), key=len, default=[]) for each in (by_shape, by_queue))
        if pad and len(uneven) == 1 and self._extremes is not Extremes.NONE:
            uneven += self._accepted([_shortened(uneven[0], self._spec, pad)])
        return even, uneven[:_MOST_SAMPLE_ROWS]


def _lacking(source: str, what: str) -> Verdict:
    return Verdict(Finding.UNVERIFIED, f"the {source} do not have {what}")


def _single_rows(samples: _Rows) -> Iterable[Tensors]:
    for feeds in samples:
        for index in range(min(common_rows(flatten(feeds)[0]), _ROWS_READ_OF_A_SAMPLE)):
            yield {name: array[index : index + 1] for name, array in feeds.items()}


def _same(row: Tensors, other: Tensors) -> bool:
    return all(np.array_equal(row[name], other[name]) for name in row)


def _are_measures(answer: Tensors) -> bool:
    """Whether every output is of floats that are not just whole numbers."""
    return all(is_float(x) and (x != x.real.round()).any() for x in answer.values())


def _magnitude(row: Tensors) -> float:
    floats = (x[np.isfinite(x)] for x in row.values() if is_float(x))
    return max((float(np.abs(x).max(initial=0)) for x in floats), default=0)


def _shortened(row: Tensors, spec: SessionSpec, padded: Collection[str]) -> Tensors:
    def cut(name: str) -> tuple[slice, ...]:
        sizes = zip(spec.inputs[name].shape or (), row[name].shape, strict=False)
        return tuple(slice(fixed or (size + 1) // 2) for fixed, size in sizes)

    return {name: x[cut(name)] if name in padded else x for name, x in row.items()}


def _interleaved(ordinary: _Rows, unlike: _Rows) -> Iterator[Tensors]:
    for index in range(max(len(ordinary), len(unlike))):
        yield from (*unlike[index : index + 1], *ordinary[index : index + 1])


def _brief(error: SessionError) -> str:
    text = " ".join(error.message.split())
    return text if len(text) <= 200 else f"{text[:200]}..."
