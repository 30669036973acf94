"""Which batch size serves the most rows a second, and when to try its neighbours again."""

from carpool_batching.options import BatchingOptions
from carpool_batching.policy.cost import CostModel

# Of sizes whose rates are this close, the largest wins: it also saves what is not measured.
_TIE = 0.98
# A size is never more than twice the largest one run so far, once past this.
_FIRST_LIMIT = 64
_FIRST_TRIES = 2
# Later tries are at least this many runs apart, and are expected to waste at most this share.
_PROBE_RUNS = 24
_PROBE_WASTE = 0.005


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
        sizes = list(rates)
        place = sizes.index(best)
        neighbours = sizes[place + 1 : place + 2] + sizes[max(0, place - 1) : place]
        size = next((s for s in neighbours if self._worth_trying(s, best, rates, width)), best)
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
        runs_apart = max(_PROBE_RUNS, wasted_runs / _PROBE_WASTE)
        return tries < _FIRST_TRIES or self._costs.runs - last_run >= runs_apart


def _best_of(rates: dict[int, float]) -> int:
    good_enough = _TIE * max(rates.values())
    return max(size for size, rate in rates.items() if rate >= good_enough)
