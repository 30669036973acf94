"""Whatever is sent, the caller is blamed or served: the server never reports a fault of its own."""

import contextlib
import json
from urllib.parse import quote

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import InvalidInput
from carpool_server.dropin.tf_serving.model_config import configured_models
from carpool_server.protocols.tf_serving import messages as pb
from support.kserve import rest
from support.tf_serving import WIRE_TYPES, examples, predict_request, spec, stub_for

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)

INT64 = st.integers(-1, 3) | st.integers(-(2**63), 2**63 - 1)
INT32 = st.integers(-(2**31), 2**31 - 1)
FIELDS = {
    "tensor_content": st.binary(max_size=9),
    **dict.fromkeys(["float_val", "scomplex_val"], st.lists(st.floats(width=32), max_size=5)),
    **dict.fromkeys(["double_val", "dcomplex_val"], st.lists(st.floats(), max_size=5)),
    **dict.fromkeys(["int_val", "half_val"], st.lists(INT32, max_size=3)),
    "int64_val": st.lists(INT64, max_size=3),
    "uint32_val": st.lists(st.integers(0, 2**32 - 1), max_size=3),
    "uint64_val": st.lists(st.integers(0, 2**64 - 1), max_size=3),
    "bool_val": st.lists(st.booleans(), max_size=3),
    "string_val": st.lists(st.binary(max_size=3), max_size=3),
}
TASK = {"model_spec": spec("both", signature_name="r"), "method_name": "tensorflow/serving/regress"}
VALID = {
    "Predict": predict_request(spec("half", 1), ["y"], x=np.float32([[1, 2]])),
    "Classify": pb.ClassificationRequest(model_spec=spec("classifier"), input=examples(1, 2)),
    "Regress": pb.RegressionRequest(model_spec=spec("regressor"), input=examples(1, 2)),
    "MultiInference": pb.MultiInferenceRequest(tasks=[TASK], input=examples(1)),
    "GetModelMetadata": pb.GetModelMetadataRequest(
        model_spec=spec("half", 1), metadata_field=["signature_def"]
    ),
    "GetModelStatus": pb.GetModelStatusRequest(model_spec=spec("half", 1)),
}
TEXT = st.text(st.characters(), max_size=4)
KEYS = st.sampled_from(["x", "a", "b", "b64"]) | TEXT
SCALARS = st.none() | st.booleans() | INT64 | st.integers(-(2**1100), 2**1100) | st.floats() | TEXT
JSON = st.recursive(
    SCALARS, lambda x: st.lists(x, max_size=3) | st.dictionaries(KEYS, x, max_size=2), max_leaves=6
)
OBJECTS = st.dictionaries(KEYS, JSON, max_size=2)


@pytest.fixture(scope="module")
def calls(servers):
    with stub_for(servers[True]) as stub:
        yield stub.raw


def assert_not_our_fault(call, payload):
    try:
        call(payload, timeout=30)
    except grpc.RpcError as error:
        code = error.code().name
    else:
        code = "OK"
    assert code not in ("INTERNAL", "UNKNOWN", "DEADLINE_EXCEEDED")


@seeded
@given(st.sampled_from([*WIRE_TYPES, "string"]), st.lists(INT64, max_size=3), st.data())
def test_any_tensor(calls, model, shape, data):
    name, own_field, _ = WIRE_TYPES.get(model, WIRE_TYPES["bytes"])
    fields = data.draw(st.sets(st.sampled_from([own_field, "tensor_content", "float_val"])))
    proto = pb.TensorProto(
        dtype=data.draw(st.just(name) | st.integers(-1, 40)),
        tensor_shape={"dim": [{"size": size} for size in shape]},
        **{field: data.draw(FIELDS[field]) for field in sorted(fields)},
    )
    assert_not_our_fault(calls["Predict"], predict_request(model, x=proto).SerializeToString())


@pytest.mark.parametrize("method", VALID)
@seeded
@given(st.integers(0, 200), st.integers(0, 3), st.binary(max_size=3))
def test_any_damage_to_a_message(calls, method, position, removed, inserted):
    payload = VALID[method].SerializeToString()
    position %= len(payload)
    damaged = payload[:position] + inserted + payload[position + removed :]
    for _ in range(3 if method == "Predict" else 1):  # The third is decoded from a template.
        assert_not_our_fault(calls[method], damaged)


@seeded
@given(
    st.sampled_from(["half", "pair", "bytes", "string", "bool", "uint64", "bfloat16"]),
    st.sampled_from(["instances", "inputs"]),
    JSON | st.lists(OBJECTS, max_size=2),
    st.just("") | SCALARS,
)
def test_any_json_to_predict(servers, model, key, value, signature):
    body = json.dumps({key: value, "signature_name": signature}).encode()
    assert rest(servers[True], f"/v1/models/{model}:predict", body).status in (200, 400, 429)


@seeded
@given(
    st.sampled_from(["regressor:regress", "classifier:classify"]),
    st.lists(OBJECTS) | JSON,
    OBJECTS | JSON,
)
def test_any_json_as_examples(servers, path, listed, context):
    body = json.dumps({"examples": listed, "context": context}).encode()
    assert rest(servers[True], f"/v1/models/{path}", body).status in (200, 400)


@seeded
@given(
    st.lists(
        st.sampled_from(["half", "/", "/versions/", "/labels/", ":predict", "/metadata", "%ff"])
        | st.integers(0, 10**25).map(str)
        | st.binary(max_size=3).map(quote),
        max_size=5,
    ),
    st.none() | st.binary(max_size=20),
)
def test_any_path_and_bytes(servers, parts, body):
    assert rest(servers[True], "/v1/models/" + "".join(parts), body).status in (200, 400, 404)


@seeded
@given(
    st.text(max_size=3),
    st.tuples(st.sampled_from(["", "/", "~", "a://"]), st.text(max_size=3)).map("".join),
    st.dictionaries(st.text(max_size=2), INT64, max_size=2),
    st.lists(INT64, max_size=2).map(lambda versions: {"specific": {"versions": versions}})
    | st.integers(0, 2**32 - 1).map(lambda count: {"latest": {"num_versions": count}}),
)
def test_any_model_config(name, path, labels, policy):
    model = {"name": name, "base_path": path, "model_platform": "tensorflow"}
    listed = [model | {"version_labels": labels, "model_version_policy": policy}]
    with contextlib.suppress(InvalidInput):
        models = configured_models(pb.ModelServerConfig(model_config_list={"config": listed}))
        assert models[name].versions.labels == labels
