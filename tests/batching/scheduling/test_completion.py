"""Every request completes exactly once: when it expires, is cancelled, or meets a shutdown."""

import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    CancellationToken,
    CloseReason,
    Code,
    Drop,
    Observer,
    RunOptions,
    SessionClosed,
    SessionError,
)
from support.clock import TICK
from support.sessions import (
    PATIENCE,
    Caller,
    GatedSession,
    RecordingObserver,
    RecordingSession,
    Rig,
    floats,
)

AT_ONCE = BatchingOptions(batch_timeout_ms=0)
NEVER = BatchingOptions(batch_timeout_ms=float("inf"))


def test_a_batchs_callbacks_all_run_inside_the_schedulers_wrapper():
    rig, answered = Rig(), []

    @contextmanager
    def wrapper():
        answered.append(sum(caller.done for caller in callers))
        yield
        answered.append(sum(caller.done for caller in callers))

    rig.scheduler.around_callbacks = wrapper
    callers = [rig.submit(floats(n)) for n in range(3)]
    rig.drain()
    assert answered == [0, 3]


@pytest.mark.parametrize("when", ["entering", "leaving"])
def test_each_caller_is_answered_once_if_the_wrapper_raises(when, caplog):
    rig = Rig()

    @contextmanager
    def wrapper():
        if when == "leaving":
            yield
        raise MemoryError

    rig.scheduler.around_callbacks = wrapper
    callers = [rig.submit(floats(n)) for n in range(3)]
    rig.drain()
    rig.session.close()
    assert [len(caller.outcomes) for caller in callers] == [1, 1, 1]
    assert "around_callbacks raised" in caplog.text


class TestExpiry:
    @pytest.mark.parametrize(("waited", "runs"), [(1 - TICK, [1]), (1, [])])
    def test_a_request_runs_until_the_tick_of_its_deadline(self, waited, runs):
        rig = Rig()
        caller = rig.submit(floats(2), deadline=rig.clock() + 1)
        rig.clock.advance(waited)
        rig.drain()
        assert (len(caller.outcomes), rig.model.sizes) == (1, runs)

    def test_one_that_arrives_late_is_refused(self):
        rig = Rig()
        assert rig.submit(floats(2), deadline=rig.clock()).error.code is Code.DEADLINE_EXCEEDED
        assert rig.observer.drops == [Drop.EXPIRED]

    def test_each_expires_at_its_own_time(self):
        rig = Rig(batch_timeout_ms=10_000)
        callers = [rig.submit(floats(2), deadline=rig.clock() + left) for left in (2, 1, 3)]
        done = []
        for _ in range(3):
            rig.clock.advance(1)
            rig.drain()
            done.append([caller.done for caller in callers])
        assert done == [[False, True, False], [True, True, False], [True, True, True]]

    def test_a_sleeping_thread_wakes_for_a_deadline(self):
        with BatchingSession(RecordingSession(), NEVER) as session:
            caller = Caller(session, floats(2), deadline=time.monotonic() + 0.02)
            assert caller.wait().error.code is Code.DEADLINE_EXCEEDED

    def test_run_gives_up_at_its_deadline_while_the_model_is_busy(self):
        model, observer = GatedSession(), RecordingObserver()
        with BatchingSession(model, AT_ONCE, observer=observer) as session:
            Caller(session, floats(2))
            model.next_run()
            with pytest.raises(SessionError, match="deadline passed"):
                session.run(floats(4), options=RunOptions(deadline=time.monotonic() + 0.02))
            model.open()
        assert (model.fed(), observer.drops) == ([[2]], [Drop.EXPIRED])

    @pytest.mark.parametrize("deadline", [1e18, float("inf")])
    def test_run_takes_a_deadline_too_far_off_to_sleep_for(self, deadline):
        with BatchingSession(RecordingSession()) as session:
            assert session.run(floats(2), options=RunOptions(deadline=deadline))["y"] == 3


