import grpc
import numpy as np
import pytest

from carpool_server.protocols.tf_serving import messages as pb
from carpool_server.protocols.tf_serving import tensors
from support import scripted as script
from support.scripted import eventually, refusal, scripted_server
from support.servers import metric
from support.tensors import SHAPES, assert_identical, awkward
from support.tf_serving import (
    WIRE_TYPES,
    Stub,
    declared,
    predict_request,
    spec,
    stub_for,
    tensor,
    typed_array,
)

Status = grpc.StatusCode
X = np.float32([[1, 2]])
A, B = np.int64([[1, 2]]), np.array([b"b"], object)


def echo(stub, dtype, proto):
    return typed_array(stub.Predict(predict_request(dtype, x=proto)).outputs["y"], dtype)


@pytest.mark.parametrize("dtype", WIRE_TYPES)
def test_every_dtype_comes_back_in_its_typed_field(stub, dtype):
    for shape in SHAPES:
        for typed in (False, True):
            array = awkward(dtype, shape)
            assert_identical(echo(stub, dtype, tensor(array, typed)), array)


def test_a_model_of_text_takes_and_gives_utf8(stub):
    reply = stub.Predict(predict_request("string", x=np.array(["héllo"], object)))
    assert reply.outputs["y"].string_val == ["héllo".encode()]
    request = predict_request("string", x=np.array([b"\xff"], object))
    assert refusal(stub.Predict, request)[0] is Status.INVALID_ARGUMENT


@pytest.mark.parametrize(
    ("dtype", "shape", "data", "expected"),
    [
        ("float32", [4], {"float_val": [1, 2]}, [1, 2, 2, 2]),
        ("float32", [2], {}, [0, 0]),
        ("float32", [2], {"float_val": [1, 2, 3]}, [1, 2]),
        ("float32", [1], {"float_val": [1], "tensor_content": np.float32(7).tobytes()}, [7]),
        ("float32", [0], {"tensor_content": b"abc"}, []),
        ("complex64", [2], {"scomplex_val": [1, 2]}, [1 + 2j, 1 + 2j]),
        ("bool", [3], {"tensor_content": b"\0\1\xff"}, [False, True, True]),
        ("bytes", [3], {"string_val": [b"a", b"b\0"]}, [b"a", b"b\0", b"b\0"]),
        ("bytes", [2], {}, [b"", b""]),
        ("bytes", [3], {"tensor_content": b"\1\0\x82\1a" + b"z" * 130}, [b"a", b"", b"z" * 130]),
    ],
)
def test_tensorflows_rules_for_data(stub, dtype, shape, data, expected):
    assert echo(stub, dtype, declared(dtype, shape, **data)).tolist() == expected


@pytest.mark.parametrize(
    "inputs",
    [
        {"x": declared("float32", [2**40])},
        {"x": declared("float32", [2**18 + 1], float_val=[1])},
        {"x": declared("float32", [2**62, 2**62])},
        {"x": declared("bytes", [2**20])},
        {"x": declared("bytes", [2000], string_val=[b"x" * 1000])},
        {"x": declared("float32", [2**17 + 1]), "z": declared("float32", [2**17])},
    ],
)
def test_a_tiny_message_cannot_declare_a_huge_request(stub, inputs):
    code, text = refusal(stub.Predict, predict_request("float32", **inputs))
    assert code is Status.RESOURCE_EXHAUSTED
    assert text.startswith("input 'x' is")


def test_a_request_may_fill_the_limit(stub):
    assert echo(stub, "float32", declared("float32", [2**18], float_val=[1])).sum() == 2**18


@pytest.mark.parametrize(
    ("proto", "reason"),
    [
        (declared("float32", [2], tensor_content=b"1234"), "has 4 bytes, expected 8"),
        (declared("int8", [1], int_val=[200]), "200, which does not fit int8"),
        (declared("complex64", [2], scomplex_val=[1, 2, 3]), "half of a complex number"),
        (declared("bytes", [2], tensor_content=b"\1\5abc"), "does not hold 2 strings"),
        (declared("bytes", [2], tensor_content=b"\x80\x80"), "does not hold 2 strings"),
        (pb.TensorProto(dtype="DT_VARIANT"), "DT_VARIANT is not supported"),
        (pb.TensorProto(dtype=99), "99 is not supported"),
        (pb.TensorProto(dtype="DT_FLOAT", tensor_shape={"unknown_rank": True}), "unknown rank"),
    ],
)
def test_a_tensor_that_cannot_be_read(stub, proto, reason):
    code, text = refusal(stub.Predict, predict_request("float32", x=proto))
    assert code is Status.INVALID_ARGUMENT
    assert text.startswith("tensor parsing error: x")
    assert reason in text


@pytest.mark.parametrize(
    ("model", "version", "y"),
    [
        (spec("half"), 2, [4, 6]),
        (spec("half", 1), 1, [2.5, 3]),
        (spec("half", version_label="stable", signature_name="serving_default"), 1, [2.5, 3]),
    ],
)
def test_the_reply_says_what_ran(stub, model, version, y):
    reply = stub.Predict(predict_request(model, x=X))
    assert reply.outputs["y"].float_val == y
    assert reply.model_spec == pb.ModelSpec(
        **spec("half", version, signature_name="serving_default")
    )


