"""`RunStream` over the wire, on both transports."""

import contextlib

import grpc
import pytest
from grpc import StatusCode
from grpc_health.v1 import health_pb2, health_pb2_grpc

from carpool_protos.v1 import inference_pb2 as pb
from support.scripted import (
    HOLD,
    RAISE,
    OpenStream,
    eventually,
    first_output,
    request,
    scripted_server,
)
from support.servers import http_get
from support.sessions import PATIENCE


@pytest.fixture
def stream(scripted):
    with OpenStream(scripted.channel) as opened:
        yield opened


def doubled(values):
    return [(index, [2 * value]) for index, value in enumerate(values)]


def test_the_generated_stub_gets_every_outcome_in_order(scripted):
    messages = (
        pb.RunStreamRequest(requests=[request(n, id=str(n)) for n in range(start, start + 1500)])
        for start in (0, 1500)
    )
    outcomes = [one for message in scripted.stub.RunStream(messages) for one in message.outcomes]
    assert [(o.index, first_output(o.response)) for o in outcomes] == doubled(range(3000))
    assert [o.response.id for o in outcomes] == [str(n) for n in range(3000)]
    assert scripted.metric("requests_total", api="RunStream", status="OK") == 3000


def test_a_failure_keeps_its_place_and_the_stream_goes_on(stream):
    stream.send(request(1), request(2, model="other"), request(RAISE), pb.RunRequest(model="m"))
    stream.send_bytes(b"\x0a\x01\xff")
    stream.send()
    stream.send(request(3))
    stream.half_close()
    outcomes, code = stream.rest()
    assert [outcome for _, outcome in outcomes] == [
        [2],
        StatusCode.NOT_FOUND,
        StatusCode.INTERNAL,
        StatusCode.INVALID_ARGUMENT,
        StatusCode.INVALID_ARGUMENT,
        [6],
    ]
    assert code is StatusCode.OK


def test_a_stream_with_no_message_ends_well(stream):
    stream.half_close()
    assert stream.rest() == ([], StatusCode.OK)


def test_fields_may_come_in_any_order(stream):
    one, two = (pb.RunStreamRequest(requests=[request(n)]).SerializeToString() for n in (1, 2))
    stream.send_bytes(one + pb.RunStreamRequest(timeout_seconds=60).SerializeToString() + two)
    assert stream.take(2) == doubled([1, 2])


def test_half_closing_cancels_nothing(scripted, stream):
    scripted.hold()
    stream.send(request(1), request(2))
    stream.half_close()
    scripted.wait_until_queued(2)
    scripted.script.release()
    assert stream.rest() == (doubled([1, 2]), StatusCode.OK)


@pytest.mark.parametrize("unordered", [False, True])
def test_a_slow_request_holds_back_only_an_ordered_stream(tmp_path, lane, unordered):
    with (
        scripted_server(tmp_path, lane=lane, instances=2) as scripted,
        OpenStream(scripted.channel) as stream,
    ):
        stream.send(request(HOLD), unordered=unordered)
        scripted.script.wait_until_held()
        stream.send(request(1))
        eventually(lambda: scripted.metric("requests_total", status="OK") == 1)
        early = stream.take(1) if unordered else []
        scripted.script.release()
        stream.half_close()
        assert early + stream.rest()[0] == doubled([HOLD, 1])[:: -1 if unordered else 1]


def test_no_more_than_the_asked_number_are_in_progress(scripted, stream):
    scripted.hold()
    stream.send(*map(request, range(20)), num_parallel_calls=3)
    scripted.wait_until_queued(3)
    scripted.script.release()
    assert stream.take(20) == doubled(range(20))
    assert max(map(len, scripted.script.batches)) <= 3


def test_a_stream_does_not_overflow_the_queue(tmp_path, lane):
    with (
        scripted_server(tmp_path, lane=lane, batching={"max_queued_rows": 10}) as scripted,
        OpenStream(scripted.channel) as stream,
    ):
        scripted.hold()
        stream.send(*[request(1, 2, 3, 4)] * 50)
        scripted.wait_until_queued(8)
        scripted.script.release()
        assert [outcome for _, outcome in stream.take(50)] == [[2, 4, 6, 8]] * 50


def test_cancelling_empties_the_queue(scripted, stream):
    held = scripted.hold()
    stream.send(*map(request, range(9)), num_parallel_calls=5)
    scripted.wait_until_queued(5)
    stream.call.cancel()
    eventually(lambda: scripted.metric("dropped_total", reason="cancelled") == 5)
    scripted.script.release()
    held.result()
    scripted.stub.Run(request(7))
    assert scripted.script.seen == [HOLD, 7]


