"""Signatures, checks on arrival, limits, run options and metadata."""

import numpy as np
import pytest

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    CloseReason,
    Code,
    Drop,
    FunctionSession,
    QueuedSession,
    RunMetadata,
    RunOptions,
    RunReport,
    SessionClosed,
    SessionError,
    SessionSpec,
    Signature,
    TensorSpec,
)
from carpool_batching.core.dtypes import NUMPY_DTYPES
from carpool_batching.core.layout import TensorInfo
from carpool_batching.core.task import CallbackTask
from carpool_batching.scheduling.backlog import MAX_SIGNATURES
from support.clock import TICK, FakeClock
from support.sessions import Caller, RecordingSession, Rig, drain, floats, threadless

VECTOR = TensorSpec("float32", (None,))
SPEC = SessionSpec({"x": VECTOR}, {"y": VECTOR})


def echo(**feeds):
    return {"y": next(iter(feeds.values()))}


def named(number):
    return {f"x{number}": np.zeros(1)}


class TestSignatures:
    def test_a_declared_one_has_its_own_options(self):
        declared = {Signature(["x"], []): BatchingOptions(max_batch_size=2, batch_timeout_ms=0)}
        rig = Rig(echo, signatures=declared)
        rig.serve(*[floats(1)] * 3, *[named(1)] * 3)
        assert rig.model.sizes == [2, 1, 3]

    def test_a_bare_name_is_not_taken_for_its_letters(self):
        with pytest.raises(TypeError, match="two lists of names"):
            Signature("ids", ["y"])

    def test_the_undeclared_are_bounded_and_idle_ones_make_room(self):
        rig = Rig(echo)
        callers = [rig.submit(named(n)) for n in range(MAX_SIGNATURES + 1)]
        assert [caller.done for caller in callers] == [False] * MAX_SIGNATURES + [True]
        assert callers[-1].error.code is Code.UNAVAILABLE
        rig.step()
        assert rig.serve(named(MAX_SIGNATURES))[0].y == [0]
        assert all(caller.y == [0] for caller in callers[:-1])

    def test_the_undeclared_cannot_crowd_out_a_declared_one(self):
        rig = Rig(echo, signatures={Signature(["x"], []): BatchingOptions()})
        for number in range(2 * MAX_SIGNATURES):
            rig.submit(named(number))
        assert rig.serve(floats(5))[0].y == [5]

    def test_without_a_default_submit_runs_the_undeclared_alone(self):
        model = RecordingSession()
        session = BatchingSession(model, None, scheduler=threadless())
        callers = [Caller(session, floats(x)) for x in (2, 4)]
        drain(session.scheduler)
        assert ([caller.y for caller in callers], model.sizes) == ([[3], [4]], [1, 1])

    def test_the_warning_about_the_undeclared_comes_once_a_minute(self, caplog):
        clock = FakeClock()
        session = BatchingSession(RecordingSession(), None, scheduler=threadless(clock))
        counts = []
        for seconds in (0, 60 - TICK, TICK):
            clock.advance(seconds)
            session.run(floats(1))
            counts.append(caplog.text.count("['x'] -> [] is not declared"))
        assert counts == [1, 1, 2]


class TestInLine:
    def session(self, function, spec=None):
        return BatchingSession(FunctionSession(function, spec), None, scheduler=threadless())

    def test_it_takes_what_batching_would_refuse(self):
        assert self.session(echo).run({"x": 3})["y"] == 3

    def test_it_is_checked_against_the_spec(self):
        with pytest.raises(SessionError, match="has dtype float64, expected float32"):
            self.session(echo, SPEC).run({"x": [1.0]})

    def test_errors_have_a_code(self):
        with pytest.raises(SessionError, match="ZeroDivisionError") as raised:
            self.session(lambda x: 1 / 0).run(floats(1))
        assert raised.value.code is Code.INTERNAL

    def test_ctrl_c_stays_ctrl_c(self):
        def interrupted(x):
            raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            self.session(interrupted).run(floats(1))

    def test_an_expired_request_does_not_run(self):
        with pytest.raises(SessionError, match="deadline passed"):
            self.session(echo).run(floats(1), options=RunOptions(deadline=0))

    def test_it_is_refused_after_close(self):
        session = self.session(echo)
        session.close()
        with pytest.raises(SessionClosed):
            session.run(floats(1))

    def test_targets_are_refused_before_routing(self):
        with pytest.raises(SessionError) as raised:
            self.session(echo).run(floats(1), targets=["init"])
        assert raised.value.code is Code.PERMISSION_DENIED


