"""Messages that tritonclient's helpers would not build, sent with its generated stubs."""

import subprocess
import sys
from unittest import mock

import grpc
import numpy as np
import pytest
from google.protobuf.descriptor_pb2 import DescriptorProto, ServiceDescriptorProto
from tritonclient.grpc import service_pb2 as pb
from tritonclient.grpc.service_pb2_grpc import GRPCInferenceServiceStub
from tritonclient.utils import np_to_triton_dtype

from carpool_server.protocols.common import wire
from carpool_server.protocols.kserve.messages import SERVICE
from support.kserve import SAMPLES, python_model
from support.servers import serving

FIELDS = {
    **dict.fromkeys(["int8", "int16", "int32"], "int"),
    **dict.fromkeys(["uint8", "uint16", "uint32"], "uint"),
    **{name: name for name in ["bool", "int64", "uint64", "bytes"]},
    "float32": "fp32",
    "float64": "fp64",
}


@pytest.fixture
def stub(servers, lane):
    with grpc.insecure_channel(servers[lane].grpc_address) as channel:
        yield GRPCInferenceServiceStub(channel)


def request(model, datatype, shape, raw=(), **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents or None}
    return pb.ModelInferRequest(model_name=model, inputs=[tensor], raw_input_contents=raw)


@pytest.mark.parametrize("dtype", FIELDS)
def test_typed_contents_get_a_typed_reply(stub, dtype):
    x, field = SAMPLES[dtype], f"{FIELDS[dtype]}_contents"
    sent = request(dtype, np_to_triton_dtype(x.dtype), x.shape, **{field: x.ravel().tolist()})
    for _ in range(3):
        reply = stub.ModelInfer(sent)
        assert not reply.raw_output_contents
        assert reply.outputs[0].shape == list(x.shape)
        assert (
            reply.outputs[0].contents.SerializeToString()
            == sent.inputs[0].contents.SerializeToString()
        )


@pytest.mark.parametrize(("dtype", "always_raw"), [("float16", False), ("float32", True)])
def test_a_typed_request_can_get_a_raw_reply(tmp_path, dtype, always_raw):
    source = f"""
from carpool_server import TensorSpec

class Model:
    inputs = {{"x": TensorSpec("float32", (None,))}}
    outputs = {{"y": TensorSpec("{dtype}", (None,))}}

    def run(self, x):
        return {{"y": x.astype("{dtype}")}}
"""
    with (
        serving(python_model(tmp_path / "m", source), triton={"always_raw": always_raw}) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        sent = request("m", "FP32", [2], fp32_contents=[1, 2])
        reply = GRPCInferenceServiceStub(channel).ModelInfer(sent)
    assert reply.raw_output_contents == [np.array([1, 2], dtype).tobytes()]


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        (request("int8", "INT8", [1, 1], int_contents=[128]), "'x' holds 128"),
        (request("uint16", "UINT16", [1, 1], uint_contents=[65536]), "'x' holds 65536"),
        (request("int8", "INT8", [1, 1], int64_contents=[1]), "expected `int_contents`"),
        (request("int8", "INT8", [1, 2], int_contents=[1]), "'x' has 1 values, expected 2"),
        (request("int8", "INT8", [1, 1], [b"1"], int_contents=[1]), "cannot go with"),
        (request("int8", "INT8", [1, 1], [b"1", b"2"]), "has 2 entries, expected 1"),
        (request("int8", "INT8", [1, 2], [b"1"]), "'x' has 1 bytes, expected 2"),
        (request("int8", "INT8", [-1, -1], [b"1"]), "negative dimension"),
        (request("int8", "int8", [1, 1], [b"1"]), "expected one of BOOL, INT8"),
        (request("float16", "FP16", [1, 1], bytes_contents=[b"12"]), "`raw_input_contents` only"),
        (request("bytes", "BYTES", [1, 1], [b"\5\0\0\0ab"]), "'x' is not the 1 strings"),
        (request("bytes", "BYTES", [1, 1], [b"\1\0\0\0ab"]), "'x' is not the 1 strings"),
        (request("bytes", "BYTES", [1, 2], [b"\1\0\0\0a"]), "'x' is not the 2 strings"),
    ],
)
def test_faulty_tensors_are_named(stub, sent, words):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(sent)
    assert caught.value.code() is grpc.StatusCode.INVALID_ARGUMENT
    assert words in caught.value.details()


