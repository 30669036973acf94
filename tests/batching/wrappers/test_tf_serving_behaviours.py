"""The 22 behaviours that TF Serving's own tests pin down for its BatchingSession.

A name with `differs` in it is a deliberate difference, listed in docs/reference/library.md.
"""

import threading

import numpy as np
import pytest

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    Code,
    PoolOptions,
    Scheduler,
    SessionSpec,
    Signature,
    TensorSpec,
)
from support.sessions import Caller, RecordingSession, Rig, drain, floats, threadless

HOUR_MS = 3_600_000
VECTOR = TensorSpec("float32", (None,))
TWO_BY_TWO = SessionSpec({"x": VECTOR, "x2": VECTOR}, {"y": VECTOR, "y3": VECTOR})


def two_by_two(x, x2):
    return {"y": x / 2 + 2, "y3": x2 / 2 + 3}


def either(x=None, x2=None):
    return {"y": x / 2 + 2} if x2 is None else {"y3": x2 / 2 + 3}


def square(size):
    return {"x": np.arange(1, size * size + 1, dtype=np.float32).reshape(1, size, size)}


def both(x, x2):
    return {"x": np.float32([x]), "x2": np.float32([x2])}


def costing(seconds, **options):
    """A rig whose every run takes `seconds`."""

    def model(x):
        rig.clock.advance(seconds)
        return {"y": x}

    rig = Rig(model, **options)
    return rig


@pytest.mark.parametrize("fetches", [["y3", "y"], []])
def test_01_a_spec_yields_its_name_sets(fetches):
    declared = {Signature(TWO_BY_TWO.inputs, fetches): BatchingOptions(max_batch_size=1)}
    rig = Rig(two_by_two, TWO_BY_TWO, signatures=declared)
    rig.serve(both(1, 2), both(3, 4))
    assert rig.model.sizes == [1, 1]


def test_02_differs_several_signatures_are_not_united():
    alone = BatchingOptions(max_batch_size=1)
    declared = {Signature(["x"], ["y"]): alone, Signature(["x2"], ["y3"]): alone}
    rig = Rig(two_by_two, signatures=declared)
    for _ in range(2):
        rig.submit(both(1, 2), ["y", "y3"])
    rig.drain()
    assert rig.model.sizes == [2]


def test_03_two_requests_fill_a_batch():
    rig = Rig(max_batch_size=4, batch_timeout_ms=HOUR_MS)
    first, second = rig.serve(floats(100, 42), floats(71.5, 18))
    assert (first.y, second.y) == ([52, 23], [37.75, 11])
    assert rig.model.sizes == [4]


def test_04_differs_padding_has_a_chosen_value_and_is_trimmed_off():
    rig = Rig(pad={"x": 0}, trim={"y": "x"})
    small, large = rig.serve(square(2), square(3))
    assert rig.model.fed()[0][0] == [[1, 2, 0], [3, 4, 0], [0, 0, 0]]
    assert small.y == [[[2.5, 3], [3.5, 4]]]
    assert large.y == (square(3)["x"] / 2 + 2).tolist()


def test_05_three_rows_are_split_at_two():
    rig = Rig(max_batch_size=2)
    (caller,) = rig.serve(floats(2, 4, 6))
    assert (caller.y, rig.model.sizes) == ([3, 4, 5], [2, 1])


def test_05_differs_a_large_request_is_never_refused_for_its_rows():
    rig = Rig(max_batch_size=3, max_queued_rows=3)
    assert rig.serve(floats(2, 4, 6, 8))[0].y == [3, 4, 5, 6]


def test_06_differs_a_shape_clash_with_a_piece_fails_nobody():
    rig = Rig(max_batch_size=2)
    split, other = rig.serve(floats([2], [4], [6]), floats([8, 10]))
    assert (split.y, other.y) == ([[3], [4], [5]], [[6, 7]])


def test_07_a_batch_size_of_one_never_waits_for_the_timeout():
    rig = Rig(max_batch_size=1, batch_timeout_ms=HOUR_MS)
    assert rig.serve(floats(100, 42))[0].y == [52, 23]
    assert rig.model.sizes == [1, 1]


def test_08_equal_requests_share_the_cost_equally():
    callers = costing(7, allowed_batch_sizes=[4], max_batch_size=4).serve(floats(1), floats(2))
    assert [caller.result.metadata.cost_seconds for caller in callers] == [3.5, 3.5]


def test_08_differs_cost_is_shared_by_input_not_by_head():
    callers = costing(8).serve(floats(1), floats(2, 3, 4))
    assert [caller.result.metadata.cost_seconds for caller in callers] == [2, 6]


def test_09_a_split_request_pays_for_a_whole_and_a_shared_batch():
    split, other = costing(7, max_batch_size=2).serve(floats(1, 2, 3), floats(4))
    assert split.result.metadata.cost_seconds == 10.5
    assert other.result.metadata.cost_seconds == 3.5


def test_09_differs_the_first_piece_does_not_top_up_an_open_batch():
    rig = Rig(max_batch_size=2)
    rig.serve(floats(4), floats(1, 2, 3))
    assert rig.model.fed() == [[4], [1, 2], [3]]