def test_output_filter(stub):
    assert set(stub.Predict(predict_request("pair", a=A, b=B)).outputs) == {
        *("sum", "text", "text_bytes")
    }
    reply = stub.Predict(predict_request("pair", ["sum"], a=A, b=B))
    assert {name: proto.int64_val for name, proto in reply.outputs.items()} == {"sum": [3]}


@pytest.mark.parametrize(
    ("request_", "code", "start"),
    [
        (pb.PredictRequest(), "INVALID_ARGUMENT", "Missing ModelSpec"),
        (predict_request(""), "INVALID_ARGUMENT", "ModelSpec has no name specified"),
        (predict_request("m"), "NOT_FOUND", "Servable not found for request: Latest(m)"),
        (predict_request("broken"), "NOT_FOUND", "Servable not found for request: Latest(broken)"),
        (
            predict_request(spec("half", 7)),
            "NOT_FOUND",
            "Servable not found for request: Specific(half, 7)",
        ),
        (predict_request(spec("half", 0)), "NOT_FOUND", "Servable not found for request: Specific"),
        (
            predict_request(spec("half", version_label="x")),
            "INVALID_ARGUMENT",
            "Unrecognized servable version label: x",
        ),
        (
            predict_request(spec("half", signature_name="s")),
            "FAILED_PRECONDITION",
            'Serving signature key "s" not found.',
        ),
        (
            predict_request("both"),
            "FAILED_PRECONDITION",
            'Serving signature key "serving_default" not found.',
        ),
        (predict_request("pair", a=A), "INVALID_ARGUMENT", "input size does not match signature"),
        (predict_request("half", x=X, z=X), "INVALID_ARGUMENT", "input size does not match"),
        (predict_request("half", z=X), "INVALID_ARGUMENT", "input x not found in request"),
        (predict_request("half", ["z"], x=X), "INVALID_ARGUMENT", "output tensor alias not found"),
        (predict_request("half", ["y", "y"], x=X), "INVALID_ARGUMENT", "duplicate output tensor"),
        (
            predict_request("half", x=B),
            "INVALID_ARGUMENT",
            "Expects arg[0] to be float but string is provided",
        ),
        (predict_request("half", x=X[0]), "INVALID_ARGUMENT", "input 'x' has shape [2]"),
        (
            predict_request("half", x=declared("float32", [-1])),
            "INVALID_ARGUMENT",
            "input 'x' has a",
        ),
        (predict_request("pair", a=A * 13, b=B), "INTERNAL", "the model raised ValueError"),
    ],
)
def test_errors_have_tf_servings_codes_and_words(stub, request_, code, start):
    status, text = refusal(stub.Predict, request_)
    assert (status.name, text[: len(start)]) == (code, start)


def test_long_errors_are_cut(stub):
    _, text = refusal(stub.Predict, predict_request("é" * 5000))
    assert text.endswith("é...TRUNCATED")
    assert len(text.encode()) <= 1024 + len("...TRUNCATED")


@pytest.mark.parametrize("typed", [False, True])
def test_a_repeated_header_is_not_parsed_again_and_keeps_its_own_data(server, monkeypatch, typed):
    parsed, read = [], tensors.read_tensors
    monkeypatch.setattr(tensors, "read_tensors", lambda *a: parsed.append(1) or read(*a))
    with stub_for(server) as stub:
        for value in range(20):
            x = np.full(77, value, np.float32)
            assert_identical(echo(stub, "float32", tensor(x, typed)), x)
    assert len(parsed) <= 3


def test_content_wins_over_floats_however_often_they_come_together(server):
    with stub_for(server) as stub:
        for value in (0, 0, 0, 0, 5):
            both = declared("float32", [1], tensor_content=bytes(4), float_val=[value])
            assert echo(stub, "float32", both).tolist() == [0]


def test_each_refusal_is_counted_once(server):
    def refused():
        return metric(server, "carpool_requests_total", model="half", api="Predict")

    before = refused()
    with stub_for(server) as stub:
        refusal(stub.Predict, predict_request("half", x=declared("float32", [-1])))
        refusal(stub.Predict, predict_request("half", z=X))
    assert refused() == before + 2


def test_a_model_that_is_still_loading_at_start_is_unavailable(tmp_path):
    with scripted_server(tmp_path, loaded=False) as running:
        code, text = refusal(Stub(running.channel).Predict, predict_request("m", x=X[0]))
    assert (code, "Servable" in text) == (Status.UNAVAILABLE, False)


def test_a_cancelled_request_never_runs(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane) as running:
        held = running.hold()
        call = Stub(running.channel).Predict.future(predict_request("m", x=np.float32([5])))
        running.wait_until_queued(1)
        call.cancel()
        eventually(lambda: running.metric("dropped_total", reason="cancelled") == 1)
        running.script.release()
        held.result()
    assert running.script.seen == [script.HOLD]
