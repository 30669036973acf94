"""Named pools, instances, and how sessions share them."""

import threading
import time

import pytest

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    Instances,
    InvalidInput,
    PoolOptions,
    QueuedSession,
    Scheduler,
)
from carpool_batching.scheduling.pool import LONG_RUN_SECONDS, PoolUsage
from support.clock import FakeClock
from support.sessions import (
    PATIENCE,
    Caller,
    GatedSession,
    RecordingSession,
    drain,
    floats,
    threadless,
)


def pools(**threads):
    return Scheduler({name: PoolOptions(count) for name, count in threads.items()})


class TestNames:
    def test_a_session_picks_its_pool_and_a_request_can_pick_another(self):
        model = RecordingSession()
        with BatchingSession(model, scheduler=pools(a=1, b=1), pool="a") as session:
            for pool in (None, "b", "default"):
                Caller(session, floats(1), pool=pool).wait()
        names = [call.thread.name for call in model.calls]
        assert names == ["carpool-a-0", "carpool-b-0", "carpool-default-0"]

    def test_requests_for_different_pools_do_not_share_a_batch(self):
        model, scheduler = RecordingSession(), pools(default=0, other=0)
        session = BatchingSession(model, BatchingOptions(batch_timeout_ms=0), scheduler=scheduler)
        for x, pool in enumerate(["other", None, "other"]):
            Caller(session, floats(x), pool=pool)
        drain(scheduler)
        assert model.fed() == [[1]]
        drain(scheduler, "other")
        assert model.fed() == [[1], [0, 2]]

    def test_an_unknown_pool_is_named(self):
        with pytest.raises(InvalidInput, match="unknown pool 'b'; declared are default, a"):
            QueuedSession(RecordingSession(), scheduler=pools(a=1), pool="b")
        caller = Caller(QueuedSession(RecordingSession()), floats(1), pool="b")
        assert "unknown pool 'b'" in caller.error.message

    def test_a_stuck_pool_does_not_hold_up_another(self):
        scheduler, stuck = pools(a=1, b=1), GatedSession()
        with (
            QueuedSession(stuck, scheduler=scheduler, pool="a") as slow,
            QueuedSession(RecordingSession(), scheduler=scheduler, pool="b") as quick,
        ):
            Caller(slow, floats(1))
            stuck.next_run()
            assert Caller(quick, floats(2)).wait().y == [3]
            stuck.open()


class TestThreads:
    def test_they_are_shared_end_with_the_last_user_and_start_again(self):
        scheduler, models = pools(default=1), [RecordingSession() for _ in range(3)]
        first, second, third = (QueuedSession(model, scheduler=scheduler) for model in models)
        first.run(floats(1))
        second.run(floats(1))
        thread = models[0].calls[0].thread
        assert models[1].calls[0].thread is thread
        first.close()
        assert thread.is_alive()
        second.close()
        assert not thread.is_alive()
        with third:
            assert third.run(floats(2))["y"] == 3

    def test_none_start_until_there_is_work(self):
        before = set(threading.enumerate())
        with BatchingSession(RecordingSession()):
            assert set(threading.enumerate()) <= before

    @pytest.mark.parametrize(("threads", "instances"), [(4, 2), (2, 4)])
    def test_a_run_needs_a_thread_and_an_instance(self, threads, instances):
        model, scheduler = GatedSession(), pools(default=threads)
        with QueuedSession(model, scheduler=scheduler, instances=instances) as session:
            callers = [Caller(session, floats(2 * x)) for x in range(5)]
            first, _ = model.next_run(), model.next_run()
            assert (session.queued_rows(), scheduler.usage()["default"].busy_threads) == (3, 2)
            first.release()
            model.next_run()
            assert (session.queued_rows(), scheduler.usage()["default"].busy_threads) == (2, 2)
            model.open()
        assert [caller.y for caller in callers] == [[2], [3], [4], [5], [6]]

    def test_sessions_of_one_model_share_its_instances(self):
        scheduler, instances, stepped = threadless(), Instances(1), []

        def steps_meanwhile(x):
            stepped.append(scheduler.step())
            return {"y": x}

        for _ in range(2):
            model = RecordingSession(steps_meanwhile)
            Caller(QueuedSession(model, scheduler=scheduler, instances=instances), floats(1))
        drain(scheduler)
        assert stepped == [False, False]

    def test_a_busy_pool_does_not_keep_the_instance_from_another(self):
        model = GatedSession()
        with QueuedSession(model, scheduler=pools(default=1, other=1)) as session:
            for _ in range(50):
                Caller(session, floats(0))
            model.next_run()
            Caller(session, floats(1), pool="other")
            model.open()
        assert model.fed().index([1]) == 1

    def test_the_pools_threads_go_on_after_a_step_from_outside(self):
        model, scheduler = GatedSession(), Scheduler({"default": PoolOptions(1)}, clock=FakeClock())
        with QueuedSession(model, scheduler=scheduler) as session:
            wake, scheduler.wake = scheduler.wake, lambda: None
            Caller(session, floats(0))
            scheduler.wake = wake
            stepper = threading.Thread(target=scheduler.step)
            stepper.start()
            model.next_run()
            second = Caller(session, floats(2))
            model.open()
            assert second.wait().y == [3]
            stepper.join(PATIENCE)


