"""Evidence from real requests, and generated models that leak."""

import threading

import numpy as np
import pytest

from carpool_batching import (
    BatchingOptions,
    Finding,
    FunctionSession,
    InvalidInput,
    PoolOptions,
    Scheduler,
    SessionSpec,
    TensorSpec,
    check_batch_safety,
)
from carpool_batching.safety import CheckedSession
from carpool_batching.safety.checked_session import EVIDENCE_REQUESTS, RUNS_PER_SPOT_CHECK
from carpool_batching.scheduling.trial import run_together
from support.clock import FakeClock
from support.sessions import PATIENCE

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

WIDTH = 6
SPEC = SessionSpec({"x": TensorSpec("float32", (None, WIDTH))}, {"y": TensorSpec("float32", None)})
OPTIONS = BatchingOptions(max_batch_size=32, batch_timeout_ms=0)


class Checked:
    """A function behind a `CheckedSession`, as a server would put it there."""

    def __init__(self, function, **options):
        self.runs, self.clock = [], FakeClock()
        model = FunctionSession(lambda x: self.runs.append(len(x)) or {"y": function(x)}, SPEC)
        scheduler = Scheduler({"default": PoolOptions(threads=0)}, clock=self.clock)
        verdict = check_batch_safety(model, OPTIONS)
        self.session = CheckedSession(
            model, OPTIONS, verdict=verdict, scheduler=scheduler, **options
        )
        self.runs.clear()

    def burst(self, requests):
        self.clock.advance(1)
        results = run_together(self.session, [{"x": np.float32(x)} for x in requests])
        self.session.wait_for_check()
        return results


def rows(random, count, low=50, high=90):
    return list(random.uniform(low, high, (count, 1, WIDTH)))


def only_from_50(function):
    def guarded(x):
        if not (x >= 50).all():
            raise InvalidInput("x is under 50")
        return function(x)

    return guarded


def test_merging_starts_once_real_requests_have_passed():
    checked, random = Checked(only_from_50(np.sqrt)), np.random.default_rng(0)
    first = checked.burst(rows(random, EVIDENCE_REQUESTS))
    assert {result.metadata.batch_size for result in first} == {1}
    assert checked.session.verdict.finding is Finding.SAFE
    assert [result.metadata.batch_size for result in checked.burst(rows(random, 3))] == [3] * 3


def test_without_evidence_a_large_request_is_not_split():
    checked = Checked(only_from_50(lambda x: x / x.sum()))
    (result,) = checked.burst([np.full((1000, WIDTH), 50)])
    assert result["y"].sum() == pytest.approx(1)


def test_requests_that_are_all_alike_settle_nothing_until_others_come():
    checked, random = Checked(only_from_50(np.sqrt)), np.random.default_rng(0)
    checked.burst(rows(random, 1) * EVIDENCE_REQUESTS)
    assert not checked.session.merging
    checked.burst(rows(random, EVIDENCE_REQUESTS))
    assert checked.session.merging


def test_real_requests_overrule_trust():
    checked = Checked(only_from_50(lambda x: x / x.sum()), trusted=True)
    assert checked.session.merging
    checked.burst(rows(np.random.default_rng(0), 4))
    assert (checked.session.merging, checked.session.verdict.finding) == (False, Finding.LEAKS)


def hidden_leak(x):
    """No probe has a value near 77,777."""
    return x + 1000 * (np.abs(x - 77777) < 10).any()


@pytest.mark.parametrize("in_one_request", [False, True], ids=["merged", "one request"])
def test_a_spot_check_stops_a_leak_that_starts_late(in_one_request):
    checked, random, verdicts = Checked(hidden_leak), np.random.default_rng(0), []
    checked.session.on_verdict = verdicts.append
    for _ in range(100):
        checked.burst(rows(random, 2))
    for _ in range(5 * RUNS_PER_SPOT_CHECK):
        requests = [np.full((1, WIDTH), 77777), *rows(random, 7)]
        checked.burst([np.concatenate(requests)] if in_one_request else requests)
        if verdicts:
            break
    assert [verdict.finding for verdict in verdicts] == [Finding.LEAKS]
    assert checked.burst(requests)[1]["y"].tolist() == np.float32(requests[1]).tolist()


def test_spot_checks_add_one_run_in_two_hundred():
    checked, random = Checked(np.sqrt), np.random.default_rng(0)
    for _ in range(RUNS_PER_SPOT_CHECK - 1):
        checked.burst(rows(random, 2))
    checked.runs.clear()
    for _ in range(5 * RUNS_PER_SPOT_CHECK):
        checked.burst(rows(random, 2))
    assert (checked.runs.count(1), len(checked.runs)) == (5, 5 * RUNS_PER_SPOT_CHECK + 5)


