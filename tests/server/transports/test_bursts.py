"""The lane takes events, and sends replies, in bursts. Neither may cost a caller its answer."""

import ctypes
import math
import sys
from queue import SimpleQueue
from types import SimpleNamespace

import numpy as np
import pytest
from grpc import StatusCode

from carpool_batching.core.layout import flatten
from carpool_server.serving.gateway import Header
from carpool_server.transports.grpcio import fast_lane
from support.scripted import first_output, request, scripted_server
from support.sessions import PATIENCE


@pytest.fixture
def scripted(tmp_path):
    with scripted_server(tmp_path) as running:
        yield running


@pytest.mark.skipif(sys.platform != "linux", reason="timer slack is Linux's")
def test_the_poll_that_ends_a_burst_has_no_timer_slack_to_sleep_through(scripted, monkeypatch):
    get_timer_slack, submit, nanoseconds = 30, scripted.server.gateway.submit, []

    def on_the_lane(*arguments):
        nanoseconds.append(ctypes.CDLL(None).prctl(get_timer_slack))
        return submit(*arguments)

    monkeypatch.setattr(scripted.server.gateway, "submit", on_the_lane)
    scripted.stub.Run(request(1), PATIENCE)
    assert nanoseconds == [1]


def test_work_starts_before_a_slow_burst_has_ended(scripted, monkeypatch):
    monkeypatch.setattr(fast_lane, "_BURST_SECONDS", -1)
    layout, buffers = flatten({"x": np.float32([3])})
    answers, seen = SimpleQueue(), []

    def quick(_):
        header = Header("Run", "m", layout)
        scripted.server.gateway.submit(header, buffers, math.inf, lambda out, _: answers.put(out))

    def slow(_):
        seen.append(answers.get(timeout=PATIENCE)["y"].tolist())

    scripted.server._grpc._lane._handle([SimpleNamespace(tag=quick), SimpleNamespace(tag=slow)])
    assert seen == [[6]]


def test_a_reply_that_cannot_be_sent_fails_alone(scripted, monkeypatch):
    send = fast_lane._LaneCall.send

    def out_of_memory_for_one(call, payload):
        if b"unlucky" in payload:
            raise MemoryError
        send(call, payload)

    monkeypatch.setattr(fast_lane._LaneCall, "send", out_of_memory_for_one)
    held = scripted.hold()
    unlucky = scripted.stub.Run.future(request(1, id="unlucky"), PATIENCE)
    scripted.wait_until_queued(1)
    other = scripted.stub.Run.future(request(2), PATIENCE)
    scripted.wait_until_queued(2)
    scripted.script.release()
    assert (held.code(), unlucky.code()) == (StatusCode.OK, StatusCode.INTERNAL)
    assert first_output(other.result()) == [4]
