"""`map`, through both clients."""

import asyncio
import itertools
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
from grpc import StatusCode

from carpool_client import AsyncClient, CarpoolError, InvalidArgument, NotFound
from support import models
from support.scripted import BLAME, HOLD, RAISE, eventually, scripted_server
from support.servers import server_process, serving
from support.sessions import PATIENCE


def feeds(values):
    return ({"x": [value]} for value in values)


def take(results, count):
    """Each element's `y`, or the code of its error."""
    taken = []
    for _ in range(count):
        try:
            taken.append(next(results)["y"].item())
        except CarpoolError as error:
            taken.append(error.code)
    return taken


def map_threads():
    return [thread for thread in threading.enumerate() if thread.name.startswith("carpool-map")]


@pytest.mark.parametrize("parallel", [1, 32, 5000])
def test_results_come_in_order(scripted, client, parallel):
    count = min(1200, 5 * parallel)
    outs = list(client.map("m", feeds(range(count)), num_parallel_calls=parallel))
    assert [out["y"].item() for out in outs] == [2 * n for n in range(count)]
    assert max(out.metadata.batch_size for out in outs) <= parallel
    assert scripted.metric("requests_total", api="RunStream", status="OK") == count


def test_options_reach_the_server(scripted, client):
    headers, submit = [], scripted.server.gateway.submit
    scripted.server.gateway.submit = lambda *given: headers.append(given[0]) or submit(*given)
    options = {"signature": "serving_default", "version": 1, "priority": 7, "timeout": 60}
    (out,) = client.map("m", feeds([1]), ["z"], **options)
    assert (list(out), out.version) == (["z"], 1)
    assert [(h.signature, h.version, h.priority) for h in headers] == [("serving_default", 1, 7)]


def test_no_input_gives_no_results(client):
    assert list(client.map("m", [])) == []


def test_a_mistake_common_to_all_elements_is_raised_before_any_is_read(client):
    inputs = iter([{"x": [1]}])
    for model, options, kind, words in [
        ("other", {}, NotFound, "unknown model 'other'"),
        ("m", {"version": 2}, NotFound, "version 2 is not served"),
        ("m", {"signature": "s"}, InvalidArgument, "no signature 's'; choose from 'serving_def"),
        ("m", {"fetches": ["w"]}, InvalidArgument, "unknown output 'w'"),
        ("m", {"num_parallel_calls": 0}, ValueError, "at least 1"),
    ]:
        with pytest.raises(kind, match=words):
            client.map(model, inputs, **options)
    assert list(inputs)


def test_one_dict_of_feeds_is_not_taken_for_many(client):
    with pytest.raises(InvalidArgument, match="expected an iterable of dicts"):
        client.map("m", {"x": [1]})


def test_errors_keep_their_place_and_iteration_goes_on(tmp_path, connect):
    too_large = {"x": [1], "load": np.zeros((1, 10_000), np.uint8)}
    inputs = [*feeds([1, RAISE, BLAME, "text"]), {"w": [1]}, None, too_large, *feeds([2])]
    with scripted_server(tmp_path, max_request_bytes=10_000) as scripted:
        results = connect(scripted.address).map("m", inputs)
        invalid, exhausted = StatusCode.INVALID_ARGUMENT, StatusCode.RESOURCE_EXHAUSTED
        assert take(results, 8) == [2, StatusCode.INTERNAL, *[invalid] * 4, exhausted, 4]
        assert list(results) == []


def test_messages_stay_within_the_servers_limit_to_the_byte(tmp_path, connect):
    sizes = [*[600] * 40, *range(1900, 2001)]
    inputs = ({"x": [1], "load": np.zeros((1, size), np.uint8)} for size in sizes)
    with scripted_server(tmp_path, max_request_bytes=2000) as scripted:
        results = connect(scripted.address).map("m", inputs, timeout=60)
        outcomes = take(results, len(sizes))
        answered = outcomes.count(2)
        assert answered > 60
        assert outcomes[answered:] == [StatusCode.RESOURCE_EXHAUSTED] * (len(sizes) - answered)
        assert scripted.metric("requests_total", status="OK") == answered


def test_an_input_may_reuse_its_array(client):
    def inputs(x=np.zeros(1, np.float32)):  # noqa: B008
        for x[0] in range(100):
            yield {"x": x}

    assert take(client.map("m", inputs()), 100) == list(range(0, 200, 2))


def test_an_endless_input_is_read_lazily_and_only_a_window_ahead(scripted, client):
    numbers = itertools.count()
    results = client.map("m", feeds(numbers), num_parallel_calls=4)
    assert next(numbers) == 0
    assert take(results, 10) == list(range(2, 22, 2))
    eventually(lambda: len(scripted.script.seen) == 14)
    results.close()
    assert next(numbers) == 15


