import random

import pytest

from carpool_batching import BatchingOptions
from carpool_batching.policy.cost import CostModel


def true_cost(rows):
    return 0.002 + 0.001 * rows


def trained(sizes=(1, 4, 16), rounds=10, options=BatchingOptions()):  # noqa: B008
    costs = CostModel(options)
    for rows in sizes * rounds:
        costs.record(rows, 32, true_cost(options.padded_rows(rows)))
    return costs


def test_nothing_is_assumed_before_the_first_run():
    assert CostModel(BatchingOptions()).estimate(64, 32) == 0


@pytest.mark.parametrize("rows", [1, 3, 4, 10, 16, 100])
def test_it_interpolates_and_extends_the_measured_line(rows):
    assert trained().estimate(rows, 32) == pytest.approx(true_cost(rows))


def test_it_is_optimistic_where_it_has_measured_nothing():
    costs = trained(sizes=(8,))
    assert costs.estimate(64, 32) == pytest.approx(true_cost(8))
    assert costs.estimate(1, 32) == pytest.approx(true_cost(8) / 8)


def test_each_width_has_its_own_curve_and_a_new_one_borrows_the_nearest():
    costs = trained()
    assert costs.estimate(2, 64) == pytest.approx(true_cost(4))
    costs.record(1, 128, 0.5)
    assert costs.estimate(1, 128) == pytest.approx(0.5)
    assert costs.estimate(4, 32) == pytest.approx(true_cost(4))


def test_a_batch_costs_what_its_allowed_size_does():
    costs = trained(options=BatchingOptions(max_batch_size=16, allowed_batch_sizes=[4, 16]))
    assert costs.estimate(5, 32) == pytest.approx(true_cost(16))


def test_a_slow_first_run_of_a_size_is_forgotten_at_its_second():
    costs = trained()
    costs.record(64, 32, 30 * true_cost(64))
    costs.record(64, 32, true_cost(64))
    assert costs.estimate(64, 32) == pytest.approx(true_cost(64))


def test_one_stall_hardly_moves_it():
    costs = trained()
    costs.record(4, 32, 1000 * true_cost(4))
    assert costs.estimate(4, 32) < 1.15 * true_cost(4)


def test_noise_averages_out():
    chance, costs = random.Random(0), CostModel(BatchingOptions())
    for rows in (1, 4, 16) * 300:
        costs.record(rows, 32, true_cost(rows) * chance.lognormvariate(0, 0.1))
    for rows in (1, 4, 16):
        assert costs.estimate(rows, 32) == pytest.approx(true_cost(rows), rel=0.1)


@pytest.mark.parametrize("factor", [0.01, 0.55, 1.8])
def test_drift_seen_at_one_size_moves_the_whole_curve(factor):
    costs = trained(rounds=30)
    for _ in range(12):
        costs.record(4, 32, factor * true_cost(4))
    for rows in (1, 4, 16):
        assert costs.estimate(rows, 32) == pytest.approx(factor * true_cost(rows), rel=0.15)


def test_a_far_slower_model_is_believed_only_where_it_was_measured():
    costs = trained(rounds=30)
    for _ in range(12):
        costs.record(4, 32, 100 * true_cost(4))
    assert costs.estimate(4, 32) == pytest.approx(100 * true_cost(4), rel=0.15)
    assert costs.estimate(16, 32) == pytest.approx(2 * true_cost(16), rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_frequent_stalls_never_put_an_estimate_far_above_every_sample(seed):
    chance, costs = random.Random(seed), CostModel(BatchingOptions())
    for _ in range(3000):
        rows = chance.choice([1, 1, 1, 2, 3, 5, 8, 13, 32])
        costs.record(rows, 32, chance.uniform(0.02, 0.2) if chance.random() < 0.2 else 2e-4)
        assert max(point.seconds for point in costs.points()) < 0.5


def test_the_curve_can_be_read_out():
    points = [(point.rows, point.width, point.seconds, point.runs) for point in trained().points()]
    assert points == [(rows, 32, pytest.approx(true_cost(rows)), 10) for rows in (1, 4, 16)]
