"""The learned policy's decisions, one at a time, on a clock that the test moves."""

import math
from functools import cache

import pytest

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    CloseReason,
    Drop,
    FunctionSession,
    Instances,
)
from carpool_batching.core.layout import TensorInfo
from carpool_batching.core.task import Task
from carpool_batching.policy import Batch
from carpool_batching.scheduling.backlog import Backlog


def per_row(rows, tokens):
    return 0.001 + 0.01 * rows * tokens / 32


def per_run(rows, tokens):
    return 0.01


class Rig:
    """A backlog whose model costs `cost(rows, tokens)` seconds a run."""

    def __init__(self, cost, instances=1, **options):
        self.cost, self.now, self.dropped = cost, 0.0, []
        self.backlog = Backlog(Instances(instances))
        self.prepare = cache(
            BatchingSession(FunctionSession(dict), BatchingOptions(**options)).prepare
        )

    def task(self, timeout=math.inf, tokens=32, rows=1, priority=0):
        plan = self.prepare((TensorInfo("x", "int8", (rows, tokens)),))
        return Task(plan, (), self.now + timeout, priority)

    def offer(self, **request):
        task = self.task(**request)
        refusal = self.backlog.refusal(task, self.now)
        if refusal is None:
            self.backlog.add(task, self.now)
        return refusal or task

    def take(self):
        return self.backlog.take("default", self.now, self.dropped)

    def finish(self, batch):
        seconds = self.cost(batch.rows, max(task.plan.width for task in batch.tasks))
        self.now += seconds
        self.backlog.finish(batch, seconds, self.now)

    def drain(self):
        batches = []
        while self.backlog.queues:
            taken = self.take()
            if isinstance(taken, Batch):
                batches.append(taken)
                self.finish(taken)
            elif taken < math.inf:
                self.now = taken
        return batches

    def teach(self, sizes=(1, 2, 4, 8, 16), away=10.0, **request):
        for size in sizes * 4:
            for _ in range(size):
                self.offer(**request)
            self.drain()
            self.now += away
        return self


def test_from_a_cold_start_an_idle_instance_takes_all_that_waits():
    rig = Rig(per_row)
    tasks = [rig.offer() for _ in range(40)]
    batch = rig.take()
    assert (batch.tasks, batch.reason) == (tasks, CloseReason.IDLE)


def test_a_batch_is_bounded_in_bytes():
    rig = Rig(per_run, max_batch_bytes=100)
    for _ in range(7):
        rig.offer(tokens=32)
    assert [(b.rows, b.reason.name) for b in rig.drain()] == [(3, "FULL"), (3, "FULL"), (1, "IDLE")]


@pytest.mark.parametrize("rows", [1, 3])
def test_it_settles_on_the_size_with_the_best_rate(rows):
    rig = Rig(lambda size, _: 0.01 + (0.001 if size <= 8 * rows else 0.003) * size)
    for _ in range(1200):
        rig.offer(rows=rows)
    later = rig.drain()[-55:-5]
    best = [batch for batch in later if batch.reason is CloseReason.BEST_RATE]
    assert {batch.rows for batch in best} == {8 * rows}
    assert len(best) >= 42


def test_it_finds_a_better_size_after_the_curve_changes_shape():
    rig = Rig(lambda size, _: 0.01 + (0.001 if size <= 8 else 0.0024) * size)
    for _ in range(1000):
        rig.offer()
    rig.drain()
    rig.cost = per_run
    sizes = []
    while sizes[-3:] != [256] * 3 and len(sizes) < 2000:
        while sum(queue.rows for queue in rig.backlog.queues.values()) < 256:
            rig.offer()
        rig.finish(batch := rig.take())
        sizes.append(batch.rows)
    assert sizes[-3:] == [256] * 3


def test_instances_share_what_waits():
    rig = Rig(per_row, instances=4)
    for _ in range(32):
        rig.offer()
    assert [rig.take().rows for _ in range(4)] == [8, 8, 8, 8]


def test_callers_who_come_back_together_stay_in_one_batch():
    rig = Rig(lambda rows, _: 0.0005 + 0.00006 * rows).teach(sizes=(8, 16, 32, 64))
    rig.teach(sizes=(64,) * 10, away=0.002)
    batches = []
    for _ in range(20):
        for _ in range(64):
            rig.offer()
        batches += rig.drain()
        rig.now += 0.002
    assert sum(batch.rows == 64 for batch in batches) >= 18


