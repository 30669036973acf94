"""Runs requests alone and together, and tells a leak from rounding and from chance.

Alone and in a batch a model adds its numbers up in different orders, so its answers differ a little
or, for an extreme input, a lot. Two batches of one shape do not. So the surest test puts a request
among copies of itself: if its answer is not what it was among the others, they changed it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import TypeAlias

import numpy as np

from carpool_batching.core.dtypes import Array
from carpool_batching.core.errors import SessionError
from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.result import Result
from carpool_batching.core.session import Session, Tensors
from carpool_batching.safety.closeness import Gap, gap, is_float, tolerance
from carpool_batching.safety.verdict import Finding, Verdict
from carpool_batching.scheduling.trial import run_together, trial_options, trial_scheduler
from carpool_batching.wrappers.batching import BatchingSession

# Once answers have differed: how often each way is run in all, and how many times larger than the
# model's own noise a difference must be, in every one of those runs, to count as a leak.
_REPEATS = 3
_ABOVE_NOISE = 4
_NUDGES = 6
_MOST_SUSPECTS = 8
_QUICKLY_COMPARED_BYTES = 4096
# Where rounding could be the cause, a check that is made millions of times asks for this many times
# the tolerance, or for the labels of two requests to change.
_RECURRING_MARGIN = 32

_Answers: TypeAlias = Sequence[Result]


class Comparison:
    """It remembers each request's answer alone, by the identity of its feeds.

    `precision` is the coarsest dtype that the model computes in. Every method raises the
    `SessionError` of a request that fails alone.
    """

    def __init__(
        self,
        session: Session,
        options: BatchingOptions,
        precision: str,
        *,
        fetches: Sequence[str] | None = None,
        recurring: bool = False,
    ) -> None:
        options = replace(trial_options(options), rerun_failed=True)
        self.batcher = BatchingSession(session, options, scheduler=trial_scheduler())
        self.unsteady: set[str] = set()
        """The outputs that have differed between identical runs."""
        self.tells_requests_apart = False
        """If all get one answer, nothing would show if they got each other's."""
        self.runs = 0
        self._precision = precision
        self._fetches = fetches
        self._recurring = recurring
        self._tolerance = 0.0
        self._alone: dict[int, tuple[Tensors, Result]] = {}
        self._rough: set[int] = set()
        self._first_answer: Result | None = None

    def alone(self, request: Tensors) -> Result:
        if id(request) not in self._alone:
            answer = self._run([request])[0]
            self._alone[id(request)] = request, answer
            dtypes = [x.dtype.name for x in (*request.values(), *answer.values())]
            self._tolerance = max(self._tolerance, tolerance([self._precision, *dtypes]))
        return self._alone[id(request)][1]

    def differing(self, request: Tensors, answer: Result) -> list[str]:
        """The outputs in which `answer` is not what the request gets alone."""
        alone = self.alone(request)
        if _has_the_same_bytes(alone, answer):
            return []
        return [name for name in alone if self._gap(name, [alone], [answer]).size > 1]

    def run_again(self, request: Tensors) -> None:
        """Adds to `unsteady`."""
        self.alone(request)
        self.unsteady.update(self.differing(request, self._run([request])[0]))

    def has_values(self) -> bool:
        return any(_has_values(x) for _, answer in self._alone.values() for x in answer.values())

    def expect_rough_answers(self, request: Tensors) -> None:
        """For one with values larger than the tolerances were made for."""
        self._rough.add(id(request))

    def fault(
        self, requests: Sequence[Tensors], judged: Sequence[int] | None = None
    ) -> Verdict | None:
        """Runs `requests` as one batch, and finds what is wrong with the answers at `judged`."""
        judged = range(len(requests)) if judged is None else judged
        padded = any(
            x.shape[1:] != requests[0][n].shape[1:] for r in requests for n, x in r.items()
        )
        way = "padded to share a batch" if padded else "in a batch"
        for place in judged:
            self.alone(requests[place])
        together = self._run(requests)
        if any(answer.metadata.reruns for answer in together):
            return Verdict(Finding.CANNOT_MERGE, f"rows that run alone fail when they are {way}")
        suspects: dict[str, list[int]] = {}
        for place in judged:
            for name in self.differing(requests[place], together[place]):
                suspects.setdefault(name, []).append(place)
        if not suspects:
            return None
        alone_runs, batch_runs = self._repeated(requests, together, judged)
        for name in sorted(suspects, key=lambda name: not is_float(together[0][name])):
            finding = Finding.BAD_PADDING if padded else Finding.LEAKS
            places = _distinct(requests, suspects[name])
            if name in self.unsteady:
                leak = self._above_noise(name, alone_runs, batch_runs)
            elif leak := self._from_neighbours(name, requests, together, places):
                finding = Finding.LEAKS
            else:
                leak = self._beyond_rounding(name, [(requests[i], together[i]) for i in places])
            if leak:
                return Verdict(finding, f"output {name!r} {leak.text} when a row is {way}", name)
        return None

    def _run(self, requests: Sequence[Tensors]) -> _Answers:
        self.runs += 1
        answers = run_together(self.batcher, requests, self._fetches)
        if len(requests) == 1 and not self.tells_requests_apart:
            first = self._first_answer = self._first_answer or answers[0]
            self.tells_requests_apart = any(self._gap(n, [first], answers).size for n in first)
        return answers

    def _gap(self, name: str, expected: _Answers, actual: _Answers) -> Gap:
        return gap([x[name] for x in expected], [x[name] for x in actual], self._tolerance)

    def _repeated(
        self, requests: Sequence[Tensors], together: _Answers, judged: Sequence[int]
    ) -> tuple[list[_Answers], list[_Answers]]:
        """The judged requests' answers in several runs, alone and together. Adds to `unsteady`."""
        distinct = {id(requests[place]): requests[place] for place in judged}
        alone_runs: list[_Answers] = [[self.alone(requests[place]) for place in judged]]
        batches = [together]
        for _ in range(_REPEATS - 1):
            again = {key: self._run([request])[0] for key, request in distinct.items()}
            alone_runs.append([again[id(requests[place])] for place in judged])
            batches.append(self._run(requests))
        batch_runs: list[_Answers] = [[batch[place] for place in judged] for batch in batches]
        for one, other in (*pairwise(alone_runs), *pairwise(batch_runs)):
            for x, y in zip(one, other, strict=True):
                self.unsteady.update(name for name in x if self._gap(name, [x], [y]).size > 1)
        return alone_runs, batch_runs

    def _above_noise(self, name: str, alone: list[_Answers], batches: list[_Answers]) -> Gap | None:
        if self._recurring:  # Sooner or later, chance passes any such test.
            return None
        noise = max(self._gap(name, *two).size for two in (*pairwise(alone), *pairwise(batches)))
        least = min(self._gap(name, *two) for two in zip(alone, batches, strict=True))
        return least if least.size > max(1, _ABOVE_NOISE * noise) else None

    def _from_neighbours(
        self, name: str, requests: Sequence[Tensors], together: _Answers, places: Iterable[int]
    ) -> Gap | None:
        for place in places:
            own = requests[place]
            copies = [{n: np.resize(own[n], x.shape) for n, x in r.items()} for r in requests]
            try:
                among_copies = self._run(copies)[place]
            except SessionError:  # A copy that was cut or stretched to another length.
                continue
            if self._gap(name, [among_copies], [together[place]]).size > 1:
                return self._gap(name, [self.alone(own)], [together[place]])
        return None

    def _beyond_rounding(self, name: str, suspects: Iterable[tuple[Tensors, Result]]) -> Gap | None:
        """Judges differences that come from a batch's size, a place in it, or padding."""
        labels_changed = 0
        for request, answer in suspects:
            # What a kernel makes of NaN depends on the row's place in its vector registers.
            if has_gaps(request) or id(request) in self._rough:
                continue
            alone, floats = self.alone(request), is_float(answer[name])
            # One small value does not show how large those were that it is left over from.
            others = [each for _, each in self._alone.values()] if floats else []
            found = self._gap(name, [alone, *others], [answer, *others])
            if found.size <= (_RECURRING_MARGIN if self._recurring and floats else 1):
                continue
            nudged = (
                self._gap(name, [alone, *others], [x, *others]) for x in self._nudged(request)
            )
            if any(each.size >= (found.size if floats else 1) for each in nudged):
                continue
            labels_changed += not floats
            if floats or labels_changed > self._recurring:
                return found
        return None

    def _nudged(self, request: Tensors) -> Iterable[Result]:
        """Answers to inputs that differ by rounding. What they change, rounding may."""
        random = np.random.default_rng(0)

        def nudge(array: Array) -> Array:
            if not is_float(array):
                return array
            factors = 1 + self._tolerance / 10 * random.uniform(-1, 1, array.shape)
            return np.asarray(array * factors, array.dtype)

        for _ in range(_NUDGES if any(map(is_float, request.values())) else 0):
            try:
                yield self._run([{name: nudge(x) for name, x in request.items()}])[0]
            except SessionError:  # It left the range that the model takes.
                continue


def has_gaps(request: Tensors) -> bool:
    return not all(np.isfinite(x).all() for x in request.values() if is_float(x))


def _has_the_same_bytes(one: Result, other: Result) -> bool:
    """It is quick, and may be false of equal answers, such as those with strings."""
    return one.layout == other.layout and all(
        isinstance(x, memoryview) and x.nbytes <= _QUICKLY_COMPARED_BYTES and x == y
        for x, y in zip(one.buffers, other.buffers, strict=True)
    )


def _distinct(requests: Sequence[Tensors], places: Iterable[int]) -> list[int]:
    return list({id(requests[place]): place for place in places}.values())[:_MOST_SUSPECTS]


def _has_values(output: Array) -> bool:
    return bool(np.isfinite(output).any() if is_float(output) else output.size)
