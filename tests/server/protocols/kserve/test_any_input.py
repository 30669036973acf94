"""Whatever is sent, the caller is blamed or served: the server never reports a fault of its own."""

import json

import grpc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient.grpc import service_pb2 as pb

from carpool_server.protocols.kserve.messages import SERVICE
from support.kserve import rest

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

DATATYPES = {
    "bool": "BOOL",
    "int8": "INT8",
    "uint64": "UINT64",
    "bfloat16": "BF16",
    "float32": "FP32",
    "bytes": "BYTES",
}
KEYS = st.sampled_from(
    [
        "priority",
        "timeout",
        "signature",
        "classification",
        "binary_data",
        "binary_data_size",
        "binary_data_output",
    ]
)
INT64 = st.integers(-(2**63), 2**63 - 1)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-2, 9)
    | st.integers(-(2**1100), 2**1100)
    | st.floats()
    | st.text(max_size=3)
)
JSON = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x, max_size=2), max_leaves=6
)
PLACES = st.sampled_from(
    [
        *([key] for key in ("id", "inputs", "outputs", "parameters")),
        *(["inputs", 0, key] for key in ("name", "shape", "datatype", "data", "parameters")),
        *(["inputs", 0, key, 0] for key in ("shape", "data")),
        *(["outputs", 0, key] for key in ("name", "parameters")),
        ["inputs", 0],
        ["outputs", 0, "parameters", "classification"],
        ["parameters", "priority"],
        ["parameters", "timeout"],
    ]
)
CONTENTS = st.fixed_dictionaries(
    {},
    optional={
        "int_contents": st.lists(st.integers(-200, 200), max_size=2),
        "fp32_contents": st.lists(st.floats(width=32), max_size=2),
        "bytes_contents": st.lists(st.binary(max_size=2), max_size=2),
    },
)
PARAMETERS = st.dictionaries(
    KEYS,
    st.one_of(
        st.just({}),
        st.fixed_dictionaries({"int64_param": st.integers(0, 3) | INT64}),
        st.fixed_dictionaries({"double_param": st.floats()}),
        st.fixed_dictionaries({"string_param": st.text(max_size=2)}),
    ),
    max_size=1,
)


@pytest.fixture(scope="module")
def running(servers):
    with grpc.insecure_channel(servers[True].grpc_address) as channel:
        yield servers[True], channel


def assert_no_fault(channel, method, payload):
    try:
        channel.unary_unary(f"/{SERVICE.full_name}/{method}")(payload, timeout=30)
    except grpc.RpcError as error:
        if error.code().name in ("INTERNAL", "UNKNOWN", "DEADLINE_EXCEEDED"):
            raise


def assert_blamed_or_served(reply):
    assert reply.status == 200 or (reply.status != 500 and reply.json["error"])


@st.composite
def damaged(draw, payload):
    start = draw(st.integers(0, len(payload)))
    return (
        payload[:start] + draw(st.binary(max_size=3)) + payload[start + draw(st.integers(0, 3)) :]
    )


@st.composite
def messages(draw):
    model = draw(st.sampled_from(sorted(DATATYPES)))
    raw = draw(st.lists(st.sampled_from([b"", b"1", b"12", bytes(4), bytes(8)]), max_size=1))
    tensor = {
        "name": "x",
        "datatype": DATATYPES[model],
        "shape": draw(
            st.just([1, 1]) | st.lists(st.integers(0, 2) | INT64, min_size=2, max_size=2)
        ),
        "contents": None if raw else draw(CONTENTS),
    }
    return pb.ModelInferRequest(
        model_name=model,
        inputs=[tensor],
        raw_input_contents=raw,
        parameters=draw(PARAMETERS),
        outputs=[{"name": "y", "parameters": draw(PARAMETERS)}],
    ).SerializeToString()


@seeded
@given(messages() | messages().flatmap(damaged))
def test_any_infer_message(running, payload):
    for _ in range(3):  # The third is decoded from a template, if there can be one.
        assert_no_fault(running[1], "ModelInfer", payload)


@seeded
@given(
    st.sampled_from([m.name for m in SERVICE.methods if not m.client_streaming]),
    st.binary() | damaged(b"\n\4half\x12\0011"),
)
def test_any_bytes_to_any_method(running, method, payload):
    assert_no_fault(running[1], method, payload)


@settings(seeded, max_examples=300)
@given(st.sampled_from(sorted(DATATYPES)), PLACES, SCALARS | JSON)
def test_any_value_anywhere_in_the_json(running, model, place, value):
    data = ["a", "b"] if model == "bytes" else [0, 1]
    body = within = {
        "inputs": [{"name": "x", "datatype": DATATYPES[model], "shape": [1, 2], "data": data}],
        "outputs": [{"name": "y", "parameters": {}}],
        "parameters": {},
    }
    for key in place[:-1]:
        within = within[key]
    within[place[-1]] = value
    assert_blamed_or_served(rest(running[0], f"/v2/models/{model}/infer", body))


_HEAD = json.dumps(
    {
        "inputs": [
            {
                "name": "x",
                "datatype": "BYTES",
                "shape": [1, 1],
                "parameters": {"binary_data_size": 5},
            }
        ]
    }
).encode()


@seeded
@given(
    st.sampled_from(["models/bytes/infer", "models/half/infer", "repository/index"]),
    st.binary() | damaged(_HEAD + b"\1\0\0\0a"),
    st.fixed_dictionaries(
        {},
        optional={
            "Inference-Header-Content-Length": st.sampled_from([0, 1, len(_HEAD), "x"]),
            "Content-Encoding": st.sampled_from(["identity", "deflate"]),
        },
    ),
)
def test_any_body(running, path, body, headers):
    assert_blamed_or_served(rest(running[0], f"/v2/{path}", body, headers))