class TestCancellation:
    def test_a_waiting_request_is_answered_at_once_and_never_runs(self):
        rig = Rig()
        callers = [rig.submit(floats(x)) for x in (1, 2, 3)]
        callers[1].token.cancel()
        callers[1].token.cancel()
        assert (callers[1].error.code, rig.session.queued_rows()) == (Code.CANCELLED, 2)
        rig.drain()
        assert (rig.model.fed(), rig.observer.drops) == ([[1, 3]], [Drop.CANCELLED])

    def test_one_token_cancels_many_requests_and_later_ones(self):
        rig, token = Rig(), CancellationToken()
        callers = [rig.submit(floats(x), cancellation=token) for x in (1, 2)]
        token.cancel()
        callers.append(rig.submit(floats(3), cancellation=token))
        assert [caller.error.code for caller in callers] == [Code.CANCELLED] * 3
        assert not rig.step()

    def test_cancelling_after_the_answer_changes_nothing(self):
        (caller,) = Rig().serve(floats(2))
        caller.token.cancel()
        assert caller.y == [3]

    def test_a_request_that_runs_alone_can_tell_the_model(self):
        model = GatedSession()
        with BatchingSession(model, AT_ONCE) as session:
            caller = Caller(session, floats(2))
            token = model.next_run().call.options.cancellation
            assert not token.cancelled
            caller.token.cancel()
            assert (token.cancelled, caller.done) == (True, False)
            model.open()
        assert caller.y == [3]

    def test_a_callback_that_raises_does_not_keep_the_others_from_hearing(self):
        rig, token = Rig(), CancellationToken()
        token.on_cancel(lambda: 1 / 0)
        caller = rig.submit(floats(1), cancellation=token)
        token.cancel()
        assert caller.error.code is Code.CANCELLED

    def test_a_forgotten_callback_is_not_called(self):
        token, heard = CancellationToken(), ["kept"]
        token.on_cancel(heard.clear)
        token.forget(heard.clear)
        token.cancel()
        assert heard == ["kept"]


class TestShutdown:
    def test_close_runs_what_waits_and_then_closes_the_model(self):
        model = RecordingSession()
        with BatchingSession(model, NEVER) as session:
            callers = [Caller(session, floats(x)) for x in (2, 4)]
        assert [caller.y for caller in callers] == [[3], [4]]
        assert callers[0].result.metadata.close_reason is CloseReason.DRAIN
        assert model.closed

    @pytest.mark.parametrize("rows", [1, 9])
    def test_a_closed_session_refuses_and_closes_again_harmlessly(self, rows):
        rig = Rig(max_batch_size=2)
        rig.session.close()
        assert isinstance(rig.submit(floats(*range(rows))).error, SessionClosed)
        rig.session.close()

    def test_close_waits_for_the_run_in_progress(self):
        model = GatedSession()
        session = BatchingSession(model, AT_ONCE)
        running = Caller(session, floats(2))
        model.next_run()
        with ThreadPoolExecutor(2) as others:
            closings = [others.submit(session.close) for _ in range(2)]
            with pytest.raises(TimeoutError):
                closings[0].result(0.02)
            model.open()
            for closing in closings:
                closing.result(PATIENCE)
        assert running.y == [3]

    def test_abort_fails_what_waits_and_lets_the_run_end(self):
        model = GatedSession()
        with BatchingSession(model, AT_ONCE) as session:
            running = Caller(session, floats(2))
            model.next_run()
            waiting = Caller(session, floats(4))
            session.abort()
            assert waiting.error.code is Code.UNAVAILABLE
            assert isinstance(Caller(session, floats(6)).error, SessionClosed)
            model.open()
        assert (running.y, model.sizes) == ([3], [1])

    def test_close_from_a_callback_is_an_error_and_not_a_hang(self, caplog):
        with BatchingSession(RecordingSession()) as session:
            session.submit(floats(2), on_done=lambda _: session.close())
        assert "close waits for the session's callbacks" in caplog.text

    def test_close_does_the_work_itself_if_no_thread_can_start(self, monkeypatch, caplog):
        def refuse(_):
            raise RuntimeError("can't start new thread")

        monkeypatch.setattr(threading.Thread, "start", refuse)
        with BatchingSession(RecordingSession()) as session:
            caller = Caller(session, floats(2))
        assert caller.y == [3]
        assert "could not start a thread" in caplog.text


class TestFaultyListeners:
    @pytest.mark.parametrize("callback", [lambda _: 1 / 0, sys.exit])
    def test_a_callback_that_raises_hurts_no_batch_mate(self, callback):
        options = BatchingOptions(max_batch_size=2, batch_timeout_ms=float("inf"))
        with BatchingSession(RecordingSession(), options) as session:
            session.submit(floats(2), on_done=callback)
            assert Caller(session, floats(4)).wait().y == [4]
            assert session.scheduler.dead_threads() == []

    def test_a_callback_may_submit_again(self):
        rig, later = Rig(), []
        rig.session.submit(floats(2), on_done=lambda out: later.append(rig.submit({"x": out["y"]})))
        rig.drain()
        assert later[0].y == [3.5]

    def test_an_observer_that_raises_hurts_nobody(self, caplog):
        class Faulty(Observer):
            def on_run(self, report):
                raise KeyError

            def on_drop(self, reason):
                raise KeyError

        with BatchingSession(RecordingSession(), NEVER, observer=Faulty()) as session:
            refused = Caller(session, floats(0), deadline=0)
            cancelled, served = Caller(session, floats(1)), Caller(session, floats(2))
            cancelled.token.cancel()
        assert refused.error.code is Code.DEADLINE_EXCEEDED
        assert (cancelled.error.code, served.y) == (Code.CANCELLED, [3])
        assert caplog.text.count("The observer raised") == 3
