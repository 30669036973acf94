"""The fixed policy, priorities, and what the scheduler does with any policy's decisions."""

import math
from functools import partial

import pytest

from carpool_batching import BatchingOptions, BatchingSession, CloseReason, Code, Drop
from carpool_batching.policy import Policy, Run, Shed, Wait
from carpool_batching.scheduling.backlog import OLDEST_FIRST_EVERY
from support.clock import TICK
from support.sessions import Caller, RecordingSession, Rig, floats


class Scripted(Policy):
    def __init__(self, decide, options):
        self._decide = decide

    def decide(self, waiting, load, now):
        return self._decide(waiting.tasks)


def run_all(tasks):
    return Run(tasks, CloseReason.IDLE)


def reason(caller):
    return caller.result.metadata.close_reason


class TestFixedPolicy:
    def test_the_timeout_counts_from_the_oldest_request(self):
        rig = Rig(batch_timeout_ms=500)
        first = rig.submit(floats(1))
        rig.clock.advance(0.5 - TICK)
        rig.submit(floats(2))
        assert not rig.step()
        rig.clock.advance(TICK)
        assert rig.step()
        assert (rig.model.fed(), reason(first)) == ([[1, 2]], CloseReason.TIMEOUT)

    def test_a_full_batch_goes_at_once_and_the_rest_has_its_own_timeout(self):
        rig = Rig(batch_timeout_ms=500, max_batch_size=3)
        (first,) = rig.serve(floats(1, 2))
        rig.clock.advance(0.25)
        _, last = rig.serve(floats(3), floats(4))
        assert reason(first) is CloseReason.FULL
        rig.clock.advance(0.5 - TICK)
        assert not rig.step()
        rig.clock.advance(TICK)
        assert rig.step()
        assert last.result.metadata.queue_seconds == 0.5

    def test_a_queue_that_is_waiting_does_not_hold_up_one_that_is_full(self):
        rig = Rig(batch_timeout_ms=500, max_batch_size=2)
        rig.serve(floats(1), floats([2], [3]))
        assert rig.model.fed() == [[[2], [3]]]

    def test_a_real_thread_wakes_for_the_timeout(self):
        with BatchingSession(RecordingSession(), BatchingOptions(batch_timeout_ms=5)) as session:
            assert reason(Caller(session, floats(1)).wait()) is CloseReason.TIMEOUT

    def test_with_no_timeout_set_an_idle_worker_takes_what_is_waiting(self):
        rig = Rig(batch_timeout_ms=None)
        rig.serve(floats(1), floats(2))
        assert rig.model.fed() == [[1, 2]]


class TestPriorities:
    def test_higher_goes_first_and_equals_keep_their_order(self):
        rig = Rig(max_batch_size=2)
        for x, priority in enumerate([0, 1, -1, 1, 2, 0]):
            rig.submit(floats(x), priority=priority)
        rig.drain()
        assert rig.model.fed() == [[4, 1], [3, 0], [5, 2]]

    def test_it_holds_between_queues_too(self):
        rig = Rig()
        rig.submit(floats(1))
        rig.submit(floats([2]), priority=1)
        rig.drain()
        assert rig.model.fed() == [[[2]], [1]]

    @pytest.mark.parametrize("timeout", [0, None], ids=["fixed", "learned"])
    @pytest.mark.parametrize("urgent", [floats(1), floats([1])], ids=["one queue", "two queues"])
    def test_a_low_priority_does_not_starve(self, urgent, timeout):
        rig = Rig(max_batch_size=1, batch_timeout_ms=timeout)
        low = rig.submit(floats(0), priority=-5)
        for _ in range(OLDEST_FIRST_EVERY):
            assert not low.done
            rig.clock.advance(1)
            rig.submit(urgent, priority=5)
            rig.step()
        assert low.y == [2]


class TestYourOwnPolicy:
    def test_it_picks_what_runs_and_what_is_shed(self):
        def newest_only(tasks):
            return Shed(tasks[:-1]) if len(tasks) > 1 else Run(tasks, CloseReason.DEADLINE)

        rig = Rig(policy=partial(Scripted, newest_only))
        *old, new = rig.serve(floats(1), floats(2), floats(4))
        assert [caller.error.code for caller in old] == [Code.DEADLINE_EXCEEDED] * 2
        assert (new.y, reason(new)) == ([4], CloseReason.DEADLINE)
        assert rig.observer.drops == [Drop.HOPELESS] * 2

    def test_it_can_refuse_on_arrival_and_hears_how_runs_went(self):
        heard = []

        class Strict(Scripted):
            def admit(self, task, elements_ahead, load, now):
                return elements_ahead < 4

            def record(self, batch, seconds, load, now):
                heard.append((batch.rows, seconds))

        def slow(x):
            rig.clock.advance(2)
            return {"y": x if x.all() else 1 / 0}

        rig = Rig(slow, policy=partial(Strict, run_all))
        callers = [rig.submit(floats([1, 1]), deadline=9999) for _ in range(3)]
        assert [caller.done for caller in callers] == [False, False, True]
        assert rig.observer.drops == [Drop.REFUSED]
        rig.drain()
        rig.serve(floats(0), floats(1), floats(1))
        assert heard == [(2, 2), (3, None)]

    def test_it_cannot_exceed_the_batch_size(self):
        rig = Rig(policy=partial(Scripted, run_all), max_batch_size=2)
        callers = rig.serve(*[floats(1)] * 5)
        assert (rig.model.sizes, reason(callers[0])) == ([2, 2, 1], CloseReason.FULL)

    @pytest.mark.parametrize(
        "decide",
        [
            lambda tasks: 1 / 0,
            lambda tasks: None,
            lambda tasks: run_all([]),
            lambda tasks: run_all([tasks[0], tasks[0]]),
            lambda tasks: Shed([tasks[1], tasks[1]]),
        ],
    )
    def test_a_bad_decision_fails_each_caller_once(self, decide):
        rig = Rig(policy=partial(Scripted, decide))
        callers = rig.serve(floats(1), floats(2))
        assert [caller.error.message for caller in callers] == ["the batching policy failed"] * 2
        assert (rig.session.queued_rows(), rig.model.calls) == (0, [])

    def test_one_that_cannot_be_made_fails_the_caller(self):
        assert Rig(policy=lambda _: 1 / 0).submit(floats(1)).error.code is Code.INTERNAL

    def test_one_that_raises_on_hearing_of_a_run_hurts_nobody(self):
        class Forgetful(Scripted):
            def record(self, *_):
                raise KeyError

        rig = Rig(policy=partial(Forgetful, run_all))
        assert [rig.serve(floats(2))[0].y for _ in range(2)] == [[3], [3]]

    def test_waiting_until_the_dawn_of_time_means_ask_again(self):
        script = [run_all, lambda _: Wait(-math.inf)]
        options = BatchingOptions(policy=partial(Scripted, lambda tasks: script.pop()(tasks)))
        with BatchingSession(RecordingSession(), options) as session:
            assert Caller(session, floats(2)).wait().y == [3]
