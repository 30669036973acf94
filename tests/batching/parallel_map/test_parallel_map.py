import contextvars
import itertools
import threading
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import SimpleQueue

import pytest

from carpool_batching import parallel_map


def done(value):
    future = Future()
    future.set_result(value)
    return future


class Calls:
    """A function whose futures the test completes. The first `answered` complete at once."""

    def __init__(self, answered=0):
        self.answered = answered
        self.started = SimpleQueue()

    def __call__(self, element):
        if element < self.answered:
            return done(element)
        future = Future()
        self.started.put(future)
        return future

    def wait_for(self, count):
        return [self.started.get() for _ in range(count)]


def wait_until_cancelled(futures):
    ended = SimpleQueue()
    for future in futures:
        future.add_done_callback(ended.put)
    assert all(ended.get(timeout=30).cancelled() for _ in futures)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as pool:
        yield pool


@pytest.fixture(autouse=True)
def feeders_end():
    before = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - before:
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("count", [0, 1, 2000])
@pytest.mark.parametrize("width", [1, 16])
def test_maps_in_order(pool, count, width):
    results = parallel_map(partial(pool.submit, str), range(count), width)
    assert list(results) == [str(n) for n in range(count)]
    assert list(results) == []


def test_a_late_first_result_still_comes_first(pool):
    calls = Calls()
    results = pool.submit(list, parallel_map(calls, range(3), 3))
    for index, future in reversed(list(enumerate(calls.wait_for(3)))):
        future.set_result(index)
    assert results.result() == [0, 1, 2]


def test_unordered_results_do_not_wait_for_earlier_ones():
    calls = Calls(answered=1)
    results = parallel_map(calls, [1, 0], ordered=False)
    assert next(results) == 0
    calls.started.get().set_result("late")
    assert list(results) == ["late"]


def test_reads_lazily_and_never_past_the_window():
    ahead, asked = [], 0

    def endless():
        for n in itertools.count(1):
            ahead.append(n - asked)
            yield n

    with parallel_map(done, endless(), 4) as results:
        assert ahead == []
        for asked in range(1, 500):
            assert next(results) == asked
    assert max(ahead) <= 4


def test_keeps_no_result_that_it_has_returned():
    with parallel_map(lambda _: done(set()), itertools.count(), 2) as results:
        first = weakref.ref(next(results))
        for _ in range(4):
            next(results)
        assert first() is None


def test_an_input_may_wait_for_the_previous_result():
    seen = SimpleQueue()
    seen.put(0)
    results = []
    for result in parallel_map(lambda n: done(n + 1), iter(seen.get, 5), 8):
        results.append(result)
        seen.put(result)
    assert results == [1, 2, 3, 4, 5]


def test_errors_come_in_their_places_and_iteration_goes_on(pool):
    def start(n):
        match n:
            case 1:
                raise KeyError(n)
            case 2:
                return "no future"
            case 3:
                return pool.submit(next, iter(()))
        return pool.submit(divmod, 8, n)

    results = parallel_map(start, map(int, "4x01238"))
    assert next(results) == (2, 0)
    for error in (ValueError, ZeroDivisionError, KeyError, TypeError, RuntimeError):
        with pytest.raises(error):
            next(results)
    assert list(results) == [(1, 0)]


def test_init_fails_before_any_input_is_read():
    inputs = iter([1, 2])
    with pytest.raises(ZeroDivisionError):
        parallel_map(done, inputs, init=lambda: 1 / 0)
    assert list(inputs) == [1, 2]


def test_a_window_of_nothing_is_refused():
    with pytest.raises(ValueError, match="num_parallel_calls must be at least 1; got 0"):
        parallel_map(done, [], 0)


def test_closing_cancels_what_is_in_flight_and_wakes_a_reader(pool):
    calls = Calls()
    with parallel_map(calls, itertools.count(), 3) as results:
        reader = pool.submit(list, results)
        in_flight = calls.wait_for(3)
    wait_until_cancelled(in_flight)
    assert reader.result() == []
    assert calls.started.empty()


def test_dropping_cancels_what_is_in_flight_even_after_an_error():
    calls = Calls()
    results = parallel_map(calls, itertools.chain(["not a number"], itertools.count()), 3)
    with pytest.raises(TypeError):
        next(results)
    in_flight = calls.wait_for(3)
    del results
    wait_until_cancelled(in_flight)


def test_an_element_that_arrives_after_closing_is_not_started():
    calls, inputs = Calls(answered=1), SimpleQueue()
    inputs.put(0)
    before = set(threading.enumerate())
    with parallel_map(calls, iter(inputs.get, None)) as results:
        assert next(results) == 0
        (feeder,) = set(threading.enumerate()) - before
    inputs.put(1)
    feeder.join()
    assert calls.started.empty()


def test_readers_share_the_results(pool):
    results = parallel_map(done, range(2000), 8)
    shares = pool.map(list, [results] * 4)
    assert sorted(itertools.chain(*shares)) == list(range(2000))


def test_the_function_sees_the_callers_context():
    trace = contextvars.ContextVar("trace")
    trace.set("outer")
    assert list(parallel_map(lambda _: done(trace.get()), [0])) == ["outer"]
