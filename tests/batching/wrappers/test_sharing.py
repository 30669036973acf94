import numpy as np
import pytest

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    Code,
    Finding,
    Session,
    SessionSpec,
    TensorSpec,
    Verdict,
    check_batch_safety,
)
from carpool_batching.core.bundle import Bundle
from carpool_batching.core.layout import flatten
from carpool_batching.safety import CheckedSession
from carpool_batching.scheduling.trial import run_together, trial_scheduler

ROWS = TensorSpec("float32", (None,))
OPTIONS = BatchingOptions(shared_inputs=["k"], max_batch_size=4, batch_timeout_ms=0)


class Model(Session):
    def __init__(self, function=lambda x, k: x * k, k=("float32", ())):
        self.spec = SessionSpec({"k": TensorSpec(*k), "x": ROWS}, {"y": ROWS})
        self.function, self.calls = function, []

    def run(self, feeds, fetches=None, targets=(), options=None):
        self.calls.append((feeds["k"].tolist(), feeds["x"].tolist()))
        return {"y": self.function(**feeds)}


def request(k, *x):
    return {"k": np.array(k, np.float32), "x": np.float32(x)}


def batcher(model):
    return BatchingSession(model, OPTIONS, scheduler=trial_scheduler())


def test_equal_values_merge_and_a_large_request_splits():
    requests = [request(2, 1), request(3, 1), request(2, 5, 6), request(4, *range(6))]
    answers = run_together(batcher(model := Model()), requests)
    assert [a["y"].tolist() for a in answers] == [(r["x"] * r["k"]).tolist() for r in requests]
    assert model.calls == [(2, [1, 5, 6]), (3, [1]), (4, [0, 1, 2, 3]), (4, [4, 5])]


def test_text_is_compared_whole():
    model = Model(lambda x, k: x * len(k[0]), ("string", (2,)))
    texts = [["a", "bc"], ["ab", "c"], ["a", "bc"]]
    run_together(batcher(model), [{"k": np.array(k, object), "x": np.float32([1])} for k in texts])
    assert model.calls == [(["a", "bc"], [1, 1]), (["ab", "c"], [1])]


def test_the_members_of_a_bundle_may_differ():
    outcomes = []

    class Callers(Bundle):
        def hand_over(self, count, head):
            pass

        def complete(self, outcome):
            outcomes.append(outcome["y"].tolist())

    session = batcher(model := Model())
    plan = session.prepare(flatten(request(0, 0))[0])
    session.enqueue_bundle(Callers(plan, flatten(request([2, 3, 2], 1, 10, 100))[1], 3))
    while len(outcomes) < 3:
        session.scheduler.step()
    assert (model.calls, outcomes) == ([(2, [1, 100]), (3, [10])], [[2], [200], [30]])


def test_a_cancelled_request_leaves_the_queue():
    session, outcomes = batcher(Model()), []
    session.submit(request(2, 1), on_done=outcomes.append).cancel()
    assert ([error.code for error in outcomes], session.queued_rows()) == ([Code.CANCELLED], 0)


@pytest.mark.parametrize(
    ("function", "finding"),
    [
        (lambda x, k: x + k, Finding.SAFE),
        (lambda x, k: x - x.mean() if k else x, Finding.LEAKS),
        (lambda x, k: x if k else x - x.mean(), Finding.LEAKS),
    ],
)
@pytest.mark.parametrize("samples", [None, [request(k, x) for k in (0, 1) for x in (1, 2, 4)]])
def test_the_check_tries_several_values(function, finding, samples):
    assert check_batch_safety(Model(function), OPTIONS, samples=samples).finding is finding


def test_a_value_that_mixes_rows_in_service_stops_the_merging():
    model, safe = Model(lambda x, k: x - x.mean() if k == 7 else x), Verdict(Finding.SAFE, "")
    session = CheckedSession(model, OPTIONS, verdict=safe, scheduler=trial_scheduler())
    run_together(session, [request(7, 1), request(7, 5)])
    session.wait_for_check()
    assert session.verdict.finding is Finding.LEAKS
    assert [a["y"].item() for a in run_together(session, [request(7, 1), request(7, 5)])] == [0, 0]


def test_real_requests_are_evidence():
    unknown = Verdict(Finding.UNVERIFIED, "")
    session = CheckedSession(Model(), OPTIONS, verdict=unknown, scheduler=trial_scheduler())
    for x in range(32):
        run_together(session, [request(2 + x % 2, x)])
    session.wait_for_check()
    assert session.merging
