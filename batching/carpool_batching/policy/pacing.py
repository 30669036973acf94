"""How the callers that there are should be spread over batches, and when to wait for them."""

import math

from carpool_batching.policy.base import Load, Waiting
from carpool_batching.policy.cost import CostModel
from carpool_batching.policy.demand import Demand

# A thread cannot sleep for less than this with any accuracy.
_SHORTEST_WAIT = 200e-6
# A saving is a difference of estimates. Under this share of a run, it may be only their noise.
_LEAST_SAVING = 0.1
# The last caller of a batch to come back takes about this many times the mean.
_SLOWEST_RETURN = 1.5


class Pacer:
    def __init__(self, costs: CostModel, demand: Demand) -> None:
        self._costs = costs
        self._demand = demand

    def share(self, load: Load) -> int:
        """The most rows that one batch should take, so that no instance is left with nothing."""
        everyone = max(self._demand.peak_rows, load.queued_rows + load.running_rows)
        return math.ceil(everyone / load.instances.limit)

    def wait_until(self, waiting: Waiting, target_rows: int, load: Load, now: float) -> float:
        """Until when to wait for `target_rows`; a time in the past if waiting does not pay.

        Each row that joins is spared a run of its own, and each row already here pays for the
        wait. A lone caller is never waiting for anyone, so it never waits.
        """
        rows, width = waiting.rows, waiting.tasks[0].plan.width
        absent = self._demand.peak_rows - load.queued_rows - load.running_rows
        coming = min(absent, target_rows - rows)
        if coming <= 0:
            return -math.inf
        estimate = self._costs.estimate
        merged_cost = estimate(rows + coming, width)
        saving = estimate(rows, width) + estimate(coming, width) - merged_cost
        away = self._demand.seconds_away(now)
        if saving < max(_SHORTEST_WAIT, _LEAST_SAVING * merged_cost, _SLOWEST_RETURN * away):
            return -math.inf
        # On a machine that stalls, an estimate can be far above any run that there has been.
        saving = min(saving, self._demand.longest_run())
        still_away = max(0.0, away - (now - self._demand.last_ended))
        if absent * (saving - still_away) <= rows * still_away:
            return -math.inf
        arrivals = [task.arrived for task in waiting.tasks]
        began = max(min(arrivals), load.instances.free_since)
        last_event = max(began, *arrivals)
        until = min(began + saving, last_event + absent * saving / rows)
        if now >= until and last_event == began and absent > rows:
            self._demand.forget()
        return min(until, waiting.earliest_deadline - 2 * merged_cost)
