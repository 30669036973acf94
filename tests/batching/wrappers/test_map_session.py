"""A model that takes one row at a time."""

import numpy as np
import pytest

from carpool_batching import (
    Code,
    Drop,
    InvalidInput,
    MapSession,
    PoolOptions,
    Scheduler,
    SessionSpec,
    TensorSpec,
)
from support.sessions import (
    Caller,
    GatedSession,
    RecordingObserver,
    RecordingSession,
    drain,
    floats,
    threadless,
)


def spec_of(x, y, **more):
    inputs = {"x": TensorSpec("float32", x), **more}
    return SessionSpec(inputs, {"y": TensorSpec("float32", y)})


def mapped(model, feeds, **settings):
    session = MapSession(model, scheduler=threadless(), **settings)
    caller = Caller(session, feeds)
    drain(session.scheduler)
    return caller


def concurrent(model, rows, **settings):
    scheduler = Scheduler({"default": PoolOptions(rows)})
    return MapSession(model, scheduler=scheduler, instances=rows, **settings)


def held_rows(model, count):
    """Waits for `count` rows to be inside the model, and returns them by their value."""
    runs = [model.next_run() for _ in range(count)]
    return {run.call.feeds["x"].item(): run for run in runs}


def wait_for_others_to_end(session, still_running):
    while session.scheduler.usage()["default"].busy_threads > still_running:
        pass


class TestShapes:
    @pytest.mark.parametrize(
        ("spec", "row"),
        [
            pytest.param(spec_of((1, 2), (1, 2)), [[2, 4]], id="a fixed batch of 1"),
            pytest.param(spec_of((None, 2), (None, 2)), [[2, 4]], id="a free batch"),
            pytest.param(spec_of((2,), (2,)), [2, 4], id="no batch"),
            pytest.param(None, [2, 4], id="no spec"),
        ],
    )
    def test_rows_are_stacked_in_order(self, spec, row):
        model = RecordingSession(spec=spec)
        assert mapped(model, floats([2, 4], [6, 8], [10, 12])).y == [[3, 4], [5, 6], [7, 8]]
        assert model.fed()[0] == row

    def test_a_decoder_gets_one_string_at_a_time(self):
        spec = SessionSpec({"file": TensorSpec("bytes", ())}, {"y": TensorSpec("uint8", (2,))})
        model = RecordingSession(lambda file: {"y": np.frombuffer(file.item(), np.uint8)}, spec)
        assert mapped(model, {"file": [b"\1\0", b"\2\3"]}).y == [[1, 0], [2, 3]]

    def test_its_spec_has_free_rows_and_keeps_the_bounds(self):
        x = TensorSpec("float32", (1, "n"), max_shape=(1, 8))
        session = MapSession(RecordingSession(spec=SessionSpec({"x": x}, {"y": x})))
        assert session.spec.inputs["x"] == TensorSpec("float32", (None, "n"), max_shape=(None, 8))
        assert "at most 8" in Caller(session, floats([0] * 9)).error.message

    @pytest.mark.parametrize("spec", [None, spec_of((), (3,), w=TensorSpec("float32", (3,)))])
    def test_every_row_gets_the_whole_of_a_shared_input(self, spec):
        def scales_in_place(x, w):
            w *= x
            return {"y": w}

        feeds = {**floats(2, 3), "w": np.float32([1, 2, 3])}
        caller = mapped(RecordingSession(scales_in_place, spec), feeds, shared_inputs=["w"])
        assert caller.y == [[2, 4, 6], [3, 6, 9]]

    @pytest.mark.parametrize(
        ("function", "described"),
        [
            (lambda x: {"y": np.zeros(int(x), np.int8)}, "row 2 gave 'y' int8[2] but row 0"),
            (lambda x: {"y": x if x < 2 else x.astype(np.int8)}, "row 2 gave 'y' int8[] but"),
        ],
    )
    def test_rows_must_agree_on_dtypes_and_shapes(self, function, described):
        error = mapped(RecordingSession(function), floats(1, 1, 2)).error
        assert error.code is Code.FAILED_PRECONDITION
        assert described in error.message

    def test_an_output_that_declares_one_row_must_have_one(self):
        model = RecordingSession(lambda x: {"y": x.repeat(2)}, spec_of((1,), (None,)))
        assert "expected one row" in mapped(model, floats(1, 2)).error.message

    @pytest.mark.parametrize(
        ("feeds", "message"),
        [(floats(), "no rows"), ({"x": 1}, "a scalar"), ({"x": [1], "z": [1, 2]}, "has 2 rows")],
    )
    def test_a_request_without_common_rows_is_refused(self, feeds, message):
        assert message in mapped(RecordingSession(), feeds).error.message

    @pytest.mark.parametrize(
        ("settings", "message"),
        [
            ({"shared_inputs": ["w"]}, "cannot share 'w'; the inputs are x"),
            ({"shared_inputs": ["x"]}, "no input to map over"),
            ({"max_rows_in_flight": 0}, "at least 1"),
        ],
    )
    def test_bad_settings_are_refused(self, settings, message):
        with pytest.raises(ValueError, match=message):
            MapSession(RecordingSession(spec=spec_of((), ())), **settings)


