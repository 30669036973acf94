"""Which requests of different lengths should share a batch.

Every group holds the first task of the queue, so no length starves.
"""

from collections.abc import Sequence

from carpool_batching.policy.cost import CostModel
from carpool_batching.task import Task

# How far into the queue to look for company, and how many lengths to consider padding to.
_LOOK_AHEAD = 512
_LENGTHS_TRIED = 5


def nearest_in_length(tasks: Sequence[Task]) -> list[Task]:
    """The first task, then the others of its priority or above by how near they are in length."""
    first = tasks[0]
    return sorted(
        tasks[:_LOOK_AHEAD],
        key=lambda task: (task.priority < first.priority, abs(task.plan.width - first.plan.width)),
    )


def most_useful_group(tasks: Sequence[Task], max_rows: int, costs: CostModel) -> list[Task]:
    """The group that gets through the most elements a second, not counting padding."""
    first = tasks[0]
    others = sorted(
        tasks[1:_LOOK_AHEAD], key=lambda t: (t.priority < first.priority, -t.plan.width)
    )
    longer = sorted({task.plan.width for task in others if task.plan.width > first.plan.width})
    # The nearest lengths are the likeliest, so the ones tried thin out from there to the longest.
    tried = {longer[min(2**n - 1, len(longer) - 1)] for n in range(_LENGTHS_TRIED) if longer}
    best_rate, best = 0.0, [first]
    for width in sorted({first.plan.width, *tried, *longer[-1:]}):
        fitting = [task for task in others if task.plan.width <= width]
        rate, group = _best_at_width(first, fitting, width, max_rows, costs)
        if rate > best_rate:
            best_rate, best = rate, group
    # If everything fits in one run, what is left out must be worth the second run that it needs.
    if len(best) < len(tasks) <= max_rows and sum(task.rows for task in tasks) <= max_rows:
        left_out = list(set(tasks).difference(best))
        if _cost(tasks, costs) <= _cost(best, costs) + _cost(left_out, costs):
            return list(tasks)
    return best


def _cost(tasks: Sequence[Task], costs: CostModel) -> float:
    return costs.estimate(sum(t.rows for t in tasks), max(t.plan.width for t in tasks))


def _best_at_width(
    first: Task, candidates: Sequence[Task], width: int, max_rows: int, costs: CostModel
) -> tuple[float, list[Task]]:
    group, rows, useful = [first], first.rows, first.rows * first.plan.width
    best_rate, best_count = useful / (costs.estimate(rows, width) or 1.0), 1
    for task in candidates:
        rows += task.rows
        if rows > max_rows:
            break
        group.append(task)
        useful += task.rows * task.plan.width
        rate = useful / (costs.estimate(rows, width) or 1.0)
        if rate >= best_rate:
            best_rate, best_count = rate, len(group)
    return best_rate, group[:best_count]
