"""Which batch size serves the most rows a second, and when to try the others again."""

from collections.abc import Iterator

from carpool_batching.core.options import BatchingOptions
from carpool_batching.policy.cost import CostModel

# Of sizes whose rates are this close, the largest wins: it also saves what is not measured.
_TIE = 0.98
# A size is never more than twice the largest one run so far, once past this.
_FIRST_LIMIT = 64
_FIRST_TRIES = 2
_PLATEAU = 0.8
# Later tries of a neighbouring size are at least this many runs apart, and of a distant size many
# more. Each size's tries are expected to waste at most this share of the time.
_PROBE_RUNS = 24
_PROBE_WASTE = 0.005
# The expectation itself may be out of date, so it puts a try off for no longer than this.
_RUNS_TO_DOUBT = 400


class Sizer:
    def __init__(self, options: BatchingOptions, costs: CostModel) -> None:
        self._allowed = options.allowed_batch_sizes
        self._costs = costs
        # By doubling of width and of size: how often it was chosen, and at which run last.
        self._tries: dict[tuple[int, int], tuple[int, int]] = {}

    def best(self, limit: int, unit: int, width: int) -> int:
        """The size with the best rate up to `limit`, for requests of `unit` rows."""
        return _best_of(self._rates(limit, unit, width))

    def choose(self, limit: int, unit: int, width: int) -> tuple[int, bool]:
        """The size to run now, and whether it is a probe in place of the best one."""
        limit = min(limit, max(_FIRST_LIMIT, 2 * self._costs.largest_rows))
        rates = self._rates(limit, unit, width)
        best = _best_of(rates)
        others = _rivals(best, rates)
        size = next((s for s in others if self._worth_trying(s, best, rates, width)), best)
        key = (width.bit_length(), size.bit_length())
        self._tries[key] = (self._tries.get(key, (0, 0))[0] + 1, self._costs.runs)
        return size, size != best

    def _rates(self, limit: int, unit: int, width: int) -> dict[int, float]:
        if self._allowed:
            sizes = [size - size % unit for size in self._allowed if unit <= size < limit]
        else:
            sizes = [unit << doubling for doubling in range(((limit - 1) // unit).bit_length())]
        estimate = self._costs.estimate
        return {size: size / (estimate(size, width) or 1.0) for size in (*sizes, limit)}

    def _worth_trying(self, size: int, best: int, rates: dict[int, float], width: int) -> bool:
        if not self._costs.largest_rows:
            return False
        if size < best and size <= rates[best] * self._costs.at_least(size, width):
            return False
        tries, last_run = self._tries.get((width.bit_length(), size.bit_length()), (0, 0))
        wasted_runs = size / best * (rates[best] / rates[size] - 1)
        distance = max(1.0, best / size / 2)
        runs_apart = max(_PROBE_RUNS * distance**2, min(wasted_runs / _PROBE_WASTE, _RUNS_TO_DOUBT))
        return tries < _FIRST_TRIES or self._costs.runs - last_run >= runs_apart


def _rivals(best: int, rates: dict[int, float]) -> Iterator[int]:
    """The next larger size, then smaller ones for as long as the rate holds up.

    A cache that overflows puts a second peak in the rate, at the far end of a plateau.
    """
    sizes = list(rates)
    place = sizes.index(best)
    yield from sizes[place + 1 : place + 2]
    for size in reversed(sizes[:place]):
        yield size
        if rates[size] < _PLATEAU * rates[best]:
            return


def _best_of(rates: dict[int, float]) -> int:
    good_enough = _TIE * max(rates.values())
    return max(size for size, rate in rates.items() if rate >= good_enough)