def test_no_caller_waits_for_a_check():
    entered, release = threading.Event(), threading.Event()

    def slow_to_check(x):
        if threading.current_thread().name == "carpool-check":
            entered.set()
            assert release.wait(PATIENCE)
        return x

    session, requests = Checked(slow_to_check).session, [{"x": np.ones((1, WIDTH), np.float32)}] * 2
    run_together(session, requests)
    assert entered.wait(PATIENCE)
    assert run_together(session, requests)[0].metadata.batch_size == 2
    release.set()
    session.close()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + np.random.default_rng().random(x.shape, np.float32),
        lambda x: np.sin(x * np.float32(1 + 2e-7 * (len(x) > 1))),
    ],
    ids=["random", "rounding"],
)
def test_spot_checks_leave_a_sound_model_alone(function):
    checked, random = Checked(function), np.random.default_rng(0)
    for _ in range(70):
        checked.burst(rows(random, 3, 1e4, 1e5))
    assert checked.session.merging


# Each takes the batch, and a random number that shapes the fault.
LEAKS = [
    lambda x, k: x - x.mean(axis=0),
    lambda x, k: x / np.abs(x).sum(),
    lambda x, k: np.round(x / np.abs(x).max() * 2 ** (3 + 5 * k)) * np.abs(x).max(),
    lambda x, k: np.minimum(x, np.quantile(x, 0.9 + k / 10)),
    lambda x, k: x / 255 if np.abs(x).max() > 10 ** (1 + 3 * k) else x,
    lambda x, k: x - min(x.min(), 0) * np.arange(WIDTH),
    lambda x, k: np.roll(x, 1, axis=0),
    lambda x, k: x[np.argsort(x[:, 0])],
    lambda x, k: np.maximum.accumulate(x),
    lambda x, k: x + np.median(x, axis=0),
    lambda x, k: np.where(np.arange(len(x))[:, None] < 2 + int(k * 28), x, -x),
    lambda x, k: x[:, ::-1] if len(x) > 1 + int(k * 28) else x,
    lambda x, k: np.where(x < 0, x.mean(), x),
    lambda x, k: x + np.std(x[:, int(k * WIDTH)]) * np.arange(WIDTH),
]
HEADS = [
    lambda x, weights: x,
    lambda x, weights: (x[:, :, None] * weights).sum(axis=1),
    lambda x, weights: x.argmax(axis=1) + (x[:, 0] > x[:, 1]) * 10 + (x[:, 2] > 0.5) * 100,
    lambda x, weights: np.log1p(np.abs(x)),
]


def generated(seed, leaks):
    """A model, and bursts of requests that it accepts. Half reject every made-up row."""
    random = np.random.default_rng(seed)
    leak = LEAKS[seed % len(LEAKS)] if leaks else lambda x, k: x
    head, k = HEADS[random.integers(len(HEADS))], random.random()
    weights, is_picky = random.normal(size=(WIDTH, 3)).astype(np.float32), random.random() < 0.5

    def function(x):
        if is_picky and (np.abs(x).max(axis=1) <= 1).any():
            raise InvalidInput("these are not real values")
        return np.float32(head(np.float32(leak(x, k)), weights))

    def request():
        count = random.choice([1, 1, 1, 2, 5, 70], p=[0.3, 0.3, 0.2, 0.1, 0.08, 0.02])
        x = random.normal(size=(count, WIDTH)) * 10 ** random.uniform(0, 4)
        x = np.abs(x) if random.random() < 0.7 else x
        x[:, -1] += np.copysign(2, x[:, -1])
        return np.float32(x)

    return function, ([request() for _ in range(random.integers(1, 40))] for _ in range(12))


@pytest.mark.parametrize("seed", range(8 * len(LEAKS)))
def test_no_generated_leak_reaches_a_caller(seed):
    function, bursts = generated(seed, leaks=True)
    checked = Checked(function)
    for requests in bursts:
        for x, result in zip(requests, checked.burst(requests), strict=True):
            np.testing.assert_allclose(result["y"], function(x), rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seed", range(24))
def test_every_generated_sound_model_ends_up_merged(seed):
    function, bursts = generated(seed, leaks=False)
    checked = Checked(function)
    for requests in bursts:
        checked.burst(requests)
    assert checked.session.merging
