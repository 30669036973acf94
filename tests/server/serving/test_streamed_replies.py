"""Models that yield, through real servers and clients."""

import asyncio
import http.client
import itertools
import json
import queue
import threading

import numpy as np
import pytest
import tritonclient.grpc as triton

from carpool_client import AsyncClient, CarpoolError, Client, DeadlineExceeded, InternalError
from support import models
from support.lasting import COUNTING, events, post, python_model
from support.scripted import eventually
from support.servers import metric, serving

ENDLESS = itertools.count(10**9)


def counting(root, source=COUNTING, version=1):
    return python_model(root / "models" / "count", source, f'attrs.notes = "{root}"', version)


@pytest.fixture(scope="module", params=[True, False], ids=["compiled", "portable"])
def server(tmp_path_factory, request):
    root = tmp_path_factory.mktemp("streams")
    counting(root)
    (root / "models" / "half").mkdir()
    models.half_plus_two(root / "models" / "half" / "model.onnx", width=1)
    with serving(root / "models", lane=request.param) as server:
        server.notes = root
        yield server


@pytest.fixture
def client(server):
    with Client(server.grpc_address) as client:
        yield client


def counted(replies):
    return [reply["i"].item() for reply in replies]


def closed_after(server, n):
    eventually((server.notes / f"closed{n}").exists)
    return int((server.notes / f"closed{n}").read_text())


def test_each_yield_is_a_reply(server, client):
    assert counted(client.stream("count", {"n": [50]})) == list(range(50))
    assert counted(client.stream("count", {"n": [0]})) == []
    assert [list(reply) for reply in client.stream("count", {"n": [1]}, ["i"])] == [["i"]]
    assert [reply["y"] for reply in client.stream("half", {"x": [[2.0]]})] == [3]

    async def main():
        async with AsyncClient(server.grpc_address) as client:
            return [counted([r async for r in client.stream("count", {"n": [n]})]) for n in (3, 0)]

    assert asyncio.run(main()) == [[0, 1, 2], []]
    assert metric(server, "carpool_live_streams") == 0


def test_a_unary_call_is_told_the_remedy(client):
    with pytest.raises(CarpoolError, match=r"client\.stream"):
        client.run("count", {"n": [1]})


@pytest.mark.parametrize(("how", "words"), [("fail", "out of order"), ("exit", "exited with code")])
@pytest.mark.parametrize("after", [0, 2])
def test_an_error_is_never_a_clean_end(client, how, words, after):
    replies = client.stream("count", {"n": [5], how: [after]})
    assert counted(itertools.islice(replies, after)) == list(range(after))
    with pytest.raises(InternalError, match=words):
        next(replies)


def test_a_slow_reader_pauses_only_its_own_generator_and_leaving_closes_it(server, client):
    slow = client.stream("count", {"n": [n := next(ENDLESS)], "size": [2**20]})
    next(slow)
    assert counted(client.stream("count", {"n": [500]})) == list(range(500))
    assert metric(server, "carpool_live_streams") == 1
    slow.close()
    assert closed_after(server, n) < 100


def test_a_deadline_closes_the_generator(server, client):
    with pytest.raises(DeadlineExceeded):
        list(client.stream("count", {"n": [n := next(ENDLESS)]}, timeout=1))
    assert closed_after(server, n) > 0


def test_tritons_stream_interleaves_and_flags_the_end(server):
    results, n = queue.Queue(), next(ENDLESS)

    def send(request_id, empty_final=False, **values):
        inputs = [
            triton.InferInput(name, [1], "INT64").set_data_from_numpy(np.int64([value]))
            for name, value in values.items()
        ]
        client.async_stream_infer(
            "count", inputs, request_id=request_id, enable_empty_final_response=empty_final
        )

    def receive(count):
        received = []
        while len(received) < count:
            result, error = results.get(timeout=30)
            if error:
                received.append(error.message())
            elif (reply := result.get_response()).id != "endless":
                is_final = reply.parameters["triton_final_response"].bool_param
                received.append((reply.id, len(reply.outputs), is_final))
        return received

    with triton.InferenceServerClient(server.grpc_address) as client:
        assert client.get_model_config("count").config.model_transaction_policy.decoupled
        client.start_stream(lambda result, error: results.put((result, error)))
        send("endless", n=n)
        send("quiet", n=1)
        assert receive(1) == [("quiet", 2, False)]
        send("told", True, n=2)
        assert receive(3) == [("told", 2, False)] * 2 + [("told", 0, True)]
        send("bad", n=2, fail=1)
        assert receive(2) == [("bad", 2, False), "the model raised RuntimeError: out of order"]
        client.stop_stream(cancel_requests=True)
    assert closed_after(server, n) >= 0