class TestFairness:
    @pytest.fixture
    def scheduler(self):
        return threadless()

    def user(self, scheduler, seconds, requests):
        def costly(x):
            scheduler.clock.advance(seconds)
            return {"y": x}

        model = RecordingSession(costly)
        session = QueuedSession(model, scheduler=scheduler)
        for _ in range(requests):
            Caller(session, floats(1))
        return model, session

    def test_a_pool_is_shared_by_compute_time_not_by_runs(self, scheduler):
        heavy, _ = self.user(scheduler, 16, requests=100)
        light, _ = self.user(scheduler, 1, requests=100)
        for _ in range(4 * 17):
            scheduler.step()
        assert (len(heavy.calls), len(light.calls)) == (4, 64)

    def test_a_light_caller_waits_for_one_heavy_run_at_most(self, scheduler):
        self.user(scheduler, 16, requests=100)
        _, light = self.user(scheduler, 1, requests=0)
        for _ in range(10):
            scheduler.step()
            caller = Caller(light, floats(1))
            scheduler.step()
            assert caller.done

    def test_time_spent_idle_earns_no_credit(self, scheduler):
        busy, _ = self.user(scheduler, 1, requests=100)
        for _ in range(50):
            scheduler.step()
        self.user(scheduler, 1, requests=100)
        for _ in range(20):
            scheduler.step()
        assert len(busy.calls) - 50 in (9, 10)

    def test_usage_adds_up_the_time_in_runs(self, scheduler):
        self.user(scheduler, 2, requests=3)
        drain(scheduler)
        assert scheduler.usage() == {"default": PoolUsage(0, 0, 6)}


class TestSizing:
    @pytest.mark.parametrize("cpus", [2, 3, 4, 5, 7, 8, 11, 64])
    def test_defaults_never_oversubscribe(self, cpus):
        options = PoolOptions.fitting(cpus=cpus)
        assert options.threads >= 2
        assert cpus - 4 < options.threads * options.intra_op_threads <= cpus

    def test_what_is_given_is_kept(self):
        assert PoolOptions.fitting(cpus=1) == PoolOptions(2, 1)
        assert PoolOptions.fitting(threads=2, cpus=16) == PoolOptions(2, 8)
        assert PoolOptions.fitting(intra_op_threads=2, cpus=16) == PoolOptions(8, 2)

    def test_counts_that_are_too_low_are_refused(self):
        with pytest.raises(ValueError, match="too low"):
            PoolOptions(-1)
        with pytest.raises(ValueError, match="instances is 0"):
            QueuedSession(RecordingSession(), instances=0)


class TestLongRuns:
    @pytest.fixture
    def clock(self):
        return FakeClock()

    @pytest.fixture
    def scheduler(self, clock):
        return Scheduler({"default": PoolOptions(2)}, clock=clock)

    def test_hung_models_do_not_keep_the_pool_from_another(self, scheduler, clock):
        models = [GatedSession() for _ in range(4)]
        hung = [QueuedSession(model, scheduler=scheduler) for model in models]
        with QueuedSession(RecordingSession(), scheduler=scheduler) as healthy:
            for pair in (slice(0, 2), slice(2, 4)):
                for model, session in zip(models[pair], hung[pair], strict=True):
                    Caller(session, floats(1))
                    model.next_run()
                caller = Caller(healthy, floats(2))
                clock.advance(LONG_RUN_SECONDS)
                assert caller.wait().y == [3]
            assert len(scheduler.pool("default").threads) == 5
            for model, session in zip(models, hung, strict=True):
                model.open()
                session.close()
            deadline = time.monotonic() + PATIENCE
            while len(scheduler.pool("default").threads) > 2:
                assert time.monotonic() < deadline
                time.sleep(0.01)
            assert Caller(healthy, floats(4)).wait().y == [4]
            assert scheduler.dead_threads() == []

    def test_a_models_own_long_runs_still_count_against_it(self, scheduler, clock):
        model = GatedSession()
        with (
            QueuedSession(model, scheduler=scheduler, instances=4) as slow,
            QueuedSession(RecordingSession(), scheduler=scheduler) as healthy,
        ):
            for x in range(4):
                Caller(slow, floats(x))
            model.next_run(), model.next_run()
            clock.advance(LONG_RUN_SECONDS)
            for _ in range(3):
                assert Caller(healthy, floats(2)).wait().y == [3]
            assert slow.queued_rows() == 2
            model.open()
