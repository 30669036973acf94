"""Requests with more rows than a batch holds."""

import numpy as np
import pytest

from carpool_batching import CloseReason, Code, Drop, InvalidInput, RunMetadata
from carpool_batching.wrappers import fan_out
from support.sessions import Rig, floats


def echo(x):
    return {"y": x}


@pytest.mark.parametrize("rows", [4, 5, 8, 31])
def test_pieces_are_rejoined_in_order(rows):
    rig = Rig(lambda x, words: {"y": -x, "shout": words + "!"}, max_batch_size=4)
    x, words = np.arange(2 * rows).reshape(rows, 2), [f"w{n}" for n in range(rows)]
    (caller,) = rig.serve({"x": x, "words": words})
    assert caller.y == (-x).tolist()
    assert caller.result["shout"].tolist() == [f"{word}!" for word in words]
    assert (max(rig.model.sizes), sum(rig.model.sizes)) == (4, rows)


def test_the_request_ends_with_its_last_piece_and_combines_their_metadata():
    def slow(x):
        rig.clock.advance(2)
        return {"y": x}

    rig = Rig(slow, max_batch_size=4, allowed_batch_sizes=[2, 4])
    caller = rig.submit(floats(*range(5)))
    rig.clock.advance(1)
    rig.step()
    assert not caller.done
    rig.step()
    assert caller.result.metadata == RunMetadata(1, 4, 4, 4, 1, 0, CloseReason.FULL)


def test_a_small_request_does_not_wait_for_all_of_a_huge_one():
    rig = Rig(echo, max_batch_size=1, max_queued_rows=4)
    huge, small = rig.submit(floats(*range(100))), rig.submit(floats(-1))
    for _ in range(3):
        rig.step()
    assert (small.y, huge.done) == ([-1], False)


def test_the_whole_of_it_counts_against_the_queues_bytes_until_it_ends():
    rig = Rig(max_batch_size=1, max_queued_bytes=400)
    rig.submit(floats(*range(100)))
    assert rig.submit(floats(1)).error.code is Code.UNAVAILABLE
    rig.drain()
    assert [caller.y for caller in rig.serve(floats(2), floats(4))] == [[3], [4]]


def test_the_first_error_wins_and_the_other_pieces_never_run():
    def picky(x):
        if x[0] >= 2:
            raise InvalidInput(f"no {x[0]}")
        return {"y": x}

    rig = Rig(picky, max_batch_size=2)
    (caller,) = rig.serve(floats(*range(10)))
    assert (caller.error.code, caller.error.message) == (Code.INVALID_ARGUMENT, "no 2.0")
    assert rig.model.fed() == [[0, 1], [2, 3]]
    assert (rig.observer.drops, rig.session.queued_rows()) == ([], 0)


@pytest.mark.parametrize("reason", [Drop.CANCELLED, Drop.EXPIRED, Drop.ABORTED])
def test_dropping_it_part_way_is_one_drop(reason):
    rig = Rig(max_batch_size=2)
    caller = rig.submit(floats(*range(10)), deadline=rig.clock() + 1)
    rig.step()
    {
        Drop.CANCELLED: caller.token.cancel,
        Drop.EXPIRED: lambda: rig.clock.advance(1),
        Drop.ABORTED: rig.session.abort,
    }[reason]()
    rig.drain()
    assert caller.error.code is reason.error().code
    assert (rig.model.sizes, rig.observer.drops) == ([2], [reason])


def test_closing_runs_the_pieces_that_are_not_yet_queued():
    rig = Rig(echo, max_batch_size=2, batch_timeout_ms=1000)
    caller = rig.submit(floats(*range(9)))
    rig.session.close()
    assert caller.y == list(range(9))


def test_pieces_that_disagree_on_their_shape_are_not_joined():
    rig = Rig(lambda x: {"y": np.zeros((len(x), len(x)))}, max_batch_size=2)
    (caller,) = rig.serve(floats(1, 2, 3))
    assert caller.error.code is Code.FAILED_PRECONDITION
    assert "cannot be joined" in caller.error.message


@pytest.mark.parametrize("step", ["join", "settle_strings", "_Piece"])
def test_running_out_of_memory_still_answers_the_caller(monkeypatch, step):
    def no_memory(*_):
        raise MemoryError

    rig = Rig(max_batch_size=1)
    caller = rig.submit(floats(1, 2, 3))
    monkeypatch.setattr(fan_out, step, no_memory)
    rig.session.close()
    assert caller.error.code is Code.RESOURCE_EXHAUSTED