def test_10_differs_unequal_shapes_are_both_answered():
    rig = Rig()
    small, large = rig.serve(square(2), square(3))
    assert (small.result["y"].shape, large.result["y"].shape) == ((1, 2, 2), (1, 3, 3))


def test_11_with_a_timeout_of_zero_a_lone_request_runs():
    assert Rig(max_batch_size=4, batch_timeout_ms=0).serve(floats(100, 42))[0].y == [52, 23]


def test_12_an_undeclared_signature_runs_in_line():
    model = RecordingSession(either)
    declared = {Signature(["x"], ["y"]): BatchingOptions()}
    with BatchingSession(model, None, signatures=declared, scheduler=threadless()) as session:
        assert session.run({"x2": np.float32([100, 42])}, ["y3"])["y3"].tolist() == [53, 24]
    assert model.calls[0].thread is threading.current_thread()


def test_13_unequal_first_dimensions_fail_and_nothing_is_reported():
    rig = Rig(two_by_two)
    (caller,) = rig.serve({"x": np.float32([1, 2]), "x2": np.float32([1])})
    assert caller.error.code is Code.INVALID_ARGUMENT
    assert caller.error.message == "input 'x2' has 1 rows, expected 2 as in input 'x'"
    assert rig.observer.runs == rig.observer.drops == []


def test_14_an_allowed_size_is_not_padded():
    rig = Rig(max_batch_size=4, allowed_batch_sizes=[2, 4])
    rig.serve(floats(100, 42))
    assert rig.model.sizes == [2]


def test_15_other_sizes_are_padded_up():
    rig = Rig(max_batch_size=4, allowed_batch_sizes=[1, 3, 4])
    (caller,) = rig.serve(floats(100, 42))
    assert (caller.y, rig.model.fed()) == ([52, 23], [[100, 42, 100]])
    assert (rig.observer.runs[0].rows, rig.observer.runs[0].padding_rows) == (2, 1)


def test_16_allowed_sizes_must_rise():
    with pytest.raises(ValueError, match="rising"):
        BatchingOptions(max_batch_size=2, allowed_batch_sizes=[4, 2])


def test_17_allowed_sizes_must_end_at_the_maximum():
    with pytest.raises(ValueError, match="must end at max_batch_size, 4"):
        BatchingOptions(max_batch_size=4, allowed_batch_sizes=[2, 8])


def test_18_feed_and_fetch_order_do_not_matter():
    rig = Rig(two_by_two)
    first = rig.submit(both(2, 4), ["y", "y3"])
    second = rig.submit(dict(reversed(both(6, 8).items())), ["y3", "y"])
    rig.drain()
    assert rig.model.sizes == [2]
    assert [(name, x.item()) for name, x in first.result.items()] == [("y", 3), ("y3", 5)]
    assert [(name, x.item()) for name, x in second.result.items()] == [("y3", 7), ("y", 5)]


def test_19_two_signatures_queue_independently():
    options = BatchingOptions(max_batch_size=2, batch_timeout_ms=HOUR_MS)
    declared = {Signature(["x"], ["y"]): options, Signature(["x2"], ["y3"]): options}
    session = BatchingSession(
        RecordingSession(either), None, signatures=declared, scheduler=threadless()
    )
    lone = Caller(session, floats(2), ["y"])
    pair = [Caller(session, {"x2": np.float32([x])}, ["y3"]) for x in (2, 4)]
    drain(session.scheduler)
    assert [caller.result["y3"].item() for caller in pair] == [4, 5]
    assert not lone.done


def test_20_differs_an_expired_request_gets_deadline_exceeded_and_does_not_run():
    rig = Rig()
    expired, patient = rig.submit(floats(2), deadline=rig.clock() + 1), rig.submit(floats(4))
    rig.clock.advance(1)
    rig.drain()
    assert expired.error.code is Code.DEADLINE_EXCEEDED
    assert (patient.y, rig.model.fed()) == ([4], [[4]])


def test_20_closing_flushes_the_queue():
    rig = Rig(batch_timeout_ms=HOUR_MS)
    (caller,) = rig.serve(floats(2))
    assert not caller.done
    rig.session.close()
    assert caller.y == [3]


def test_21_thread_pool_options_reach_the_wrapped_session():
    model = RecordingSession()
    scheduler = Scheduler({"wide": PoolOptions(1, intra_op_threads=3)})
    with BatchingSession(model, scheduler=scheduler) as session:
        Caller(session, floats(2), pool="wide").wait()
    (call,) = model.calls
    assert (call.options.pool, call.options.intra_op_threads) == ("wide", 3)
    assert call.thread.name == "carpool-wide-0"


def test_22_a_subset_of_the_outputs_can_be_fetched():
    rig = Rig(two_by_two, TWO_BY_TWO)
    caller = rig.submit(both(2, 4), ["y3"])
    rig.drain()
    assert {name: x.item() for name, x in caller.result.items()} == {"y3": 5}
    assert rig.model.calls[0].fetches == ("y3",)