def test_server_sent_events(server):
    with post(server, "count/generate_stream", {"id": "a", "parameters": {"n": 2}}) as response:
        assert response.headers["Content-Type"] == "text/event-stream; charset=utf-8"
        start = {"id": "a", "model_name": "count", "model_version": "1", "pad": []}
        assert events(response) == [start | {"i": 0}, start | {"i": 1}]
    with post(server, "count/generate_stream", {"n": 5, "fail": 1}) as response:
        assert [list(event)[-1] for event in events(response)] == ["pad", "error"]
    for body, status in (({"n": 5, "fail": 0}, 500), ({"n": "five"}, 400), ({"n": [1, 2]}, 400)):
        with post(server, "count/generate_stream", body) as response:
            assert (response.status, list(json.load(response))) == (status, ["error"])
    with post(server, "count/generate_stream", {"n": (n := next(ENDLESS)), "size": 10**5}) as open_:
        assert open_.readline().startswith(b"data: ")
    assert closed_after(server, n) < 1000


def test_generate_needs_exactly_one_reply(server):
    with post(server, "half/generate", {"x": 2}) as response:
        assert json.load(response)["y"] == 3
    with post(server, "count/versions/1/generate", {"n": 1}) as response:
        assert json.load(response)["i"] == 0
    with post(server, "count/generate", {"n": 2}) as response:
        assert "generate_stream" in json.load(response)["error"]


def test_a_stream_outlasts_a_swap_and_a_drain_and_a_broken_version_gets_none(tmp_path):
    counting(tmp_path)
    with (
        serving(tmp_path / "models", poll_interval_s=0.05) as server,
        Client(server.grpc_address) as client,
    ):
        feeds = {"n": [60], "size": [2**20]}
        old = client.stream("count", feeds)
        assert next(old).version == 1
        counting(tmp_path, COUNTING.replace("first=0", "first=-1"), version=2)
        eventually(lambda: server.registry.entry("count").tryouts)
        assert [counted(client.stream("count", {"n": [2]})) for _ in range(6)] == [[0, 1]] * 6
        counting(tmp_path, COUNTING.replace("first=0", "first=100"), version=3)
        eventually(lambda: counted(client.stream("count", {"n": [1]})) == [100])
        eventually(lambda: 1 not in server.registry.entry("count").versions)
        new = client.stream("count", feeds)
        next(new)
        (stopping := threading.Thread(target=server.stop)).start()
        eventually(lambda: server.gateway.draining)
        assert (counted(old), counted(new)) == (list(range(1, 60)), list(range(101, 160)))
        stopping.join()


@pytest.mark.parametrize("path", ["generate", "generate_stream"])
def test_a_connection_that_is_lost_between_replies_closes_the_generator(tmp_path, path):
    pause = "(self.notes / 'started').touch(); time.sleep(0.2); yield {"
    counting(tmp_path, COUNTING.replace("yield {", pause).replace("import os,", "import os, time,"))
    with serving(tmp_path / "models") as server:
        server.notes, link = tmp_path, http.client.HTTPConnection(server.http_address)
        link.request("POST", f"/v2/models/count/{path}", json.dumps({"n": (n := next(ENDLESS))}))
        eventually((tmp_path / "started").exists)
        link.close()
        assert closed_after(server, n) >= 0
        eventually(lambda: not server.registry.resolve("count").live_streams())