def test_it_waits_for_callers_who_are_on_their_way_back_and_runs_once_they_are():
    rig = Rig(per_run).teach(sizes=(1, 8)).teach(sizes=(8,) * 10, away=0.001)
    rig.offer()
    assert rig.now < rig.take() <= rig.now + 0.0101
    for _ in range(7):
        rig.offer()
    assert rig.take().rows == 8


def test_a_wild_estimate_never_makes_it_wait_longer_than_a_run_has_taken():
    rig = Rig(per_run).teach(sizes=(1, 8)).teach(sizes=(8,) * 10, away=0.001)
    [state] = rig.backlog.signatures.values()
    for rows in (1, 8) * 6:
        state.policy.costs.record(rows, 32, 30.0)
    rig.offer()
    assert rig.now < rig.take() <= rig.now + 0.0101


def test_it_does_not_wait_past_what_a_deadline_allows():
    rig = Rig(per_run).teach(sizes=(1, 8)).teach(sizes=(8,) * 10, away=0.001)
    task = rig.offer(timeout=0.015)
    assert rig.take().tasks == [task]


def test_when_the_others_have_left_the_last_caller_waits_once_at_most():
    rig = Rig(per_run).teach(sizes=(1, 8)).teach(sizes=(8,) * 10, away=0.001)
    waits = []
    for _ in range(20):
        task = rig.offer()
        waits.append(rig.drain()[0].started - task.arrived)
        rig.now += 0.001
    assert waits[0] <= 0.0101
    assert waits[1:] == [0] * 19


def test_what_cannot_be_served_in_time_is_refused_on_arrival():
    rig = Rig(per_row).teach()
    answers = [rig.offer(timeout=0.2) for _ in range(40)]
    accepted = [answer for answer in answers if isinstance(answer, Task)]
    assert 14 <= len(accepted) <= 19
    assert answers[len(accepted) :] == [Drop.REFUSED] * (40 - len(accepted))
    rig.drain()
    assert not rig.dropped
    assert rig.now <= accepted[0].deadline


def test_a_request_that_overtakes_the_queue_is_not_refused_for_its_length():
    rig = Rig(per_row).teach()
    for _ in range(100):
        rig.offer()
    assert rig.offer(timeout=0.1) is Drop.REFUSED
    urgent = rig.offer(timeout=0.1, priority=1)
    assert urgent in rig.take().tasks


def test_what_has_become_hopeless_is_shed_without_running():
    rig = Rig(per_row).teach()
    rig.offer()
    running = rig.take()
    hopeless, fine = rig.offer(timeout=0.05), rig.offer(timeout=1)
    rig.cost = lambda *_: 0.045
    rig.finish(running)
    assert rig.take().tasks == [fine]
    assert rig.dropped == [(hopeless, Drop.HOPELESS)]


def test_a_batch_shrinks_to_meet_a_deadline_in_it():
    rig = Rig(per_row).teach()
    tight = rig.offer(timeout=0.04)
    for _ in range(15):
        rig.offer()
    batch = rig.take()
    assert (batch.rows, batch.reason) == (3, CloseReason.DEADLINE)
    assert tight in batch.tasks


def overloaded(timeouts):
    """A rig that has just refused a request, and has one waiting for each of `timeouts`."""
    rig = Rig(lambda rows, _: 0.01 + 0.01 * rows).teach()
    rig.offer()
    running = rig.take()
    assert rig.offer(timeout=0.001) is Drop.REFUSED
    tasks = [rig.task(timeout=0.02 + timeout) for timeout in timeouts]
    for task in tasks:
        rig.backlog.add(task, rig.now)
    rig.finish(running)
    return rig, tasks


def test_under_overload_a_run_of_urgent_requests_does_not_shrink_batches_to_one():
    rig, tasks = overloaded([0.03 + 0.008 * place for place in range(12)])
    batch = rig.take()
    assert batch.rows >= 5
    assert rig.dropped[0] == (tasks[0], Drop.HOPELESS)
    rig.finish(batch)
    assert all(task.deadline >= rig.now for task in batch.tasks)


def test_under_overload_a_batch_still_shrinks_if_that_costs_little():
    rig, tasks = overloaded([0.17] + [1] * 15)
    batch = rig.take()
    assert tasks[0] in batch.tasks
    assert batch.rows < 16
    assert not rig.dropped


def test_a_run_too_short_to_be_worth_weighing_takes_all_that_waits():
    rig = Rig(lambda rows, _: 20e-6 + 1e-6 * rows**2).teach()
    for _ in range(16):
        rig.offer()
    assert [batch.rows for batch in rig.drain()] == [16]


