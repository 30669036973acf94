"""`Run` and the describing methods, through the plain generated stub, on both transports."""

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from carpool_protos.tensors import from_tensor, to_tensor
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.v1.inference_pb2_grpc import InferenceStub
from support.scripted import (
    BLAME,
    LOSE_A_ROW,
    RAISE,
    first_output,
    refusal,
    request,
    scripted_server,
)
from support.servers import serving
from support.tensors import DTYPES, SHAPES, assert_identical, awkward, echo_models

# The second of equal requests is learned as a template, and the third is decoded by it.
REPEATS = range(3)


@pytest.fixture(scope="module", params=[True, False], ids=["compiled", "python"])
def echo(request, tmp_path_factory):
    models = echo_models(tmp_path_factory.mktemp("echo"))
    with (
        serving(*models, lane=request.param, max_request_bytes=2**20) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        stub = InferenceStub(channel)
        yield lambda model, tensor: stub.Run(pb.RunRequest(model=model, feeds=[tensor])).outputs[0]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_as_scalar_empty_and_full(echo, dtype):
    for array in [awkward(dtype, shape) for shape in SHAPES for _ in REPEATS]:
        output = echo(dtype, to_tensor("x", array))
        assert (output.name, pb.DataType.Name(output.dtype)) == ("y", f"DATA_TYPE_{dtype.upper()}")
        assert_identical(from_tensor(output), array)


def test_text_and_bytes_stand_in_for_each_other(echo):
    text = to_tensor("x", np.array(["é\0"], object))
    assert from_tensor(echo("bytes", text)).tolist() == [b"\xc3\xa9\0"]
    assert from_tensor(echo("string", to_tensor("x", np.array([b"\xc3\xa9"])))).tolist() == ["é"]


@pytest.mark.parametrize("dtype", [pb.DATA_TYPE_STRING, pb.DATA_TYPE_BYTES])
def test_a_text_input_refuses_bad_utf8(echo, dtype):
    code, text = refusal(echo, "string", pb.Tensor(name="x", dtype=dtype, strings=[b"\xff"]))
    assert code is StatusCode.INVALID_ARGUMENT
    assert "'x' is not valid UTF-8" in text


def test_strings_count_as_decoded(echo):
    def empty(count):
        return to_tensor("x", np.full(count, b"", object))

    assert len(echo("bytes", empty(15_000)).strings) == 15_000
    code, text = refusal(echo, "bytes", empty(16_000))
    assert code is StatusCode.RESOURCE_EXHAUSTED
    assert "once decoded, and the limit is 1048576" in text


def test_a_reply_has_the_fetches_in_order_the_version_and_the_id(scripted):
    for number in REPEATS:
        reply = scripted.stub.Run(request(number, 5, fetches=["z", "y"], id=f"é{number}"))
        assert [output.name for output in reply.outputs] == ["z", "y"]
        assert (first_output(reply), reply.version) == ([-2 * number, -10], 1)
        assert reply.id == f"é{number}"


def test_waiting_requests_share_a_run_and_are_told_so(tmp_path, lane):
    batching = {"batch_timeout_ms": 0, "allowed_batch_sizes": [1, 8], "max_batch_size": 8}
    with scripted_server(tmp_path, lane=lane, batching=batching) as scripted:
        scripted.hold()
        calls = [scripted.stub.Run.future(request(*rows)) for rows in ([1], [2, 3, 4])]
        scripted.wait_until_queued(4)
        scripted.script.release()
        small, large = (call.result() for call in calls)
    assert (first_output(small), first_output(large)) == ([2], [4, 6, 8])
    told = small.metadata
    assert (told.batch_size, told.padding_rows, told.reruns) == (4, 4, 0)
    assert told.queue_seconds > 0
    assert told.compute_seconds == large.metadata.compute_seconds > 0
    assert told.cost_seconds == pytest.approx(told.compute_seconds / 4)


def fed(*tensors):
    return pb.RunRequest(model="m", feeds=tensors)


def x(**fields):
    usual = {"name": "x", "dtype": pb.DATA_TYPE_FLOAT32, "shape": [1], "data": bytes(4)}
    return pb.Tensor(**usual | fields)


TWO_ROWS = to_tensor("load", np.zeros((2, 1), np.uint8))
MISTAKES = {
    StatusCode.INVALID_ARGUMENT: [
        (fed(x(name="w")), "unknown input 'w'; expected 'load', 'x'"),
        (fed(), "input 'x' (float32[?]) is missing"),
        (fed(x(), x()), "input 'x' is given twice"),
        (fed(x(dtype=pb.DATA_TYPE_INT32)), "input 'x' has dtype int32, expected float32"),
        (fed(x(dtype=0)), "input 'x' has dtype 0"),
        (fed(x(dtype=99)), "input 'x' has dtype 99"),
        (fed(x(shape=[1, 1])), "input 'x' has shape [1, 1], expected [?]"),
        (fed(x(shape=[-1])), "input 'x' has a negative dimension"),
        (fed(x(shape=[1] * 33)), "input 'x' has 33 dimensions"),
        (fed(x(shape=[2**62, 2**62, 0], data=b"")), "input 'x' has an impossibly large shape"),
        (fed(x(data=bytes(5))), "input 'x' has 5 bytes, expected 4 for float32[1]"),
        (fed(x(strings=[b"1"])), "input 'x' is float32 and has `strings`, expected `data`"),
        (fed(x(dtype=pb.DATA_TYPE_STRING)), "input 'x' is string and has `data`"),
        (fed(x(), TWO_ROWS), "input 'x' has 1 rows, expected 2 as in input 'load'"),
        (request(1, fetches=["w"]), "unknown output 'w'; expected 'y', 'z'"),
        (request(1, fetches=["y", "y"]), "asked for twice"),
        (request(1, signature="other"), "has no signature 'other'"),
        (request(BLAME), "x is no good"),
    ],
    StatusCode.NOT_FOUND: [
        (request(1, model="other"), "unknown model 'other'; this server has 'm'"),
        (request(1, version=0), "version 0 is not served"),
        (request(1, label="canary"), "has no label 'canary'"),
    ],
    StatusCode.PERMISSION_DENIED: [(request(1, targets=["init"]), "target")],
    StatusCode.RESOURCE_EXHAUSTED: [
        (fed(*[x()] * 4097), "has 4097 feeds; the most is 4096"),
        (request(1, fetches=["y"] * 4097), "has 4097 fetches"),
        (request(1, targets=["y"] * 4097), "has 4097 targets"),
    ],
    StatusCode.FAILED_PRECONDITION: [(request(LOSE_A_ROW, 1), "output 'y'")],
    StatusCode.INTERNAL: [(request(RAISE), "RuntimeError: out of order")],
}


@pytest.mark.parametrize("expected", MISTAKES, ids=lambda code: code.name)
def test_status_codes(scripted, expected):
    for mistake, words in MISTAKES[expected]:
        for _ in REPEATS:
            code, text = refusal(scripted.stub.Run, mistake)
            assert (code, words in text) == (expected, True), text
    assert scripted.metric("requests_total", status=expected.name) == 3 * len(MISTAKES[expected])
    assert first_output(scripted.stub.Run(request(1))) == [2]


def test_bytes_that_are_no_request(scripted):
    assert refusal(scripted.channel.unary_unary("/carpool.v1.Inference/Run"), b"\xff") == (
        StatusCode.INVALID_ARGUMENT,
        "the request is not a valid carpool.v1.RunRequest message",
    )


def test_a_full_queue_is_unavailable(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, batching={"max_queued_rows": 2}) as scripted:
        scripted.hold()
        queued = scripted.stub.Run.future(request(1, 2))
        scripted.wait_until_queued(2)
        assert refusal(scripted.stub.Run, request(3)) == (
            StatusCode.UNAVAILABLE,
            "the queue is full",
        )
        scripted.script.release()
        assert first_output(queued.result()) == [2, 4]


def test_a_loading_model_is_unavailable(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, loaded=False) as scripted:
        assert refusal(scripted.stub.Run, request(1))[0] is StatusCode.UNAVAILABLE
        describe = pb.DescribeModelRequest(model="m")
        assert refusal(scripted.stub.DescribeModel, describe)[0] is StatusCode.UNAVAILABLE


def test_a_draining_server_is_unavailable(scripted):
    scripted.server.gateway.draining = True
    told = refusal(scripted.stub.Run, request(1))
    scripted.server.gateway.draining = False
    assert told == (StatusCode.UNAVAILABLE, "the server is shutting down")


def test_a_higher_priority_goes_first(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, batching={"max_batch_size": 1}) as scripted:
        calls = [scripted.hold()]
        for priority in (-1, 0, 1):
            calls.append(scripted.stub.Run.future(request(10 + priority, priority=priority)))
            scripted.wait_until_queued(priority + 2)
        scripted.script.release()
        assert all(call.result() for call in calls)
        assert scripted.script.seen[1] == 11


def test_models_are_listed_and_described(scripted):
    (listed,) = scripted.stub.ListModels(pb.ListModelsRequest()).models
    assert listed == pb.ModelStatus(
        name="m", versions=[pb.VersionStatus(version=1, state=pb.VERSION_STATE_READY)]
    )
    model = scripted.stub.DescribeModel(pb.DescribeModelRequest(model="m"))
    assert (model.version, model.backend, model.max_request_bytes) == (1, "python", 128 * 2**20)
    (signature,) = model.signatures
    assert (signature.name, signature.batching_mode) == (model.default_signature, "batch")
    assert list(signature.inputs) == [
        pb.TensorDescription(name="x", dtype=pb.DATA_TYPE_FLOAT32, shape=[-1]),
        pb.TensorDescription(name="load", dtype=pb.DATA_TYPE_UINT8, shape=[-1, -1], optional=True),
    ]
    missing = pb.DescribeModelRequest(model="m", version=2)
    assert refusal(scripted.stub.DescribeModel, missing)[0] is StatusCode.NOT_FOUND
