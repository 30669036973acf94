"""The cases of gRPC's doc/interop-test-descriptions.md, by their names, on Carpool's own service.

Left out are those for what the server does not do: compress replies, echo metadata, cache, report
load, or take Google's credentials.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from grpc import Compression, StatusCode

from carpool_protos.tensors import to_tensor
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.v1.inference_pb2_grpc import InferenceStub
from support.scripted import HOLD, OpenStream, first_output, refusal, request
from support.sessions import PATIENCE

LARGE = (271828, 314159)
SIZES = [(27182, 31415), (8, 9), (1828, 2653), (45904, 58979)]
SPECIAL = "\t\ntest with whitespace\r\nand Unicode BMP ☺ and non-BMP 😈\t\n"
REPEATS = 4  # The compiled transport reads a request in another way once it has seen its like.
compressions = pytest.mark.parametrize("compression", [Compression.Gzip, Compression.Deflate])


def exchange(sent, wanted, seed=0):
    """A request, and the payload of its response."""
    payload = np.random.default_rng(seed).integers(0, 16, (1, sent), np.uint8)
    feeds = [to_tensor("payload", payload), to_tensor("size", np.int32([wanted]))]
    return pb.RunRequest(model="mirror", feeds=feeds), np.resize(payload, wanted).tobytes()


def complaint(text):
    asked, _ = exchange(1, 1)
    asked.feeds.append(to_tensor("complaint", np.array([text], object)))
    return asked


def check_unary(stub, seed, **options):
    asked, expected = exchange(*LARGE, seed)
    assert stub.Run(asked, PATIENCE, **options).outputs[0].data == expected


def payloads(messages):
    return [outcome.response.outputs[0].data for each in messages for outcome in each.outcomes]


def check_streaming(served, **options):
    asked, expected = zip(*(exchange(*sizes) for sizes in SIZES), strict=True)
    messages = (pb.RunStreamRequest(requests=[each]) for each in asked)
    call = served.stub.RunStream(messages, PATIENCE, **options)
    assert (payloads(call), call.code()) == (list(expected), StatusCode.OK)


@contextmanager
def occupied(served):
    """What is asked of the scripted model within it must never run."""
    served.script.close_gate()
    held = served.hold()
    try:
        yield
        served.wait_until_queued(0)
    finally:
        served.script.release()
    held.result()
    assert first_output(served.stub.Run(request(2))) == [4]
    assert served.script.seen[-2:] == [HOLD, 2]


def test_empty_unary(served):
    live = served.channel.unary_unary("/inference.GRPCInferenceService/ServerLive")
    assert live(b"", PATIENCE) == b"\x08\x01"


def test_large_unary(served):
    for seed in range(REPEATS):
        check_unary(served.stub, seed)


@compressions
def test_client_compressed_unary(served, compression):
    for seed in range(REPEATS):
        check_unary(served.stub, seed, compression=compression)
        check_unary(served.stub, seed)


def test_client_streaming(served):
    check_streaming(served)


@compressions
def test_client_compressed_streaming(served, compression):
    check_streaming(served, compression=compression)


def test_server_streaming(served):
    asked, expected = zip(*(exchange(*sizes) for sizes in SIZES), strict=True)
    call = served.stub.RunStream(iter([pb.RunStreamRequest(requests=asked)]), PATIENCE)
    assert (payloads(call), call.code()) == (list(expected), StatusCode.OK)


def test_ping_pong(served):
    outbox = SimpleQueue()
    call = served.stub.RunStream(iter(outbox.get, None), PATIENCE)
    try:
        for sizes in SIZES:
            asked, expected = exchange(*sizes)
            outbox.put(pb.RunStreamRequest(requests=[asked]))
            assert payloads([next(call)]) == [expected]
    finally:
        outbox.put(None)
    assert (list(call), call.code()) == ([], StatusCode.OK)


def test_empty_stream(served):
    call = served.stub.RunStream(iter([]), PATIENCE)
    assert (list(call), call.code()) == ([], StatusCode.OK)


def test_custom_metadata_does_no_harm(served):
    metadata = [
        ("x-grpc-test-echo-initial", "test_initial_metadata_value"),
        ("x-grpc-test-echo-trailing-bin", b"\xab\xab\xab"),
    ]
    for seed in range(REPEATS):
        check_unary(served.stub, seed, metadata=metadata)
    check_streaming(served, metadata=metadata)


def test_status_code_and_message(served):
    told = refusal(served.stub.Run, complaint("test status message"), PATIENCE)
    assert told == (StatusCode.INVALID_ARGUMENT, "test status message")
    with OpenStream(served.channel) as stream:
        stream.send_bytes(b"\xff")
        assert stream.rest() == ([], StatusCode.INVALID_ARGUMENT)
        assert "RunStreamRequest" in stream.call.details()


def test_special_status_message(served):
    told = refusal(served.stub.Run, complaint(SPECIAL), PATIENCE)
    assert told == (StatusCode.INVALID_ARGUMENT, SPECIAL)


@pytest.mark.parametrize(
    "path",
    ["/carpool.v1.Inference/UnimplementedCall", "/grpc.testing.UnimplementedService/Call"],
    ids=["method", "service"],
)
def test_unimplemented(served, path):
    assert refusal(served.channel.unary_unary(path), b"", PATIENCE)[0] is StatusCode.UNIMPLEMENTED


def test_cancel_after_begin(served, caplog):
    with OpenStream(served.channel) as stream:
        stream.call.cancel()
        assert stream.rest() == ([], StatusCode.CANCELLED)
    check_streaming(served)
    assert "ERROR" not in caplog.text


def test_cancel_after_first_response(served):
    with OpenStream(served.channel) as stream:
        stream.send(request(1))
        assert stream.take(1) == [(0, [2])]
        with occupied(served):
            stream.send(request(3))
            served.wait_until_queued(1)
            stream.call.cancel()
            assert stream.rest() == ([], StatusCode.CANCELLED)


def test_timeout_on_sleeping_server(served):
    with OpenStream(served.channel, timeout=0.001) as stream:
        assert stream.rest() == ([], StatusCode.DEADLINE_EXCEEDED)
    check_streaming(served)


def test_concurrent_large_unary(served):
    with ThreadPoolExecutor(32) as callers:
        list(callers.map(lambda seed: check_unary(served.stub, seed), range(100)))


def test_channel_soak(served):
    for seed in range(10):
        options = [("grpc.use_local_subchannel_pool", 1)]
        with grpc.insecure_channel(served.address, options) as channel:
            check_unary(InferenceStub(channel), seed)
