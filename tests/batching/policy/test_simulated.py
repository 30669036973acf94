"""A sample of the simulated cases. `make simulate` runs them all against the whole grid."""

from dataclasses import replace

import pytest

from benchmarks.simulation.cases import CASES
from benchmarks.simulation.engine import simulate
from carpool_batching import BatchingOptions, Drop
from carpool_batching.scheduling.backlog import Backlog


@pytest.mark.parametrize(
    ("name", "size", "timeout_ms"),
    [
        ("mlp: 64 callers, 0.3 ms away", 32, 0),
        ("minilm drifting: 64 callers, 1 ms away", 4, 0),
        ("gpu: 64 callers, 1 ms away", 64, 3),
        ("gpu x2: bursty 50%", 256, 3),
    ],
)
def test_it_matches_a_setting_tuned_for_the_case(name, size, timeout_ms):
    case = CASES[name]
    tuned = BatchingOptions(max_batch_size=size, batch_timeout_ms=timeout_ms)
    assert (
        case.learned().rate >= 0.95 * simulate(case.machine, case.traffic, tuned, case.seconds).rate
    )


def test_under_threefold_overload_the_model_works_for_callers_who_get_their_answer():
    case = CASES["minilm: steady 300%"]
    tally = case.learned()
    assert tally.rate >= 0.9 * case.machine.best_rate(32)
    assert tally.late < 0.03 * len(tally.latencies)
    assert tally.drops[Drop.REFUSED] > 0.9 * tally.drops.total()


@pytest.mark.parametrize(
    "name", ["mlp: 64 callers, 0.3 ms away", "mlp: steady 300%", "gpu: 64 callers, mixed lengths"]
)
def test_bundles_leave_the_choice_to_the_policy(name, monkeypatch):
    case = replace(CASES[name], seconds=CASES[name].seconds / 2)
    bundled = case.learned(turn_seconds=200e-6)
    add_members = Backlog.add_members

    def add_one_by_one(backlog, bundle, now, refused):
        for member in bundle.apart():
            add_members(backlog, member, now, refused)

    monkeypatch.setattr(Backlog, "add_members", add_one_by_one)
    assert bundled.rate >= 0.95 * case.learned(turn_seconds=200e-6).rate
    assert bundled.late < 0.03 * len(bundled.latencies)


def test_a_lone_caller_never_waits():
    batches = replace(CASES["gpu: 1 caller"], seconds=2).learned().batches
    assert len(batches) > 300
    assert all(batch.started == batch.tasks[0].arrived for batch in batches)


def test_grouping_by_length_beats_one_at_a_time():
    case = replace(CASES["minilm: 64 callers, mixed lengths"], seconds=10)
    alone = simulate(case.machine, case.traffic, BatchingOptions(max_batch_size=1), case.seconds)
    assert case.learned().rate >= 1.5 * alone.rate


def test_a_seed_fixes_the_result():
    case = replace(CASES["gpu: steady 70%"], seconds=0.3)
    assert case.learned(1).latencies == case.learned(1).latencies != case.learned(2).latencies