class TestConcurrency:
    def test_rows_run_at_once_and_may_end_in_any_order(self):
        model = GatedSession()
        with concurrent(model, 3) as session:
            caller = Caller(session, floats(2, 4, 6))
            rows = held_rows(model, 3)
            for still_running, x in [(2, 6), (1, 4), (0, 2)]:
                rows[x].release()
                wait_for_others_to_end(session, still_running)
        assert caller.y == [3, 4, 5]

    @pytest.mark.parametrize(("settings", "bound"), [({"max_rows_in_flight": 3}, 3), ({}, 2)])
    def test_rows_in_flight_are_bounded(self, settings, bound):
        session = MapSession(RecordingSession(), scheduler=threadless(), **settings)
        caller, queued = Caller(session, floats(*range(10))), []
        while not caller.done:
            queued.append(session.queued_rows())
            session.scheduler.step()
        assert queued == [min(bound, left) for left in range(10, 0, -1)]

    def test_each_row_has_the_requests_options(self):
        model = RecordingSession()
        session = MapSession(model, scheduler=threadless())
        Caller(session, floats(1, 2), deadline=9999, priority=2, parameters={"k": 1})
        session.close()
        seen = [(c.options.deadline, c.options.priority, c.options.parameters) for c in model.calls]
        assert seen == [(9999, 2, {"k": 1})] * 2


class TestFailures:
    def test_cancelling_the_request_cancels_every_row(self):
        model, observer = GatedSession(), RecordingObserver()
        with concurrent(model, 2, observer=observer) as session:
            caller = Caller(session, floats(*range(10)))
            tokens = [run.call.options.cancellation for run in held_rows(model, 2).values()]
            assert tokens[0] is not tokens[1]
            caller.token.cancel()
            assert ([token.cancelled for token in tokens], caller.done) == ([True, True], False)
            model.open()
        assert (caller.error.code, len(model.calls)) == (Code.CANCELLED, 2)
        assert observer.drops == [Drop.CANCELLED]

    def test_the_first_error_comes_once_with_its_row_after_the_last_row_has_ended(self):
        def fails(x):
            raise InvalidInput(f"no {x}")

        model, observer = GatedSession(fails), RecordingObserver()
        with concurrent(model, 2, observer=observer) as session:
            caller = Caller(session, floats(*range(10)))
            rows = held_rows(model, 2)
            rows[1].release()
            while session.queued_rows() and len(model.calls) == 2:
                pass
            assert (rows[0].call.options.cancellation.cancelled, caller.done) == (False, False)
            model.open()
        assert (caller.error.code, caller.error.message) == (Code.INVALID_ARGUMENT, "row 1: no 1.0")
        assert observer.drops == []

    def test_rows_after_a_failure_do_not_start(self):
        model = RecordingSession(lambda x: {"y": np.float64(1 / x.item())})
        error = mapped(model, floats(1, 0, 2, 3, 4), max_rows_in_flight=4).error
        assert error.message.startswith("row 1: the model raised ZeroDivisionError")
        assert (model.fed(), type(error.__cause__)) == ([1, 0], ZeroDivisionError)

    def test_one_requests_failure_leaves_another_alone(self):
        model = RecordingSession(lambda x: {"y": np.float64(1 / x.item())})
        session = MapSession(model, scheduler=threadless())
        bad, good = Caller(session, floats(0, 1)), Caller(session, floats(1, 2, 4))
        session.close()
        assert (bad.error.code, good.y) == (Code.INTERNAL, [1, 0.5, 0.25])
