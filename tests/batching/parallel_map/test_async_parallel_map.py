import asyncio
import concurrent.futures
import functools
import itertools
import threading
from queue import SimpleQueue

import pytest

from carpool_batching import async_parallel_map


def on_a_loop(test):
    """Runs a coroutine test, which must leave no thread behind and make asyncio log nothing."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        before, complaints = set(threading.enumerate()), []
        with asyncio.Runner() as runner:
            runner.get_loop().set_exception_handler(lambda _, context: complaints.append(context))
            runner.run(test(*args, **kwargs))
        for thread in set(threading.enumerate()) - before:
            thread.join(30)
            assert not thread.is_alive()
        assert complaints == []

    return run


class Async:
    """Unlike an async generator, it goes on after an error."""

    def __init__(self, inputs):
        self.inputs = iter(inputs)

    def __aiter__(self):
        return self

    async def __anext__(self):
        for element in self.inputs:
            return element
        raise StopAsyncIteration


either_input = pytest.mark.parametrize("kind", [iter, Async])


async def echo(element):
    return element


async def collect(results):
    return [result async for result in results]


class Stuck:
    """A function that answers only for element 0."""

    def __init__(self):
        self.started = asyncio.Queue()

    async def __call__(self, element):
        if element:
            self.started.put_nowait(asyncio.current_task())
            await asyncio.Event().wait()

    async def wait_for(self, count):
        return [await self.started.get() for _ in range(count)]


@either_input
@pytest.mark.parametrize(("count", "width"), [(0, 4), (300, 1), (2000, 16)])
@on_a_loop
async def test_maps_in_order(kind, count, width):
    async def uneven(n):
        for _ in range(-n % 5):
            await asyncio.sleep(0)
        return n

    assert await collect(async_parallel_map(uneven, kind(range(count)), width)) == [*range(count)]


@on_a_loop
async def test_unordered_results_do_not_wait_for_earlier_ones():
    async with async_parallel_map(Stuck(), [1, 0], ordered=False) as results:
        assert await anext(results) is None


@either_input
@on_a_loop
async def test_reads_lazily_and_never_past_the_window(kind):
    ahead, asked = [], 0

    def endless():
        for n in itertools.count(1):
            ahead.append(n - asked)
            yield n

    async with async_parallel_map(echo, kind(endless()), 4) as results:
        await asyncio.sleep(0)
        assert ahead == []
        for asked in range(1, 300):
            assert await anext(results) == asked
    assert max(ahead) <= 4


@pytest.mark.parametrize("blocking", [True, False])
@on_a_loop
async def test_an_input_may_wait_for_the_previous_result(blocking):
    seen = SimpleQueue() if blocking else asyncio.Queue()

    async def awaited():
        while (n := await seen.get()) != 5:
            yield n

    seen.put_nowait(0)
    results = []
    async for n in async_parallel_map(echo, iter(seen.get, 5) if blocking else awaited()):
        results.append(n)
        seen.put_nowait(n + 1)
    assert results == [0, 1, 2, 3, 4]


@either_input
@on_a_loop
async def test_errors_come_in_their_places_and_iteration_goes_on(kind):
    async def divide(n):
        if n in (2, 3):
            raise asyncio.CancelledError if n == 2 else StopAsyncIteration
        return 8 // n

    results = async_parallel_map(lambda n: n if n == 1 else divide(n), kind(map(int, "4x01238")))
    assert await anext(results) == 2
    cancelled = concurrent.futures.CancelledError
    for error in (ValueError, ZeroDivisionError, TypeError, cancelled, RuntimeError):
        with pytest.raises(error):
            await anext(results)
    assert await collect(results) == [1]


@on_a_loop
async def test_a_cancelled_input_is_not_taken_for_its_end():
    async def inputs():
        yield 1
        raise asyncio.CancelledError

    results = async_parallel_map(echo, inputs())
    assert await anext(results) == 1
    with pytest.raises(concurrent.futures.CancelledError):
        await anext(results)


@pytest.mark.parametrize("first_use", ["__aenter__", "__anext__"])
@on_a_loop
async def test_init_fails_before_any_input_is_read(first_use):
    async def init():
        raise LookupError

    inputs = iter([1, 2])
    results = async_parallel_map(echo, inputs, init=init)
    with pytest.raises(LookupError):
        await getattr(results, first_use)()
    assert await collect(results) == []
    assert list(inputs) == [1, 2]


@on_a_loop
async def test_init_runs_once():
    runs = []
    async with async_parallel_map(echo, "ab", init=lambda: runs.append(1)) as results:
        assert await collect(results) == ["a", "b"]
    assert runs == [1]


@either_input
@on_a_loop
async def test_closing_cancels_what_is_in_flight_and_wakes_a_reader(kind):
    stuck = Stuck()
    async with async_parallel_map(stuck, kind(itertools.count(1)), 3) as results:
        reader = asyncio.create_task(collect(results))
        in_flight = await stuck.wait_for(3)
    assert all(task.cancelled() for task in in_flight)
    assert await reader == []


@either_input
@on_a_loop
async def test_dropping_cancels_what_is_in_flight(kind):
    stuck = Stuck()
    async for _ in async_parallel_map(stuck, kind(itertools.count()), 3):
        in_flight = await stuck.wait_for(3)
        break
    await asyncio.wait(in_flight, timeout=30)
    assert all(task.cancelled() for task in in_flight)


@on_a_loop
async def test_a_cancelled_wait_loses_no_result():
    answer = asyncio.get_running_loop().create_future()
    results = async_parallel_map(lambda _: answer, "ab")
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0):
            await anext(results)
    answer.set_result(7)
    assert await collect(results) == [7, 7]