@pytest.mark.parametrize(
    "sent",
    [
        request("float32", "FP32", [2**32, 2**32], [b""]),
        request("float32", "FP32", [2**20, 2**20], fp32_contents=[1]),
        request("bytes", "BYTES", [1, 2**40], [b""]),
        # An eighth of the limit's eight-byte numbers and one more, each sent as one byte.
        request("int64", "INT64", [1, 2**18 + 1], int64_contents=[0] * (2**18 + 1)),
    ],
)
def test_what_would_decode_past_the_limit_is_refused(stub, sent):
    with pytest.raises(grpc.RpcError) as caught:
        stub.ModelInfer(sent)
    assert caught.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert "input 'x'" in caught.value.details()


def test_a_failure_on_a_stream_carries_the_id(stub):
    sent = [request("int8", "INT8", [1, 1], [data]) for data in (b"12", b"1")]
    sent[0].id = "first"
    failed, served = stub.ModelStreamInfer(iter(sent))
    assert (failed.infer_response.id, served.error_message) == ("first", "")
    assert "2 bytes" in failed.error_message
    assert served.infer_response.raw_output_contents == [b"1"]


def test_a_request_of_too_many_parts_fails_alone_on_its_stream(stub):
    sent = [request("int8", "INT8", [1, 1], [b"1"]) for _ in range(2)]
    sent[0].inputs[0].shape.extend([1] * 2**20)
    failed, served = stub.ModelStreamInfer(iter(sent))
    assert "more than 1048576" in failed.error_message
    assert served.infer_response.raw_output_contents == [b"1"]


def test_a_repeated_header_is_not_parsed_again(stub):
    def echoed(n):
        sent = request("uint8", "UINT8", [1, 77], [bytes([n]) * 77])
        sent.id = f"id{n}"
        reply = stub.ModelInfer(sent)
        return reply.id, reply.raw_output_contents[0][0]

    for n in range(3):
        echoed(n)
    with mock.patch.object(wire, "parse", side_effect=AssertionError):
        assert echoed(7) == ("id7", 7)


def test_our_descriptors_are_tritonclients():
    def shape_of(descriptor):
        fields = {
            (f.name, f.number, f.type, f.label, f.type_name, f.HasField("oneof_index"))
            for f in descriptor.field
        }
        return fields, {nested.name: shape_of(nested) for nested in descriptor.nested_type}

    def proto(descriptor, kind):
        descriptor.CopyToProto(copy := kind())
        return copy

    for name, message in SERVICE.file.message_types_by_name.items():
        ours = proto(message, DescriptorProto)
        theirs = proto(pb.DESCRIPTOR.message_types_by_name[name], DescriptorProto)
        (our_fields, our_nested), (their_fields, their_nested) = shape_of(ours), shape_of(theirs)
        reserved = {n for span in ours.reserved_range for n in range(span.start, span.end)}
        assert our_fields == {field for field in their_fields if field[1] not in reserved}
        assert all(their_nested[nested] == shape for nested, shape in our_nested.items())

    def methods(service):
        return {
            (
                service.full_name,
                m.name,
                m.input_type,
                m.output_type,
                m.client_streaming,
                m.server_streaming,
            )
            for m in proto(service, ServiceDescriptorProto).method
        }

    assert len(SERVICE.methods) == 12
    assert methods(SERVICE) <= methods(pb.DESCRIPTOR.services_by_name[SERVICE.name])


@pytest.mark.parametrize("order", [1, -1])
def test_it_imports_beside_tritonclient_in_either_order(order):
    imports = [
        "import carpool_client, carpool_server.protocols.kserve.messages as ours",
        "import tritonclient.grpc.service_pb2 as theirs",
    ]
    payload = "ours.InferRequest(id='7').SerializeToString()"
    exchange = f"print(theirs.ModelInferRequest.FromString({payload}).id)"
    script = "\n".join([*imports[::order], exchange])
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "7\n"
