"""Runs one loaded signature: for its rate at each batch size, and for a padding table."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from carpool_batching import (
    FunctionSession,
    Result,
    RunOptions,
    SessionError,
    Tensors,
    TensorSpec,
    Verdict,
    made_up_feeds,
)
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.layout import flatten
from carpool_server.cli.inspect.rates import Timing, batch_sizes, time_sizes
from carpool_server.feeds.reading import request_bytes
from carpool_server.models.loading.blueprint import Blueprint
from carpool_server.models.loading.modes import choose_mode
from carpool_server.serving.served import ServedSignature, ServedVersion
from carpool_server.settings import BatchingSettings, ModelSettings

# Short, middling and long sequences. The best batch size differs among them.
SEQUENCE_LENGTHS = (8, 32, 128)
_SEQUENCE_RANKS = (2, 3)
_SHORTEST_SECONDS = 1e-7


class Curve(NamedTuple):
    length: int | None
    """Of the made-up inputs' free dimensions, if it was chosen."""
    timings: list[Timing]
    error: str = ""
    """Why it ends early, or has no timings."""


class PaddingTable(NamedTuple):
    batching: BatchingSettings
    verdict: Verdict


@dataclass(frozen=True)
class Trials:
    version: ServedVersion
    signature: ServedSignature
    samples: Sequence[Tensors] | None
    """Without them, inputs are made up."""

    def curves(self, lengths: Sequence[int], seconds: float) -> list[Curve]:
        ranks = [len(x.shape or ()) for x in self._varying_inputs().values()]
        chosen: Sequence[int | None] = [None]
        if ranks and not self.samples:
            is_sequence = all(rank in _SEQUENCE_RANKS for rank in ranks)
            chosen = lengths or (SEQUENCE_LENGTHS if is_sequence else [None])
        return [self._curve(length, seconds / len(chosen)) for length in chosen]

    def padding(self) -> PaddingTable | None:
        """Zeros for every input whose length varies, and what the safety check makes of that."""
        settings, spec, varying = self.version.settings, self.signature.spec, self._varying_inputs()
        verdict = self.signature.verdict
        if not varying or settings.batching.pad or verdict is None or verdict.unsafe:
            return None
        batching = BatchingSettings(
            max_batch_size=settings.batching.max_batch_size,
            pad={name: "" if x.dtype in STRING_DTYPES else 0 for name, x in varying.items()},
            trim={
                name: _source_of_length(x, varying)
                for name, x in spec.outputs.items()
                if _varies(x)
            },
        )
        padded = ModelSettings(batching=batching, execution=settings.execution)
        model = FunctionSession(lambda **feeds: self._run(feeds), spec)
        verdict = choose_mode(Blueprint.of(spec, padded, False), model, self.samples).verdict
        return PaddingTable(batching, verdict) if verdict else None

    def _curve(self, length: int | None, seconds: float) -> Curve:
        errors: list[str] = []
        try:
            rows = self._rows(length)
        except SessionError as error:
            return Curve(length, [], error.message)
        timings = time_sizes(partial(self._time, rows, errors), self._sizes(rows), seconds)
        return Curve(length, timings, errors[0] if errors else "")

    def _rows(self, length: int | None) -> Tensors:
        """Rows of one shape, to fill batches from."""
        if not self.samples:
            return made_up_feeds(self.signature.spec, length=length)
        first = self.samples[0]
        layout = flatten(first)[0]
        alike = [feeds for feeds in self.samples if flatten(feeds)[0] == layout]
        return {
            name: np.concatenate([x[name] for x in alike]) if self._has_rows(name, first) else array
            for name, array in first.items()
        }

    def _sizes(self, rows: Tensors) -> list[int]:
        if self.signature.mode == "map":
            return [1]
        limits = self.version.settings.batching
        fitting = limits.max_batch_bytes // (request_bytes(self._batch(rows, 1)) or 1)
        return batch_sizes(max(1, min(limits.max_batch_size, fitting)), limits.allowed_batch_sizes)

    def _batch(self, rows: Tensors, size: int) -> Tensors:
        return {
            name: x.take(range(size), 0, mode="wrap") if self._has_rows(name, rows) else x
            for name, x in rows.items()
        }

    def _time(self, rows: Tensors, errors: list[str], size: int) -> float | None:
        feeds = self._batch(rows, size)
        started = time.perf_counter()
        try:
            run = self._run(feeds).metadata
        except SessionError as error:
            errors.append(error.message if size == 1 else f"at {size} rows: {error.message}")
            return None
        if self.version.settings.graph:  # Its nodes may run side by side, so their sum says little.
            return time.perf_counter() - started
        was_split = self.signature.mode == "batch" and run.batch_size < size
        return None if was_split else max(run.compute_seconds, _SHORTEST_SECONDS)

    def _run(self, feeds: Tensors) -> Result:
        deadline = time.monotonic() + self.version.settings.warmup.timeout_s
        return self.signature.session.run(feeds, options=RunOptions(deadline=deadline))

    def _has_rows(self, name: str, feeds: Tensors) -> bool:
        return self.signature.spec.inputs[name].has_rows and feeds[name].size > 0

    def _varying_inputs(self) -> dict[str, TensorSpec]:
        return {name: x for name, x in self.signature.spec.inputs.items() if _varies(x)}


def _varies(tensor: TensorSpec) -> bool:
    return tensor.has_rows and None in (tensor.shape or ())[1:]


def _source_of_length(output: TensorSpec, inputs: dict[str, TensorSpec]) -> str:
    """The input with a dimension of the same name, or else the first."""
    names = set(output.dim_names[1:]) - {None}
    return min(inputs, key=lambda name: names.isdisjoint(inputs[name].dim_names[1:]))
