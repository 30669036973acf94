"""Times a model at each batch size, within a budget. It is handed the run and the clock."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

# Another round is unlikely to find a faster run than this many have.
_MOST_ROUNDS = 50
_LEAST_ROUNDS = 3


class Timing(NamedTuple):
    batch_size: int
    seconds: float
    """Of the fastest run. Whatever else the machine does can only slow one down."""

    @property
    def rows_per_second(self) -> float:
        return self.batch_size / self.seconds


def batch_sizes(most: int, allowed: Sequence[int]) -> list[int]:
    ladder = allowed or [2**power for power in range(most.bit_length())]
    return sorted({1, *(size for size in ladder if size < most), most})


def time_sizes(
    run: Callable[[int], float | None],
    sizes: Sequence[int],
    budget: float,
    clock: Callable[[], float] = time.monotonic,
) -> list[Timing]:
    """`run` gives the seconds of one batch, or `None` if that size is too large for the model.

    Sizes take turns, so that a slow moment costs them all alike. The first is always tried, and
    a larger one only if there should be time for a few rounds with it.
    """
    deadline = clock() + budget
    fastest: dict[int, float] = {}
    round_seconds, last_seconds, last_size = 0.0, 0.0, 1
    for size in sizes:
        started, expected = clock(), last_seconds * size / last_size
        if (
            fastest
            and started + expected + (round_seconds + expected) * (_LEAST_ROUNDS - 1) > deadline
        ):
            break
        if (seconds := run(size)) is None:
            break
        fastest[size], last_seconds, last_size = seconds, clock() - started, size
        round_seconds += last_seconds
    for _ in range(_MOST_ROUNDS - 1):
        if (started := clock()) + round_seconds > deadline:
            break
        for size, best in fastest.items():
            fastest[size] = min(best, run(size) or best)
        round_seconds = clock() - started
    return [Timing(size, seconds) for size, seconds in fastest.items()]
