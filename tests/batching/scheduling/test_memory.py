"""Who may write to which memory, and when it is let go."""

import weakref

import numpy as np
import pytest

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    CancellationToken,
    FunctionSession,
    MapSession,
    QueuedSession,
    Replicas,
    RunOptions,
    SessionError,
)
from support.sessions import Caller, Rig, drain, floats, half_plus_two, threadless

PAIRS = BatchingOptions(max_batch_size=2, batch_timeout_ms=0)
WRAPPERS = {
    "batching": lambda model, **how: BatchingSession(model, PAIRS, **how),
    "in line": lambda model, **how: BatchingSession(model, None, **how),
    "queued": QueuedSession,
    "map": MapSession,
    "replicas": lambda model, **how: BatchingSession(Replicas([model]), PAIRS, **how),
}


@pytest.fixture(params=WRAPPERS)
def wrap(request):
    return WRAPPERS[request.param]


@pytest.mark.parametrize("rows", [1, 5])
def test_a_model_that_writes_to_its_feeds_leaves_the_callers_alone(wrap, rows):
    def in_place(x):
        x += 1
        return {"y": x}

    x = np.zeros((rows, 2))
    with wrap(FunctionSession(in_place)) as session:
        assert (session.run({"x": x})["y"] == 1).all()
    assert not x.any()


@pytest.mark.parametrize("rows", [1, 5])
def test_a_model_that_reuses_its_output_buffer_does_not_change_earlier_answers(wrap, rows):
    scratch = np.zeros(16)

    def reusing(x):
        scratch[: x.size] = x.ravel()
        return {"y": scratch[: x.size].reshape(x.shape)}

    requests = [np.arange(2.0 * rows).reshape(rows, 2) + start for start in (100, 200)]
    with wrap(FunctionSession(reusing)) as session:
        results = [session.run({"x": x}) for x in requests]
    assert [result["y"].tolist() for result in results] == [x.tolist() for x in requests]


def test_a_rerun_gets_the_feeds_as_they_came():
    def spoils(x):
        x *= 2
        assert (x > 0).all()
        return {"y": x}

    assert Rig(spoils).serve(floats(1), floats(-1))[0].y == [2]


def test_a_caller_that_writes_to_its_answer_leaves_the_others_alone():
    first, second = Rig().serve(floats(2), floats(4))
    first.result["y"][:] = 0
    assert second.y == [4]


def test_a_session_that_shares_no_memory_is_spared_the_copies():
    rig, feeds = Rig(lambda x: {"y": x}), floats(1, 2)
    rig.model.shares_memory = False
    assert np.shares_memory(rig.serve(feeds)[0].result["y"], feeds["x"])


@pytest.mark.usefixtures("no_collector")
class TestNothingWaitsForTheCollector:
    @pytest.mark.parametrize("fails", [False, True])
    @pytest.mark.parametrize("rows", [1, 5])
    def test_after_run(self, wrap, rows, fails):
        arrays, token = [], CancellationToken()

        def model(x):
            arrays.append(weakref.ref(x))
            try:
                return {"y": x[99] if fails else x}
            except IndexError as error:
                raise ExceptionGroup("wrapped", [error]) from None

        x = np.zeros((rows, 2))
        arrays.append(weakref.ref(x))
        with wrap(FunctionSession(model)) as session:
            try:
                session.run({"x": x}, options=RunOptions(cancellation=token))
                failed = False
            except SessionError:
                failed = True
        del x
        assert failed == fails
        assert [array() for array in arrays] == [None] * len(arrays)

    @pytest.mark.parametrize("fate", ["invalid", "refused", "cancelled", "aborted", "failed"])
    def test_a_kept_error_holds_no_feeds(self, wrap, fate):
        session = wrap(FunctionSession(lambda x: 1 / 0), scheduler=threadless())
        x = np.zeros((5, 2))
        array = weakref.ref(x)
        fetches = ["y", "y"] if fate == "invalid" else None
        caller = Caller(session, {"x": x}, fetches, deadline=0 if fate == "refused" else None)
        if fate == "cancelled":
            caller.token.cancel()
        if fate == "aborted":
            session.abort()
        drain(session.scheduler)
        del x, caller.token
        assert (isinstance(caller.error, SessionError), array()) == (True, None)

    def test_a_closed_session_lets_go_of_its_model(self, wrap):
        model = FunctionSession(half_plus_two)
        with wrap(model) as session:
            kept = Caller(session, floats(2))
        scheduler, gone = session.scheduler, weakref.ref(model)
        del model, session
        assert (gone(), kept.y, scheduler.dead_threads()) == (None, [3], [])
