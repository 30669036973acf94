"""More requests than the queue holds, and callers who give up."""

import pytest

from benchmarks.harness.calls import GRPC_WAYS, STREAM_ERROR, WAYS_IN
from support.black_box import HOLD, probes

REFUSALS = {
    "Run": "UNAVAILABLE",
    "ModelInfer": "UNAVAILABLE",
    "Predict": "UNAVAILABLE",
    "v2/infer": "HTTP 503",
    "v1/predict": "HTTP 503",
}


def test_a_full_queue_refuses_at_once_and_loses_nothing_that_it_took(server):
    with server.holding() as held:
        queued = [server.send(way, n) for n, way in enumerate(WAYS_IN)]
        server.wait_until_queued(len(WAYS_IN))
        assert {way: server.send(way, 100).answer() for way in REFUSALS} == REFUSALS
        flood = [server.send("Run", 100, model) for model in ("m", "chain") * 250]
        assert {call.answer() for call in flood} == {"UNAVAILABLE"}
        assert server.send("Run", 4, "half").answer() == 4
        assert probes(server, server.channel) == (200, 200, "SERVING")
    assert held.answer() == 2 * HOLD
    assert [call.answer() for call in queued] == [2 * n for n in range(len(WAYS_IN))]
    assert 100 not in server.seen()


@pytest.mark.parametrize("model", ["m", "chain"])
def test_a_cancelled_request_leaves_the_queue_and_never_runs(server, model):
    with server.holding():
        calls = [server.send(way, 200, model) for way in WAYS_IN]
        server.wait_until_queued(len(WAYS_IN))
        for call in calls:
            call.cancel()
        server.wait_until_queued(0)
    assert server.send("Run", 1).answer() == 2
    assert 200 not in server.seen()


def test_an_expired_request_leaves_the_queue_and_never_runs(server):
    with server.holding():
        calls = [server.send(way, 300, timeout=0.2) for way in GRPC_WAYS]
        answers = [call.answer() for call in calls]
        server.wait_until_queued(0)
    assert set(answers) - {STREAM_ERROR} == {"DEADLINE_EXCEEDED"}
    assert server.send("Run", 1).answer() == 2
    assert 300 not in server.seen()


def test_cancelling_a_request_as_it_runs_spares_those_behind_it(server):
    with server.holding() as held:
        behind = server.send("Run", 5)
        server.wait_until_queued(1)
        held.cancel()
    assert behind.answer() == 10