class TestChecks:
    @pytest.mark.parametrize(
        ("feeds", "fetches", "message"),
        [
            ({}, None, "has no inputs"),
            ({"x": 1.0}, None, "'x' is a scalar"),
            ({"x": [[1], [1, 2]]}, None, "'x' is not a usable array"),
            (floats(1), ["y", "y"], "asked for twice"),
            (floats(1), "logits", "a list of names, such as ['logits']"),
        ],
    )
    def test_a_bad_request_is_answered_at_once(self, feeds, fetches, message):
        error = Rig().submit(feeds, fetches).error
        assert error.code is Code.INVALID_ARGUMENT
        assert message in error.message

    def test_targets_are_refused(self):
        error = Rig().submit(floats(1), targets=["init"]).error
        assert error.code is Code.PERMISSION_DENIED
        assert "does not support target nodes" in error.message

    def test_the_spec_is_checked_before_queueing(self):
        rig = Rig(spec=SPEC)
        assert "shape [1, 1], expected [?]" in rig.submit(floats([1])).error.message
        assert "unknown output 'z'" in rig.submit(floats(1), ["z"]).error.message

    def test_bad_text_fails_only_its_sender(self):
        text = TensorSpec("string", (None,))
        rig = Rig(echo, SessionSpec({"x": text}, {"y": text}))
        good, bad = rig.serve({"x": ["é".encode()]}, {"x": [b"\xff"]})
        assert (good.y, rig.model.sizes) == (["é"], [1])
        assert "not valid UTF-8" in bad.error.message

    def test_rows_that_cost_the_sender_nothing_are_bounded(self):
        error = Rig().submit({"x": np.zeros((2**39, 0), np.float32)}).error
        assert error.code is Code.RESOURCE_EXHAUSTED

    @pytest.mark.parametrize(
        ("outputs", "code", "message"),
        [
            ({"y": 1.0}, Code.FAILED_PRECONDITION, "'y' has shape [], but batching needs one row"),
            ({"y": [1, 2, 3]}, Code.FAILED_PRECONDITION, "each of the 2 input rows"),
            ({"z": [1, 2]}, Code.INTERNAL, "gave no output 'y'"),
            ({"y": [None, None]}, Code.INTERNAL, "gave a bad output"),
            (np.zeros(2), Code.INTERNAL, "returned ndarray, expected a dict"),
        ],
    )
    def test_bad_outputs_are_the_models_fault(self, outputs, code, message):
        with BatchingSession(FunctionSession(lambda x: outputs)) as session:
            error = Caller(session, floats(1, 2), ["y"]).wait().error
        assert error.code is code
        assert message in error.message

    @pytest.mark.parametrize(
        "options",
        [
            {"max_batch_size": 0},
            {"max_batch_bytes": 0},
            {"max_queued_rows": 0},
            {"max_queued_bytes": -1},
            {"batch_timeout_ms": -1},
            {"batch_timeout_ms": float("nan")},
            {"allowed_batch_sizes": [0, 256]},
        ],
    )
    def test_bad_options_are_named(self, options):
        with pytest.raises(ValueError, match=next(iter(options))):
            BatchingOptions(**options)