@pytest.mark.parametrize("factor", [1.2, 3])
def test_a_lone_caller_alone_keeps_the_estimate_up_to_date(factor):
    rig = Rig(per_run).teach(sizes=[1] * 10)
    rig.cost = lambda *_: 0.01 * factor
    rig.teach(sizes=[1] * 40).offer()
    assert rig.take().expected_seconds == pytest.approx(0.01 * factor, rel=0.02)


def test_a_wrong_estimate_never_locks_out_an_idle_model_and_is_soon_corrected():
    rig = Rig(lambda *_: 5.0).teach()
    rig.cost = per_run
    for _ in range(4):
        task = rig.offer(timeout=0.1)
        assert [batch.tasks for batch in rig.drain()] == [[task]]
    assert all(isinstance(rig.offer(timeout=0.1), Task) for _ in range(8))


def test_similar_lengths_share_a_batch_where_padding_costs():
    rig = Rig(per_row, pad={"x": 0}).teach(tokens=8).teach(tokens=120)
    for tokens in (8, 120, 9, 118, 8, 119, 9, 120):
        rig.offer(tokens=tokens)
    first, *rest = rig.drain()
    assert sorted(task.plan.width for task in first.tasks) == [8, 8, 9, 9]
    assert first.reason in (CloseReason.LENGTH, CloseReason.PROBE)
    assert min(task.plan.width for batch in rest for task in batch.tasks) == 118


def test_all_lengths_share_a_batch_where_padding_is_free():
    rig = Rig(per_run, pad={"x": 0}).teach(tokens=8).teach(tokens=120)
    for tokens in (8, 120, 9, 118):
        rig.offer(tokens=tokens)
    assert [batch.rows for batch in rig.drain()] == [4]


def test_all_lengths_share_a_batch_where_only_rows_cost():
    rig = Rig(lambda rows, _: 0.001 + 0.01 * rows, pad={"x": 0}).teach(tokens=8).teach(tokens=120)
    for tokens in (8, 120, 9, 118):
        rig.offer(tokens=tokens)
    assert [batch.rows for batch in rig.drain()] == [4]


@pytest.mark.parametrize(("fixed_tokens", "batches"), [(20, 2), (60, 1)])
def test_lengths_part_where_padding_costs_more_than_a_run(fixed_tokens, batches):
    rig = Rig(lambda rows, tokens: 0.001 * (fixed_tokens + rows * tokens), pad={"x": 0})
    rig.teach(tokens=10).teach(tokens=20)
    for tokens in (10, 20) * 4:  # Together they would have 40 tokens of padding.
        rig.offer(tokens=tokens)
    assert len(rig.drain()) == batches


@pytest.mark.parametrize(("padding_cost", "batches"), [(1, 2), (1 / 4, 1)])
def test_cheap_padding_lets_more_lengths_share_a_batch(padding_cost, batches):
    options = {"pad": {"x": 0}, "padding_cost": padding_cost}
    rig = Rig(lambda rows, tokens: 0.001 * (20 + rows * tokens), **options)
    rig.teach(tokens=10).teach(tokens=20)
    for tokens in (10, 20) * 4:
        rig.offer(tokens=tokens)
    assert len(rig.drain()) == batches


def test_from_a_cold_start_a_crowd_is_not_padded_to_its_longest():
    rig = Rig(per_row, pad={"x": 0})
    for tokens in [*range(8, 38), 500]:
        rig.offer(tokens=tokens)
    [longest] = [b for b in rig.drain() if any(task.plan.width == 500 for task in b.tasks)]
    assert longest.rows == 1


def test_a_rare_length_runs_when_its_turn_comes():
    rig = Rig(per_row, pad={"x": 0}).teach(tokens=8).teach(tokens=120)
    rare = rig.offer(tokens=120)
    for _ in range(200):
        rig.offer(tokens=8)
    assert rare in rig.take().tasks


def test_grouping_fills_a_batch_from_the_highest_priority_first():
    rig = Rig(per_run, pad={"x": 0}, max_batch_size=4).teach(sizes=(1, 2, 4))
    for _ in range(40):
        rig.offer(tokens=32)
    urgent = {rig.offer(tokens=tokens, priority=9) for tokens in (32, 30, 29, 31)}
    taken = set()
    while not taken >= urgent:
        rig.finish(batch := rig.take())
        taken |= set(batch.tasks)
    assert set(batch.tasks) == urgent
