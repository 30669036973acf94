"""A model that raises, exits, crashes or is killed."""

import pytest

from benchmarks.harness.calls import WAYS_IN
from support.black_box import EXIT, RAISE, SEGFAULT, have_ended, probes
from support.scripted import eventually


def test_a_request_that_raises_fails_alone_among_its_batch_mates(server):
    with server.holding():
        innocent = [server.send(way, n) for n, way in enumerate(WAYS_IN[1:])]
        guilty = server.send("Run", RAISE)
        server.wait_until_queued(len(WAYS_IN))
    assert guilty.answer() == "INTERNAL"
    assert "out of order" in guilty.text
    assert [call.answer() for call in innocent] == [2 * n for n in range(len(innocent))]


@pytest.mark.parametrize(("fault", "mates"), [(EXIT, 0), (SEGFAULT, 1)], ids=["exit", "segfault"])
def test_a_request_that_ends_the_worker_fails_alone_and_the_worker_is_replaced(
    server, fault, mates
):
    workers = server.children()
    with server.holding():
        guilty = server.send("Run", fault)
        innocent = [server.send("v2/infer", 3) for _ in range(mates)]
        server.wait_until_queued(1 + mates)
    assert guilty.answer() == "INTERNAL"
    assert [call.answer() for call in innocent] == [6] * mates
    assert server.send("Run", 4, "chain").answer() == 6
    assert have_ended(workers)
    assert len(server.children()) == 1
    assert probes(server, server.channel) == (200, 200, "SERVING")


def test_a_worker_that_is_killed_while_idle_fails_no_request(server):
    [worker] = server.children()
    worker.kill()
    eventually(lambda: have_ended([worker]))
    assert [server.send(way, 4).answer() for way in WAYS_IN] == [8] * len(WAYS_IN)
