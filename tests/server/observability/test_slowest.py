"""The record of the slowest requests, and the ids that reach it."""

import json
import logging
import time

import numpy as np
import pytest
import tritonclient.grpc as triton

from carpool_server.serving.request_ids import shown_id
from carpool_server.serving.slowest import MINUTES_KEPT, SlowestRequests, SlowRequest
from support.kserve import rest
from support.scripted import RAISE, OpenStream, refusal, request, scripted_server
from support.servers import http_get


def slow(seconds):
    return SlowRequest(seconds, 0.0, "", "Run", (), "OK", None)


def kept(slowest):
    return [request.seconds for request in slowest.slowest_first()]


def recorded(scripted):
    [model] = json.loads(http_get(scripted.server, "/status.json"))["models"]
    return model["versions"][0]["slowest"]


def test_a_minute_keeps_its_five_slowest_and_sets_the_bar_at_the_last():
    slowest = SlowestRequests()
    for seconds in (3, 9, 1, 7):
        slowest.add(slow(seconds))
    assert slowest.bar == 0
    for seconds in (5, 8, 2):
        slowest.add(slow(seconds))
    assert (kept(slowest), slowest.bar) == ([9, 8, 7, 5, 3], 3)


def test_a_bad_minute_hides_no_later_one_and_is_forgotten_in_time():
    slowest = SlowestRequests()
    for _ in range(5):
        slowest.add(slow(9))
    slowest.next_minute()
    assert slowest.bar == 0
    slowest.add(slow(1))
    for _ in range(MINUTES_KEPT - 2):
        slowest.next_minute()
    assert kept(slowest) == [9, 9, 9, 9, 9, 1]
    slowest.next_minute()
    assert kept(slowest) == [1]


def test_the_monitor_turns_the_minutes(tmp_path):
    with scripted_server(tmp_path) as scripted:
        monitor = scripted.server.monitor
        monitor.stop()
        scripted.stub.Run(request(1))
        for seconds in range(30, 60 * MINUTES_KEPT, 30):
            monitor.tick(monitor.started + seconds + seconds / 1e6)
        assert len(recorded(scripted)) == 1
        monitor.tick(monitor.started + 60 * MINUTES_KEPT + 1)
        assert recorded(scripted) == []


def test_a_request_under_the_bar_is_not_looked_at(tmp_path):
    with scripted_server(tmp_path) as scripted:
        scripted.server.registry.resolve("m").meters.slowest.bar = 1e6
        scripted.stub.Run(request(1))
        assert recorded(scripted) == []


def test_a_record_says_what_the_caller_was_told_and_holds_no_data(scripted):
    began, held = time.time(), scripted.hold()
    call = scripted.stub.Run.future(request(31337, 31337, load=3, id="late"))
    scripted.wait_until_queued(2)
    scripted.script.release()
    held.result()
    told = call.result().metadata
    [record] = [record for record in recorded(scripted) if record["id"] == "late"]
    assert began <= record.pop("time") <= time.time()
    stages = told.queue_seconds + told.compute_seconds + record.pop("other_seconds")
    assert record == {
        "id": "late",
        "api": "Run",
        "status": "OK",
        "shapes": {"x": [2], "load": [2, 3]},
        "seconds": pytest.approx(stages),
        "queue_seconds": told.queue_seconds,
        "compute_seconds": told.compute_seconds,
        "batch_size": 2,
        "close_reason": "idle",
        "reruns": 0,
    }


def by_run(scripted, x, name):
    scripted.stub.Run.future(request(x, id=name)).exception()


def by_stream(scripted, x, name):
    with OpenStream(scripted.channel) as stream:
        stream.send(request(x, id=name))
        stream.take(1)


def by_model_infer(scripted, x, name):
    tensor = triton.InferInput("x", [1], "FP32").set_data_from_numpy(np.float32([x]))
    client = triton.InferenceServerClient(scripted.address)
    with client, pytest.raises(triton.InferenceServerException):
        client.infer("m", [tensor], request_id=name)


def infer_body(x, **fields):
    return {"inputs": [{"name": "x", "datatype": "FP32", "shape": [1], "data": [x]}], **fields}


def by_body(scripted, x, name):
    rest(scripted.server, "/v2/models/m/infer", infer_body(x, id=name), {"X-Request-Id": "second"})


def by_header(scripted, x, name):
    rest(scripted.server, "/v2/models/m/infer", infer_body(x), {"X-Request-Id": name})


def by_tf_header(scripted, x, name):
    rest(scripted.server, "/v1/models/m:predict", {"inputs": {"x": [x]}}, {"X-Request-Id": name})


@pytest.mark.parametrize(
    "send", [by_run, by_stream, by_model_infer, by_body, by_header, by_tf_header]
)
def test_an_id_reaches_the_record_and_the_log(tmp_path, caplog, send):
    with scripted_server(tmp_path) as scripted:
        send(scripted, RAISE, "order-7")
        [record] = recorded(scripted)
    assert (record["id"], record["status"]) == ("order-7", "INTERNAL")
    [line] = [line for line in caplog.records if line.name == "carpool_server.serving.gateway"]
    assert (line.levelname, line.request_id, line.api) == ("WARNING", "order-7", record["api"])


def test_debugging_logs_every_failure(tmp_path, caplog):
    caplog.set_level(logging.DEBUG, "carpool_server.serving.gateway")
    with scripted_server(tmp_path) as scripted:
        for name in "abc":
            refusal(scripted.stub.Run, request(RAISE, id=name))
        refusal(scripted.stub.Run, request(1, model="other", id="d"))
        short = request(1, id="e")
        short.feeds[0].data = b"?"
        refusal(scripted.stub.Run, short)
        rest(scripted.server, "/v1/models/m:predict", b"{", {"X-Request-Id": "f"})
        rest(scripted.server, "/v2/models/m/infer", b"{", {"X-Request-Id": "g"})
    lines = [line for line in caplog.records if line.name == "carpool_server.serving.gateway"]
    assert [(line.request_id, line.levelname, line.status) for line in lines] == [
        ("a", "WARNING", "INTERNAL"),
        ("b", "WARNING", "INTERNAL"),
        ("c", "DEBUG", "INTERNAL"),
        ("d", "DEBUG", "NOT_FOUND"),
        *((name, "DEBUG", "INVALID_ARGUMENT") for name in "efg"),
    ]


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        (b"a" * 128, "a" * 128),
        ("a" * 10**6, "a" * 128 + "..."),
        (("a" + "é" * 64).encode(), "a" + "é" * 63 + "..."),
        ("a\udcff", "a?"),
    ],
    ids=["at the limit", "past it", "cut in a character", "a header that is not UTF-8"],
)
def test_ids_are_bounded_text(given, shown):
    assert shown_id(given) == shown
