"""How a map packs and expires its requests, with no connection."""

import math

import pytest
from grpc import StatusCode

from carpool_client import exchange
from carpool_client.exchange import Exchange, MapPlan
from carpool_client.requests import Header, RequestEncoder
from carpool_protos.v1 import inference_pb2 as pb


@pytest.fixture
def now(monkeypatch):
    class Time:
        seconds = 0.0

        def monotonic(self):
            return self.seconds

    monkeypatch.setattr(exchange, "time", clock := Time())
    return clock


def start(timeout=math.inf, limit=2**27):
    plan = MapPlan(RequestEncoder(Header("m"), None), limit, timeout)
    return Exchange(plan), plan.encode({"x": [1]})


def sent(stream):
    return pb.RunStreamRequest.FromString(stream.next_message())


def codes(outcomes):
    return [(call, error.code) for call, error in outcomes]


def test_a_message_takes_all_that_is_waiting_up_to_the_limit_on_requests():
    stream, request = start()
    for call in range(pb.LIMIT_REQUESTS_PER_MESSAGE + 1):
        stream.add(call, request)
    assert [len(sent(stream).requests) for _ in range(3)] == [pb.LIMIT_REQUESTS_PER_MESSAGE, 1, 0]


def test_a_message_stays_within_the_limit_on_bytes():
    stream, request = start(timeout=60, limit=100)
    for call in range(10):
        stream.add(call, request)
    messages = [sent(stream) for _ in range(4)]
    assert [len(message.requests) for message in messages] == [3, 3, 3, 1]
    assert max(message.ByteSize() for message in messages) <= 100


def test_calls_expire_sent_or_not_and_a_late_outcome_is_ignored(now):
    stream, request = start(timeout=10)
    stream.add("sent", request)
    now.seconds = 1
    assert sent(stream).timeout_seconds == 9
    stream.add("unsent", request)
    now.seconds = 9.5
    stream.add("young", request)
    assert (stream.expire(), stream.seconds_to_expiry()) == ([], 0.5)
    now.seconds = 11
    late = StatusCode.DEADLINE_EXCEEDED
    assert codes(stream.expire()) == [("sent", late), ("unsent", late)]
    assert len(sent(stream).requests) == 1
    outcomes = [pb.RunOutcome(index=index, error=pb.Error(code=5)) for index in (0, 1)]
    answered = stream.receive(pb.RunStreamResponse(outcomes=outcomes))
    assert codes(answered) == [("young", StatusCode.NOT_FOUND)]


@pytest.mark.parametrize("code", [StatusCode.OK, StatusCode.INTERNAL, StatusCode.UNAVAILABLE])
def test_an_end_fails_every_call_as_unavailable(code):
    stream, request = start()
    stream.add("sent", request)
    stream.next_message()
    stream.add("unsent", request)
    unavailable = StatusCode.UNAVAILABLE
    assert codes(stream.end(code, None)) == [("sent", unavailable), ("unsent", unavailable)]