def test_the_calls_deadline_empties_the_queue(scripted):
    scripted.hold()
    with OpenStream(scripted.channel, timeout=0.5) as stream:
        stream.send(request(1))
        assert stream.rest()[0] in ([], [(0, StatusCode.DEADLINE_EXCEEDED)])
    eventually(lambda: scripted.metric("dropped_total") == 1)


def test_a_timeout_is_for_its_own_message(scripted, stream):
    stream.send(request(1), timeout_seconds=1e-9)
    stream.send(request(2))
    assert stream.take(2) == [(0, StatusCode.DEADLINE_EXCEEDED), (1, [4])]
    assert scripted.script.seen == [2]


@pytest.mark.parametrize(
    ("message", "code"),
    [
        (b"\xff", StatusCode.INVALID_ARGUMENT),
        (b"\x0a", StatusCode.INVALID_ARGUMENT),
        (b"\x0a\x05abc", StatusCode.INVALID_ARGUMENT),
        (pb.RunStreamRequest(timeout_seconds=-1), StatusCode.INVALID_ARGUMENT),
        (pb.RunStreamRequest(timeout_seconds=float("nan")), StatusCode.INVALID_ARGUMENT),
        (b"\x0a\x00" * 16385, StatusCode.RESOURCE_EXHAUSTED),
        (b"\x20\x01" + b"\x0a\x00" * 16385, StatusCode.RESOURCE_EXHAUSTED),
    ],
    ids=["garbage", "no length", "cut short", "negative", "nan", "too many", "too many, later"],
)
def test_a_bad_message_ends_the_stream_after_earlier_answers(stream, message, code):
    stream.send(request(1))
    stream.send_bytes(message if isinstance(message, bytes) else message.SerializeToString())
    stream.send(request(2))
    assert stream.rest() == (doubled([1]), code)


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip])
def test_a_message_past_the_limit_ends_the_stream(tmp_path, lane, compression):
    with (
        scripted_server(tmp_path, lane=lane, max_request_bytes=100_000) as scripted,
        OpenStream(scripted.channel, compression=compression) as stream,
    ):
        stream.send(request(1, load=99_000))
        assert stream.take(1) == doubled([1])
        stream.send(request(1, load=100_000))
        assert stream.rest() == ([], StatusCode.RESOURCE_EXHAUSTED)


def test_packed_outcomes_fit_a_default_channel(tmp_path, lane):
    with (
        scripted_server(tmp_path, lane=lane) as scripted,
        OpenStream(scripted.channel) as stream,
    ):
        stream.send(*[request(1, id="x" * 300_000)] * 40)
        assert stream.take(40) == doubled([1] * 40)


def test_a_caller_that_does_not_read_is_held_back(scripted):
    total, sent = 3000, []

    def messages():
        for number in range(total):
            sent.append(number)
            yield pb.RunStreamRequest(requests=[request(1, id="x" * 2**16)], num_parallel_calls=2)

    call = scripted.stub.RunStream(messages())
    eventually(lambda: scripted.script.seen)
    before = None
    while before != len(sent):
        before = len(sent)
        for _ in range(50):
            scripted.stub.ListModels(pb.ListModelsRequest())
    assert len(sent) < total
    call.cancel()


def test_draining_answers_what_was_read_then_ends_as_unavailable(scripted, stream):
    stream.send(request(HOLD), request(1), request(2), num_parallel_calls=2)
    scripted.script.wait_until_held()
    eventually(lambda: len(scripted.script.seen) + scripted.metric("queued_rows") == 2)
    stopping = scripted.start_stopping()
    scripted.script.release()
    unavailable = StatusCode.UNAVAILABLE
    assert stream.rest() == ([*doubled([HOLD, 1]), (2, unavailable)], unavailable)
    stopping.join(PATIENCE)
    assert not stopping.is_alive()


def test_200_open_streams_starve_neither_health_checks_nor_stopping(scripted):
    with contextlib.ExitStack() as stack:
        streams = [stack.enter_context(OpenStream(scripted.channel)) for _ in range(200)]
        for stream in streams:
            stream.send(request(1))
        assert [stream.take(1) for stream in streams] == [doubled([1])] * 200
        check = health_pb2_grpc.HealthStub(scripted.channel).Check
        health = check(health_pb2.HealthCheckRequest(), timeout=PATIENCE)
        assert health.status == health.SERVING
        assert http_get(scripted.server, "/v2/health/ready") == '{"ready": true}'
        assert scripted.server.stop()
        assert {stream.rest()[1] for stream in streams} == {StatusCode.UNAVAILABLE}
        assert {stream.call.details() for stream in streams} == {"the server is shutting down"}
