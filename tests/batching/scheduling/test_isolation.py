"""A request that makes the model fail hurts nobody else."""

import random
import sys
import traceback

import pytest

from carpool_batching import (
    BatchingSession,
    Code,
    Drop,
    InvalidInput,
    SessionError,
    SessionSpec,
    TensorSpec,
)
from carpool_batching.scheduling import runner
from support.sessions import Caller, RecordingSession, Rig, floats


def hates_negatives(x):
    if (x < 0).any():
        raise ValueError(f"cannot take {x.tolist()}")
    return {"y": x}


@pytest.mark.parametrize("timeout", [0, None], ids=["fixed", "learned"])
def test_one_bad_request_in_fifty_hurts_no_good_one(timeout):
    bad = set(random.Random(0).sample(range(1, 1001), 20))
    values = [-x if x in bad else x for x in range(1, 1001)]
    rig = Rig(hates_negatives, max_batch_size=32, batch_timeout_ms=timeout)
    for x, caller in zip(values, rig.serve(*map(floats, values)), strict=True):
        if x > 0:
            assert caller.y == [x]
        else:
            assert caller.error.message == f"the model raised ValueError: cannot take [{x}.0]"
    assert len(rig.model.calls) < 250


@pytest.mark.parametrize("guilty", [0, 21, 63])
def test_one_guilty_request_costs_two_runs_for_each_halving(guilty):
    rig = Rig(hates_negatives)
    callers = rig.serve(*[floats(-1 if x == guilty else x) for x in range(64)])
    assert [report.rerun for report in rig.observer.runs] == [False] + [True] * 12
    assert sum(report.failed for report in rig.observer.runs) == 7
    assert callers[guilty ^ 1].result.metadata.reruns == 6


def test_when_everything_fails_the_extra_work_is_bounded_and_batching_comes_back():
    rig = Rig(hates_negatives, max_batch_size=64)
    callers = rig.serve(*[floats(-x) for x in range(1, 641)])
    assert all(f"[-{x}.0]" in caller.error.message for x, caller in enumerate(callers, 1))
    assert len(rig.model.calls) <= 640 + 10
    rig.serve(*[floats(1)] * 64)
    assert rig.model.sizes[-2:] == [1, 63]


def test_requests_given_up_on_are_not_run_again():
    def fails_slowly(x):
        if len(x) == 6:
            cancelled.token.cancel()
            rig.clock.advance(1)
        return hates_negatives(x)

    rig = Rig(fails_slowly)
    cancelled, expired = rig.submit(floats(1)), rig.submit(floats(2), deadline=rig.clock() + 1)
    rig.serve(*map(floats, [3, 4, 5, -6]))
    assert (cancelled.error.code, expired.error.code) == (Code.CANCELLED, Code.DEADLINE_EXCEEDED)
    assert (rig.model.fed()[1], rig.observer.drops) == ([3], [Drop.CANCELLED, Drop.EXPIRED])


VECTOR = TensorSpec("float32", (None,))


@pytest.mark.parametrize(
    "settings",
    [{"rerun_failed": False}, {"spec": SessionSpec({"x": VECTOR}, {"y": VECTOR}, stateful=True)}],
)
def test_without_rerunning_a_batch_fails_whole_and_only_the_log_has_the_text(settings, caplog):
    def blames(x):
        raise InvalidInput("secret")

    rig = Rig(blames, **settings)
    for caller in rig.serve(floats(1), floats(2)):
        assert caller.error.code is Code.INTERNAL
        assert "secret" not in "".join(traceback.format_exception(caller.error))
    assert (rig.model.sizes, "secret" in caplog.text) == ([2], True)
    assert rig.serve(floats(1))[0].error.message == "secret"


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize(
    "error", [Unprintable(), MemoryError(), SystemExit(3), KeyboardInterrupt(), StopIteration()]
)
def test_no_error_of_the_model_ends_a_pool_thread(error):
    def model(x):
        if x[0] < 0:
            raise error
        return {"y": x}

    with BatchingSession(RecordingSession(model)) as session:
        told = Caller(session, floats(-1)).wait().error
        assert (told.code, told.__cause__) == (Code.INTERNAL, error)
        assert type(error).__name__ in told.message
        assert session.run(floats(1))["y"] == 1
        assert session.scheduler.dead_threads() == []


def test_running_out_of_memory_outside_the_model_still_answers_everyone(monkeypatch):
    def no_memory(*_):
        raise MemoryError

    rig = Rig()
    with monkeypatch.context() as patched:
        patched.setattr(runner, "Result", no_memory)
        assert all("MemoryError" in each.error.message for each in rig.serve(floats(1), floats(2)))
    assert rig.serve(floats(2))[0].y == [3]


def test_logging_an_error_shows_the_line_that_raised_it_once():
    error = SessionError(Code.UNAVAILABLE, "again")

    def model(x):
        raise error

    rig = Rig(model)
    callers = rig.serve(floats(1), floats(2))
    assert callers[1].error.code is Code.UNAVAILABLE
    assert "".join(traceback.format_exception(error)).count(", in model\n") == 1


def test_an_error_that_the_caller_is_handling_keeps_its_traceback():
    rig = Rig(hates_negatives)
    try:
        raise KeyError
    except KeyError:
        rig.serve(floats(-1), {})
        assert sys.exception().__traceback__ is not None