class TestWhoSharesABatch:
    def test_other_dtypes_and_shapes_do_not_cut_a_batch_short(self):
        rig = Rig(echo)
        others = [{"x": np.int32([7])}, floats([8, 9])]
        callers = rig.serve(floats(1), *others, floats(2), *others, floats(3))
        assert rig.model.fed() == [[1, 2, 3], [7, 7], [[8, 9], [8, 9]]]
        assert callers[1].result["y"].dtype == np.int32

    @pytest.mark.parametrize("dtype", NUMPY_DTYPES)
    def test_every_dtype_is_merged_and_split(self, dtype):
        values = {"string": ["a\0", "", "é"], "bytes": [b"\xff\0", b"", b"c"]}.get(dtype, [1, 0, 1])
        x = np.array(values, NUMPY_DTYPES[dtype])
        rig = Rig(echo, max_batch_size=4, allowed_batch_sizes=[4])
        first, second = rig.serve({"x": x[:1]}, {"x": x[1:]})
        assert (first.y + second.y, rig.model.sizes) == (x.tolist(), [4])
        assert second.result.layout == (TensorInfo("y", dtype, (2,)),)

    def test_an_empty_request_gets_what_the_model_makes_of_no_rows(self):
        rig = Rig(max_batch_size=4, allowed_batch_sizes=[4])
        empty, _ = rig.serve({"x": np.zeros((0, 2), np.float32)}, floats([1, 2]))
        assert (empty.result["y"].shape, rig.model.sizes) == ((0, 2), [0, 4])

    def test_empty_text_is_still_text(self):
        text = TensorSpec("string", (None,))
        (caller,) = Rig(echo, SessionSpec({"x": text}, {"y": text})).serve(
            {"x": np.array([], object)}
        )
        assert caller.result.layout == (TensorInfo("y", "string", (0,)),)

    def test_only_equal_parameters_share(self):
        rig = Rig()
        for x, parameters in enumerate([{"a": 1, "b": 2}, {"a": True, "b": 2}, {"b": 2, "a": 1}]):
            rig.submit(floats(x), parameters=parameters)
        rig.drain()
        assert rig.model.fed() == [[0, 2], [1]]
        assert rig.model.calls[1].options.parameters["a"] is True

    def test_a_request_that_overrides_a_weight_runs_alone(self):
        scale = TensorSpec("float32", (), optional=True)
        spec = SessionSpec({"x": VECTOR, "scale": scale}, {"y": VECTOR})
        rig = Rig(lambda x, scale=1: {"y": x * scale}, spec)
        scaled = [{**floats(1), "scale": np.float32(scale)} for scale in (2, 3)]
        callers = rig.serve(*scaled, floats(4), floats(5))
        assert [caller.y for caller in callers] == [[2], [3], [4], [5]]
        assert rig.model.fed() == [[1], [1], [4, 5]]

    def test_a_server_can_enqueue_unaligned_bytes_on_one_plan(self):
        rig = Rig(lambda x: {"y": x * x.flags.aligned}, SPEC, max_batch_size=2)
        rig.model.shares_memory = False
        plan = rig.session.prepare((TensorInfo("x", "float32", (1,)),))
        results = []
        for x in (1, 2, 3):
            message = b"\0" + np.float32(x).tobytes()
            rig.session.enqueue(CallbackTask(plan, [memoryview(message)[1:]], results.append))
        rig.drain()
        assert [result["y"].item() for result in results] == [1, 2, 3]


