"""All that is waiting for one session: its queues, their limits and their policies.

There is no lock, clock or thread here. The scheduler calls it under its lock, and the simulator
drives it on a virtual clock. A queue exists only while it has tasks.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from carpool_batching.core.bundle import Bundle, one_by_one
from carpool_batching.core.observer import Drop
from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.result import CloseReason
from carpool_batching.core.task import Plan, Task
from carpool_batching.policy import (
    Batch,
    Decision,
    FixedPolicy,
    Instances,
    LearnedPolicy,
    Load,
    Policy,
    Run,
    Shed,
    Unbundle,
    Wait,
    Waiting,
    first_rows,
)
from carpool_batching.scheduling.merging import padded_bytes
from carpool_batching.scheduling.task_queue import TaskQueue

# Callers choose signatures, so the undeclared need a bound. Idle ones make room for new ones.
MAX_SIGNATURES = 64
# One batch in this many ignores priorities and starts from the oldest task, so none starves.
OLDEST_FIRST_EVERY = 8

Dropped: TypeAlias = list[tuple[Task, Drop]]


@dataclass(slots=True)
class SignatureState:
    policy: Policy
    load: Load
    held_tasks: int = 0
    last_used: float = -math.inf

    @property
    def idle(self) -> bool:
        return not (self.load.queued_rows or self.load.running_rows or self.held_tasks)


class Backlog:
    def __init__(
        self,
        instances: Instances,
        max_signatures: int = MAX_SIGNATURES,
        declared: Collection[str] = (),
    ) -> None:
        self.instances = instances
        self.signatures: dict[str, SignatureState] = {}
        self.queues: dict[str, TaskQueue] = {}
        self.draining = False
        self._max_signatures = max_signatures
        self._declared = declared
        self._batches = 0

    def refusal(self, task: Task, now: float) -> Drop | None:
        """Why a task from outside may not come in, if there is a reason."""
        plan = task.plan
        state = self.signatures.get(plan.signature) or self._new_signature(plan)
        if state is None:
            return Drop.QUEUE_FULL
        load = state.load
        if (load.queued_rows or state.held_tasks or task.count > 1) and (
            load.queued_rows + task.rows > plan.options.max_queued_rows
            or load.queued_bytes + task.nbytes > plan.options.max_queued_bytes
        ):
            return Drop.QUEUE_FULL
        if task.deadline == math.inf:
            return None
        if task.deadline <= now:
            return Drop.EXPIRED
        queue = self.queues.get(plan.key)
        ahead = load.queued_elements - (queue.elements_behind(task) if queue else 0)
        return None if state.policy.admit(task, ahead, load, now) else Drop.REFUSED

    def add_members(self, bundle: Bundle, now: float, refused: Dropped) -> None:
        """Queues those that would have been let in one by one, and adds the rest to `refused`."""
        reason = self.refusal(bundle, now)
        if reason is None:
            self.add(bundle, now)
        elif bundle.count == 1 or self._refuses_all(bundle, reason, now):
            refused.append((bundle, reason))
        else:
            self.add_members(bundle.cut(bundle.count // 2), now, refused)
            self.add_members(bundle, now, refused)

    def unbundle(self, task: Task) -> Sequence[Task]:
        queue = self.queues.get(task.plan.key)
        if queue is None or task not in queue.tasks:
            return ()
        place = queue.tasks.index(task)
        queue.tasks[place : place + 1] = members = one_by_one([task])
        return members

    def add(self, task: Task, now: float) -> None:
        """Queues a task that was not refused, or a piece of one that is held."""
        plan = task.plan
        queue = self.queues.get(plan.key)
        if queue is None:
            queue = self.queues[plan.key] = TaskQueue(self.signatures[plan.signature].load)
        task.arrived = now
        queue.add(task)

    def hold(self, task: Task) -> None:
        """Counts the memory of a task that was not refused, and will be queued piece by piece."""
        state = self.signatures[task.plan.signature]
        state.held_tasks += 1
        state.load.queued_bytes += task.nbytes

    def release(self, task: Task) -> None:
        state = self.signatures[task.plan.signature]
        state.held_tasks -= 1
        state.load.queued_bytes -= task.nbytes

    def withdraw(self, task: Task) -> bool:
        """Takes a task out, if it is still waiting."""
        queue = self.queues.get(task.plan.key)
        if queue is None or task not in queue.tasks:
            return False
        self._remove(queue, [task])
        return True

    def withdraw_all(self) -> list[Task]:
        tasks = [task for queue in self.queues.values() for task in queue.tasks]
        for queue in list(self.queues.values()):
            self._remove(queue, queue.tasks[:])
        return tasks

    def withdraw_stale(self, arrived_by: float) -> tuple[list[Task], float]:
        """Takes out the tasks that came by then. Also returns when the oldest of the rest did."""
        stale: list[Task] = []
        for queue in list(self.queues.values()):
            if leaving := [task for task in queue.tasks if task.arrived <= arrived_by]:
                self._remove(queue, leaving)
                stale += leaving
        return stale, min((_age(queue)[0] for queue in self.queues.values()), default=math.inf)

    def has_work_for(self, pool: str) -> bool:
        return any(queue.tasks[0].plan.pool == pool for queue in self.queues.values())

    def take(self, pool: str, now: float, dropped: Dropped) -> Batch | float:
        """Starts a batch on a free instance, or returns when to ask again.

        Tasks that will never run are added to `dropped`, for the caller to complete.
        """
        by_age = self._batches % OLDEST_FIRST_EVERY == OLDEST_FIRST_EVERY - 1
        queues = [queue for queue in self.queues.values() if queue.tasks[0].plan.pool == pool]
        if len(queues) > 1:
            queues.sort(key=_age if by_age else _entitlement)
        next_look = math.inf
        for queue in queues:
            if now >= queue.earliest_deadline:
                self._drop(queue, queue.expired(now), Drop.EXPIRED, dropped)
            while queue.tasks:
                decision = self._decide(queue, by_age, now)
                if isinstance(decision, Run):
                    return self._start(queue, decision, now)
                if isinstance(decision, Wait):
                    next_look = min(next_look, max(now, decision.until), queue.earliest_deadline)
                    break
                if isinstance(decision, Unbundle):
                    queue.unbundle()
                else:
                    self._drop(queue, decision.tasks, Drop.HOPELESS, dropped)
        return next_look

    def finish(self, batch: Batch, seconds: float | None, now: float) -> None:
        """Frees the batch's instance. `seconds` is what its run took, or None if that failed."""
        state = self.signatures[batch.tasks[0].plan.signature]
        if not self.instances.any_free:
            self.instances.free_since = now
        self.instances.running.remove(batch)
        state.last_used = now
        try:
            state.policy.record(batch, seconds, state.load, now)
        finally:
            state.load.running_rows -= batch.rows

    def _refuses_all(self, bundle: Bundle, reason: Drop, now: float) -> bool:
        """Whether the member with the most time is refused alike, which spares asking for each."""
        last = Task(bundle.member_plan, (), bundle.last_deadline, bundle.priority)
        is_alike = reason is not Drop.EXPIRED or last.deadline <= now
        return is_alike and self.refusal(last, now) is reason

    def _decide(self, queue: TaskQueue, by_age: bool, now: float) -> Decision:
        tasks = queue.oldest_first() if by_age else queue.tasks
        plan = tasks[0].plan
        if self.draining:
            return Run(first_rows(tasks, plan.max_rows), CloseReason.DRAIN)
        waiting = Waiting(tasks, queue.rows, plan.max_rows, queue.earliest_deadline)
        decision = self.signatures[plan.signature].policy.decide(waiting, queue.load, now)
        if isinstance(decision, Run | Shed) and not decision.tasks:
            raise ValueError(f"the policy decided {decision}, which has no tasks")
        if isinstance(decision, Run) and queue.rows > plan.max_rows:
            fitting = first_rows(decision.tasks, plan.max_rows)
            if len(fitting) < len(decision.tasks):
                return decision._replace(tasks=fitting, reason=CloseReason.FULL)
        return decision

    def _start(self, queue: TaskQueue, run: Run, now: float) -> Batch:
        tasks, reason = list(run.tasks), run.reason
        plan = tasks[0].plan
        if not plan.merges:
            tasks, reason = tasks[:1], CloseReason.UNBATCHED
        elif plan.padding is not None or plan.strings:
            # Here the size of one row does not tell the size of the batch.
            while len(tasks) > 1 and padded_bytes(tasks) > plan.options.max_batch_bytes:
                tasks, reason = tasks[: len(tasks) * 3 // 4], CloseReason.FULL
        if isinstance(last := tasks[-1], Bundle) and last.count > 1:
            most_rows = min(run.most_rows or plan.max_rows, plan.max_rows)
            excess = sum([task.rows for task in tasks]) - most_rows
            if excess > 0:
                staying = math.ceil(excess / last.member_plan.rows)
                tasks[-1] = queue.cut(last, max(1, last.count - staying))
        batch = Batch(tasks, self._remove(queue, tasks), reason, now, run.expected_seconds)
        queue.load.running_rows += batch.rows
        self.instances.running.append(batch)
        self._batches += 1
        return batch

    def _drop(self, queue: TaskQueue, tasks: Sequence[Task], why: Drop, dropped: Dropped) -> None:
        if tasks:
            leaving = list(tasks)
            self._remove(queue, leaving)
            dropped.extend((task, why) for task in leaving)

    def _remove(self, queue: TaskQueue, tasks: Sequence[Task]) -> int:
        rows = queue.remove(tasks)
        if not queue.tasks:
            del self.queues[tasks[0].plan.key]
        return rows

    def _new_signature(self, plan: Plan) -> SignatureState | None:
        undeclared = [name for name in self.signatures if name not in self._declared]
        if len(undeclared) >= self._max_signatures and plan.signature not in self._declared:
            idle = [name for name in undeclared if self.signatures[name].idle]
            if not idle:
                return None
            del self.signatures[min(idle, key=lambda name: self.signatures[name].last_used)]
        state = SignatureState(_policy_for(plan.options), Load(self.instances))
        self.signatures[plan.signature] = state
        return state


def _policy_for(options: BatchingOptions) -> Policy:
    if options.policy is not None:
        policy: Policy = options.policy(options)
        return policy
    return LearnedPolicy(options) if options.batch_timeout_ms is None else FixedPolicy(options)


def _entitlement(queue: TaskQueue) -> tuple[float, ...]:
    return (-queue.tasks[0].priority, queue.tasks[0].arrived)


def _age(queue: TaskQueue) -> tuple[float, ...]:
    return (queue.oldest_first()[0].arrived,)
