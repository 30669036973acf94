"""What happens to a unary call, on both transports."""

import asyncio
import threading
from unittest import mock

import grpc
import pytest
from grpc import StatusCode

from carpool_protos.v1.inference_pb2_grpc import InferenceStub
from carpool_server.common.text import MAX_ERROR_BYTES
from carpool_server.transports import choice
from support.scripted import (
    HOLD,
    RANT,
    eventually,
    first_output,
    refusal,
    request,
    scripted_server,
)
from support.sessions import PATIENCE

RUN = "/carpool.v1.Inference/Run"


@pytest.mark.parametrize("is_built", [True, False])
def test_the_compiled_transport_is_used_where_it_is_built(tmp_path, is_built, caplog, monkeypatch):
    if not is_built:
        monkeypatch.setattr(choice, "has_compiled_transport", lambda: False)
    with scripted_server(tmp_path, transport="auto") as scripted:
        gateway, threads = scripted.server.gateway, []
        submit = gateway.submit
        gateway.submit = lambda *a: threads.append(threading.current_thread().name) or submit(*a)
        scripted.stub.Run(request(1))
    assert (threads == ["carpool-lane"]) == is_built
    assert ("cargo" in caplog.text) != is_built


def test_a_cancelled_call_leaves_the_queue(scripted):
    held = scripted.hold()
    call = scripted.stub.Run.future(request(1))
    scripted.wait_until_queued(1)
    call.cancel()
    eventually(lambda: scripted.metric("dropped_total", reason="cancelled") == 1)
    scripted.script.release()
    held.result()
    scripted.stub.Run(request(2))
    assert scripted.script.seen == [HOLD, 2]


def test_an_expired_call_leaves_the_queue(scripted):
    held, timeout = scripted.hold(), 0.05
    while not scripted.metric("dropped_total"):  # On a slow machine it may expire on its way there.
        timeout *= 2
        assert timeout < PATIENCE
        assert refusal(scripted.stub.Run, request(1), timeout)[0] is StatusCode.DEADLINE_EXCEEDED
        scripted.wait_until_queued(0)
    scripted.script.release()
    held.result()
    scripted.stub.Run(request(2))
    assert scripted.script.seen == [HOLD, 2]


def test_a_reply_to_a_caller_that_has_gone_does_no_harm(scripted, caplog):
    scripted.hold().cancel()
    scripted.script.release()
    assert first_output(scripted.stub.Run(request(1))) == [2]
    assert "ERROR" not in caplog.text


@pytest.mark.parametrize("compression", [None, grpc.Compression.Gzip], ids=["sent", "inflated"])
def test_the_size_limit(tmp_path, lane, compression):
    fits, over = request(1, load=100_000), request(1, load=100_001)
    with scripted_server(tmp_path, lane=lane, max_request_bytes=fits.ByteSize()) as scripted:
        code, _ = refusal(scripted.stub.Run, over, compression=compression)
        assert code is StatusCode.RESOURCE_EXHAUSTED
        assert first_output(scripted.stub.Run(fits, compression=compression)) == [2]


def test_the_default_limit_is_past_grpcs_own(scripted):
    assert first_output(scripted.stub.Run(request(1, load=5 * 2**20))) == [2]


def test_a_call_that_half_closes_without_a_message_is_answered(scripted, lane):
    code, _ = refusal(scripted.channel.stream_unary(RUN), iter([]), timeout=PATIENCE)
    assert code is StatusCode.INVALID_ARGUMENT


def test_an_unknown_method_is_unimplemented(scripted):
    assert refusal(scripted.channel.unary_unary(RUN + "ning"), b"")[0] is StatusCode.UNIMPLEMENTED


def test_long_error_text_is_cut_and_keeps_its_code(scripted):
    code, text = refusal(scripted.stub.Run, request(RANT))
    assert (code, text[:8], text[-3:]) == (StatusCode.INVALID_ARGUMENT, "é%\n?é%\n?", "...")
    assert len(text.encode()) <= MAX_ERROR_BYTES + 3
    code, text = refusal(scripted.stub.Run, request(1, fetches=["🚗" * 50_000]))
    assert (code, text[:17]) == (StatusCode.INVALID_ARGUMENT, "unknown output '🚗")


def test_a_fault_of_ours_is_logged_and_not_shown(scripted, caplog):
    with mock.patch.object(scripted.server.gateway, "submit", side_effect=KeyError("private")):
        told = refusal(scripted.stub.Run, request(1))
    assert told == (StatusCode.INTERNAL, "the server failed; its log has the cause")
    assert "KeyError: 'private'" in caplog.text
    assert first_output(scripted.stub.Run(request(1))) == [2]


def test_the_number_of_threads_does_not_bound_a_batch(tmp_path, lane):
    batching = {"max_batch_size": 100, "batch_timeout_ms": 60_000}
    with scripted_server(tmp_path, lane=lane, batching=batching) as scripted:
        calls = [scripted.stub.Run.future(request(n), PATIENCE) for n in range(100)]
        assert {call.result().metadata.batch_size for call in calls} == {100}


@pytest.mark.parametrize("lane", [True], ids=["lane"])
def test_thousands_of_calls_outlast_a_stall(scripted):
    """Past 1,000 pending calls, gRPC's default is to cancel some, and past 3,000, all."""
    stalled, may_go_on, submit = (
        threading.Event(),
        threading.Event(),
        scripted.server.gateway.submit,
    )

    def stall(*arguments):
        stalled.set()
        assert may_go_on.wait(100)
        return submit(*arguments)

    async def flood():
        async with grpc.aio.insecure_channel(scripted.address) as channel:
            stub = InferenceStub(channel)
            await channel.channel_ready()
            calls = [stub.Run(request(n)) for n in range(3500)]
            await asyncio.to_thread(stalled.wait, PATIENCE)
            # It is behind them on the connection, and a stalled lane does not hold it up.
            await channel.unary_unary("/carpool.v1.Inference/ListModels")(b"")
            may_go_on.set()
            return [first_output(reply) for reply in await asyncio.gather(*calls)]

    scripted.server.gateway.submit = stall
    assert asyncio.run(flood()) == [[2 * n] for n in range(3500)]


def test_stopping_answers_the_calls_in_flight(scripted):
    calls = [scripted.hold(), *(scripted.stub.Run.future(request(n)) for n in range(5))]
    scripted.wait_until_queued(5)
    stopping = scripted.start_stopping()
    # gRPC itself cancels a call that crosses its notice of the stop on the wire.
    assert refusal(scripted.stub.Run, request(9))[0] in (
        StatusCode.UNAVAILABLE,
        StatusCode.CANCELLED,
    )
    scripted.script.release()
    assert [first_output(call.result()) for call in calls] == [[2 * n] for n in (HOLD, *range(5))]
    stopping.join(PATIENCE)
    assert not stopping.is_alive()


def test_past_the_grace_calls_fail_and_a_late_reply_does_no_harm(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, shutdown_grace_s=0) as scripted:
        calls = [scripted.hold(), scripted.stub.Run.future(request(1))]
        scripted.wait_until_queued(1)
        stopping = scripted.start_stopping()
        assert [call.code() for call in calls] == [StatusCode.UNAVAILABLE] * 2
        scripted.script.release()
        stopping.join(PATIENCE)
        assert not stopping.is_alive()