class TestLimits:
    def test_the_batch_limit_counts_rows_and_keeps_requests_whole(self):
        rig = Rig(max_batch_size=4)
        rig.serve(floats(1, 1, 1), floats(2, 2), floats(3, 3), floats(4))
        assert rig.model.sizes == [3, 4, 1]

    @pytest.mark.parametrize("limit", [{"max_queued_rows": 3}, {"max_queued_bytes": 12}])
    def test_a_full_queue_refuses_until_there_is_room(self, limit):
        rig = Rig(**limit)
        _, refused, fits = (rig.submit(feeds) for feeds in (floats(1, 2), floats(3, 4), floats(5)))
        assert (refused.error.code, rig.observer.drops) == (Code.UNAVAILABLE, [Drop.QUEUE_FULL])
        assert (fits.done, rig.session.queued_rows()) == (False, 3)
        rig.drain()
        assert rig.session.queued_rows() == 0
        assert rig.serve(floats(2), floats(4, 6))[1].y == [4, 5]

    def test_all_shapes_of_a_signature_share_its_limit(self):
        rig = Rig(max_queued_rows=2)
        assert [rig.submit(floats([0] * n)).done for n in (1, 2, 3)] == [False, False, True]

    def test_strings_count_by_their_length(self):
        rig = Rig(echo, max_queued_bytes=10)
        assert [rig.submit({"x": [b"12345"]}).done for _ in range(3)] == [False, False, True]

    def test_a_batchs_bytes_are_bounded(self):
        rig = Rig(max_batch_bytes=16)
        rig.serve(*[floats([1, 2])] * 3, floats([1] * 5), floats([1] * 5))
        assert rig.model.sizes == [2, 1, 1, 1]

    def test_rows_added_for_an_allowed_size_count_as_bytes(self):
        rig = Rig(max_batch_bytes=5 * 4, max_batch_size=8, allowed_batch_sizes=[2, 8])
        rig.serve(*[floats(1)] * 5)
        assert rig.model.sizes == [2, 2, 2]

    def test_a_batch_of_strings_is_bounded(self):
        rig = Rig(echo, max_batch_bytes=250)
        rows = [bytes([n]) * 100 for n in range(5)]
        callers = rig.serve({"x": rows}, *[{"x": rows[:1]}] * 3)
        assert (callers[0].y, max(rig.model.sizes)) == (rows, 2)


class TestOptionsAndMetadata:
    def test_a_batch_has_the_latest_deadline_and_the_highest_priority(self):
        rig = Rig()
        rig.submit(floats(1), deadline=2000, priority=3)
        rig.submit(floats(1), deadline=3000, priority=-1)
        rig.drain()
        options = rig.model.calls[0].options
        assert (options.deadline, options.priority, options.cancellation) == (3000, 3, None)

    def test_one_request_without_a_deadline_lifts_the_batchs(self):
        rig = Rig()
        rig.submit(floats(1), deadline=2000)
        rig.serve(floats(1))
        assert rig.model.calls[0].options.deadline is None

    def test_each_caller_and_the_observer_learn_how_it_went(self):
        def slow(x):
            rig.clock.advance(6)
            return {"y": x}

        rig = Rig(slow, max_batch_size=4, allowed_batch_sizes=[4])
        first = rig.submit(floats([1, 1]))
        rig.clock.advance(2)
        second = rig.submit(floats([2, 2], [3, 3]))
        rig.clock.advance(1)
        rig.drain()
        assert first.result.metadata == RunMetadata(3, 6, 2, 3, 1, 0, CloseReason.IDLE)
        assert second.result.metadata == RunMetadata(1, 6, 4, 3, 1, 0, CloseReason.IDLE)
        assert rig.observer.runs == [RunReport(3, 1, 6, 2, 6, CloseReason.IDLE, False, False)]

    def test_the_learned_curve_and_the_longest_run_can_be_read(self):
        inside = []

        def slow(x):
            rig.clock.advance(2)
            inside.append(rig.session.longest_run_seconds())
            return {"y": x}

        rig = Rig(slow, batch_timeout_ms=None)
        rig.serve(floats(1))
        rig.serve(floats(1))
        assert (inside, rig.session.longest_run_seconds()) == ([2, 2], 0)
        (point,) = rig.session.cost_curves()["['x'] -> []"]
        assert point.seconds == pytest.approx(2, rel=0.01)


def test_a_queued_session_runs_each_request_as_it_came():
    model = RecordingSession(lambda x: {"y": x.sum()})
    session = QueuedSession(model, BatchingOptions(max_batch_size=1), scheduler=threadless())
    callers = [Caller(session, feeds, targets=["log"]) for feeds in (floats(1, 2), {"x": 5})]
    drain(session.scheduler)
    assert [caller.y for caller in callers] == [3, 5]
    assert [call.targets for call in model.calls] == [("log",), ("log",)]
    assert callers[0].result.metadata.close_reason is CloseReason.UNBATCHED
