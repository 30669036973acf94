"""Finds the requests that make a batch fail, so that the others are answered.

A failed group is halved and run again until the guilty are alone. Only then is an error's text
shown to a caller, since it may quote any input of the run.

When everything fails, halving would only double the runs. So after more failures in a row than a
single bad request explains, requests run one by one, with no extra work, until one succeeds.
"""

import logging
from collections.abc import Callable, Sequence
from typing import TypeAlias

from carpool_batching.core.bundle import one_by_one
from carpool_batching.core.errors import Code, SessionError
from carpool_batching.core.task import Outcome, Task

logger = logging.getLogger(__name__)

Outcomes: TypeAlias = list[tuple[Task, Outcome]]
# Runs tasks that have been in this many failed runs before.
Attempt: TypeAlias = Callable[[Sequence[Task], int], Outcomes | SessionError]
# The error of a task that nobody is waiting for any more, or None.
Abandoned: TypeAlias = Callable[[Task], SessionError | None]


class Isolator:
    def __init__(self, abandoned: Abandoned) -> None:
        self._abandoned = abandoned
        # Pool threads update this without a lock. It only picks between two correct ways to go.
        self._failures_in_a_row = 0

    def run(self, tasks: list[Task], attempt: Attempt) -> tuple[Outcomes, bool]:
        """Returns every caller's outcome, and whether one successful run gave them all.

        Otherwise the bundles in `tasks` have been replaced there by their members.
        """

        def apart(group: Sequence[Task]) -> Sequence[Task]:
            if group is tasks:
                tasks[:] = one_by_one(tasks)
            return group[:]

        explicable = sum([task.count for task in tasks]).bit_length() + 2
        outcomes: Outcomes = []
        groups: list[tuple[Sequence[Task], int]] = [(tasks, 0)]
        while groups:
            group, reruns = groups.pop()
            if self._failures_in_a_row > explicable and (len(group) > 1 or group[0].count > 1):
                first, *others = apart(group)
                groups += [(others, reruns), ([first], reruns)]
                continue
            if group is not tasks and not (group := self._still_wanted(group, outcomes)):
                continue
            tried = attempt(group, reruns)
            if not isinstance(tried, SessionError):
                self._failures_in_a_row = 0
                if group is tasks:
                    return tried, True
                outcomes += tried
                continue
            self._failures_in_a_row += 1
            group = apart(group)
            if len(group) == 1:
                outcomes.append((group[0], tried))
            elif group[0].plan.options.rerun_failed:
                half = len(group) // 2
                groups += [(group[half:], reruns + 1), (group[:half], reruns + 1)]
            else:
                logger.warning("A batch of %d requests failed: %.500r", len(group), tried.message)
                outcomes += [(task, _without_text(tried)) for task in group]
        return outcomes, False

    def _still_wanted(self, group: Sequence[Task], outcomes: Outcomes) -> list[Task]:
        """Time has passed since these left the queue. Those given up on go to `outcomes`."""
        errors = [(task, self._abandoned(task)) for task in group]
        outcomes += [(task, error) for task, error in errors if error is not None]
        return [task for task, error in errors if error is None]


def _without_text(error: SessionError) -> SessionError:
    # The model blamed some caller's input, but not necessarily this one's.
    code = Code.INTERNAL if error.code is Code.INVALID_ARGUMENT else error.code
    return SessionError(code, "the batch that held this request failed; the log has the cause")
