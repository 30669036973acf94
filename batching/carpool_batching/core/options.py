"""How the requests of one signature are batched, and the pools that run them."""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Self

from carpool_batching.core.cpus import usable_cpus

DEFAULT_POOL = "default"


@dataclass(frozen=True, init=False)
class Signature:
    """The names of a request's feeds and fetches, in any order. No fetches means all."""

    feeds: frozenset[str]
    fetches: frozenset[str]

    def __init__(self, feeds: Iterable[str], fetches: Iterable[str]) -> None:
        if isinstance(feeds, str) or isinstance(fetches, str):
            raise TypeError(f"a signature takes two lists of names, not {feeds!r} and {fetches!r}")
        vars(self).update(feeds=frozenset(feeds), fetches=frozenset(fetches))

    def __str__(self) -> str:
        return f"{sorted(self.feeds)} -> {sorted(self.fetches)}"


@dataclass(frozen=True, kw_only=True)
class BatchingOptions:
    max_batch_size: int = 256
    """The most rows in one run. A larger request is split."""
    batch_timeout_ms: float | None = None
    """How long a batch waits to fill. Setting it picks the fixed policy over the learned one."""
    allowed_batch_sizes: Sequence[int] = ()
    """The only sizes that the model sees. They rise, and end at `max_batch_size`."""
    max_batch_bytes: int = 64 * 2**20
    """The most input in one run, unless one row or the smallest allowed size is larger."""
    max_queued_rows: int = 4096
    max_queued_bytes: int = 512 * 2**20
    queue_timeout_ms: float | None = None
    """A request that has waited this long without starting to run is refused."""
    shared_inputs: Collection[str] = ()
    """Inputs that have no rows, and apply to a whole run. Requests merge if theirs are equal."""
    pad: Mapping[str, float | str | bytes] = field(default_factory=dict)
    """Inputs whose free dimensions may be padded, and with what."""
    trim: Mapping[str, str] = field(default_factory=dict)
    """Outputs to cut back to the caller's own length of an input."""
    group_by_length: bool = False
    """Whether rows differ in length even without `pad`. A spec's `measure` turns it on."""
    padding_cost: float = 1.0
    """What an element of padding costs beside a real one. A spec's `measure` sets it."""
    rerun_failed: bool = True
    """Whether a failed batch is run again in parts, to answer the requests not at fault."""
    policy: "Callable[[BatchingOptions], Any] | None" = None
    """Makes a `Policy` of your own for each signature."""

    def __post_init__(self) -> None:
        if not 0 < self.padding_cost <= 1:
            raise ValueError(f"padding_cost is {self.padding_cost}; it must be above 0, up to 1")
        for name in ("max_batch_size", "max_batch_bytes", "max_queued_rows", "max_queued_bytes"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} is {getattr(self, name)}; it must be at least 1")
        if self.batch_timeout_ms is not None and not self.batch_timeout_ms >= 0:
            raise ValueError(f"batch_timeout_ms is {self.batch_timeout_ms}; it must be at least 0")
        if self.queue_timeout_ms is not None and not self.queue_timeout_ms > 0:
            raise ValueError(f"queue_timeout_ms is {self.queue_timeout_ms}; it must be above 0")
        sizes = list(self.allowed_batch_sizes)
        if any(smaller >= larger for smaller, larger in pairwise([0, *sizes])):
            raise ValueError(f"allowed_batch_sizes {sizes} must be positive and rising")
        if sizes and sizes[-1] != self.max_batch_size:
            raise ValueError(
                f"allowed_batch_sizes {sizes} must end at max_batch_size, {self.max_batch_size}"
            )

    def padded_rows(self, rows: int) -> int:
        """The size at which a batch of `rows` is run."""
        sizes = self.allowed_batch_sizes
        if not sizes or not 0 < rows <= sizes[-1]:
            return rows
        return sizes[bisect_left(sizes, rows)]

    def rows_per_run(self, row_bytes: int) -> int:
        """The most rows of this size in one run, counting those added to reach an allowed size."""
        rows = max(1, min(self.max_batch_size, self.max_batch_bytes // (row_bytes or 1)))
        sizes = self.allowed_batch_sizes
        return sizes[max(0, bisect_right(sizes, rows) - 1)] if sizes else rows


@dataclass(frozen=True)
class PoolOptions:
    threads: int
    """Runs at once, not counting other models' long ones.

    With 0, nothing runs until you call `Scheduler.step`.
    """
    intra_op_threads: int = 1
    """The most threads that one run should use."""

    def __post_init__(self) -> None:
        if self.threads < 0 or self.intra_op_threads < 1:
            raise ValueError(f"{self} has a count that is too low")

    @classmethod
    def fitting(
        cls, threads: int | None = None, intra_op_threads: int | None = None, cpus: int = 0
    ) -> Self:
        """Fills in what is not given so that threads times intra-op threads fits the CPU quota.

        Several narrow runs at once get more from a machine than one wide run. There are at least
        two threads, so that one slow model does not hold up all the others.
        """
        cpus = cpus or usable_cpus()
        if intra_op_threads is None:
            intra_op_threads = max(1, cpus // threads if threads else min(4, cpus // 2))
        if threads is None:
            threads = max(2, cpus // intra_op_threads)
        return cls(threads, intra_op_threads)