def test_a_slow_input_holds_back_no_request(client):
    source = SimpleQueue()
    results = client.map("m", feeds(iter(source.get, None)))
    for number in range(3):
        source.put(number)
        assert take(results, 1) == [2 * number]
    source.put(None)
    assert list(results) == []


def test_unordered_results_pass_a_slow_one(tmp_path, connect):
    with scripted_server(tmp_path, instances=2) as scripted:

        def values():
            yield HOLD
            scripted.script.wait_until_held()
            yield 1

        results = connect(scripted.address).map("m", feeds(values()), ordered=False)
        assert take(results, 1) == [2]
        scripted.script.release()
        assert take(results, 1) == [2 * HOLD]


@pytest.mark.parametrize("how", ["close", "drop"])
@pytest.mark.parametrize("bad", [None, {"x": ["text"]}, {"w": [1]}])
def test_closing_or_dropping_cancels_what_is_in_flight(scripted, client, how, bad, no_collector):
    scripted.hold()
    results = client.map(
        "m", itertools.chain([bad], feeds(itertools.count())), num_parallel_calls=5
    )
    assert take(results, 1) == [StatusCode.INVALID_ARGUMENT]
    scripted.wait_until_queued(5)
    if how == "close":
        results.close()
        assert list(results) == []
    else:
        del results
    eventually(lambda: scripted.metric("dropped_total", reason="cancelled") == 5)
    eventually(lambda: not map_threads())


def test_a_finished_map_leaves_no_thread(client):
    results = client.map("m", feeds([1]), timeout=60)
    assert len(list(results)) == 1
    eventually(lambda: not map_threads())


def test_each_element_has_its_own_timeout_even_if_the_model_is_stuck(scripted, client):
    source = SimpleQueue()
    results = client.map("m", feeds(iter(source.get, None)), timeout=0.5)
    source.put(HOLD)
    source.put(1)
    assert take(results, 2) == [StatusCode.DEADLINE_EXCEEDED] * 2
    scripted.script.release()
    eventually(lambda: scripted.metric("requests_total") == 2)
    source.put(3)
    source.put(None)
    # The server has by now seen the model take longer than the timeout, so it may refuse.
    assert take(results, 1) in ([6], [StatusCode.DEADLINE_EXCEEDED])
    assert list(results) == []


def test_a_draining_server_answers_what_it_has_and_the_rest_is_unavailable(scripted, client):
    scripted.hold()
    results = client.map("m", feeds(range(10)), num_parallel_calls=3)
    with ThreadPoolExecutor() as threads:
        taken = threads.submit(take, results, 10)
        scripted.wait_until_queued(3)
        stopping = scripted.start_stopping()
        scripted.script.release()
        assert taken.result() == [0, 2, 4, *[StatusCode.UNAVAILABLE] * 7]
    stopping.join(PATIENCE)
    assert not stopping.is_alive()


def test_a_killed_server_fails_what_was_in_flight_and_the_map_outlives_it(tmp_path, connect):
    model, source, sent = models.half_plus_two(tmp_path / "m.onnx", 1), SimpleQueue(), SimpleQueue()

    def inputs():
        for value in iter(source.get, None):
            yield {"x": [[value]]}
            sent.put(value)

    with server_process("serve", model, "--port=0", "--http-port=0") as first:
        client = connect(first.grpc_address, retries=1)
        results = client.map("m", inputs())
        source.put(0)
        assert take(results, 1) == [2]
        first.process.send_signal(signal.SIGSTOP)
        source.put(1)
        source.put(2)
        assert [sent.get(timeout=PATIENCE) for _ in range(3)] == [0, 1, 2]
    assert take(results, 2) == [StatusCode.UNAVAILABLE] * 2
    with serving(model, port=int(first.grpc_address.rpartition(":")[2])):
        client.wait_until_ready()
        source.put(4)
        source.put(None)
        assert [out["y"].item() for out in results] == [4]


def test_closing_the_client_fails_what_was_in_flight(scripted, client):
    scripted.hold()
    with ThreadPoolExecutor() as threads:
        taken = threads.submit(take, client.map("m", feeds([1, 2])), 2)
        scripted.wait_until_queued(2)
        client.close()
        assert taken.result(PATIENCE) == [StatusCode.UNAVAILABLE] * 2


def test_an_async_input_and_an_unknown_model_without_async_with(scripted):
    async def inputs():
        for number in range(100):
            yield {"x": [number]}

    async def main():
        async with AsyncClient(scripted.address) as client:
            with pytest.raises(NotFound):
                await anext(client.map("other", []))
            return [out["y"].item() async for out in client.map("m", inputs())]

    assert asyncio.run(main()) == list(range(0, 200, 2))
