"""Requests that weigh little and would decode to a great deal."""

import json
import urllib.error
import urllib.request
from functools import partial

import pytest
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import Code, InvalidInput, SessionError
from carpool_protos.v1 import inference_pb2 as pb
from carpool_server.protocols.common import json_body, wire
from carpool_server.protocols.kserve.grpc_codec import InferRequest
from carpool_server.protocols.tf_serving import json_tensors
from carpool_server.protocols.tf_serving.messages import MultiInferenceRequest, PredictRequest
from carpool_server.transports.compiled import _front
from support.scripted import refusal, scripted_server

RUN = "/carpool.v1.Inference/Run"
INFER = "/inference.GRPCInferenceService/ModelInfer"
PREDICT = "/tensorflow.serving.PredictionService/Predict"
MULTI_INFERENCE = "/tensorflow.serving.PredictionService/MultiInference"
# An unknown field that makes a message large enough to be counted.
BALLAST = wire.field_start(999, wire.MAX_FIELDS) + bytes(wire.MAX_FIELDS)


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("limits"), max_request_bytes=2**20) as running:
        yield running


def why_exhausted(scripted, path, message):
    code, text = refusal(scripted.channel.unary_unary(path), message.SerializeToString())
    assert code is StatusCode.RESOURCE_EXHAUSTED
    return text


def predict(**fields):
    return PredictRequest(model_spec={"name": "m"}, **fields)


def test_every_protocol_bounds_the_tensors_of_a_request(scripted):
    names = list(map(str, range(pb.LIMIT_NAMES_PER_REQUEST + 1)))
    tensors = [{"name": name} for name in names]
    for path, message in [
        (RUN, pb.RunRequest(feeds=tensors)),
        (INFER, InferRequest(inputs=tensors)),
        (INFER, InferRequest(outputs=tensors)),
        (PREDICT, predict(inputs={name: {} for name in names})),
        (PREDICT, predict(output_filter=names)),
        (MULTI_INFERENCE, MultiInferenceRequest(tasks=[{}] * len(names))),
    ]:
        assert "the most is 4096" in why_exhausted(scripted, path, message)
    url = f"http://{scripted.server.http_address}/v2/models/m/infer"
    with pytest.raises(urllib.error.HTTPError, match="413") as raised:
        urllib.request.urlopen(url, json.dumps({"inputs": tensors}).encode())
    with raised.value as response:
        assert b"the most is 4096" in response.read()


def test_every_protocol_counts_what_empty_strings_take(scripted):
    count = 2**14 + 1
    feed = {"name": "x", "shape": [count]}
    shape = {"dim": [{"size": count}]}
    for path, message in [
        (
            RUN,
            pb.RunRequest(feeds=[{**feed, "dtype": "DATA_TYPE_BYTES", "strings": [b""] * count}]),
        ),
        (INFER, InferRequest(inputs=[{**feed, "datatype": "BYTES"}])),
        (PREDICT, predict(inputs={"x": {"dtype": "DT_STRING", "tensor_shape": shape}})),
    ]:
        assert " 1048576" in why_exhausted(scripted, path, message)


@pytest.mark.parametrize(
    ("count", "message"),
    [
        ("MAX_FIELDS", pb.RunRequest(feeds=[{}] * 101)),
        ("MAX_FIELDS", pb.RunRequest(feeds=[{"strings": [b""] * 101}])),
        ("MAX_FIELDS", predict(inputs={"x": {"string_val": [b""] * 101}})),
        ("MAX_FIELDS", pb.RunRequest(feeds=[{"shape": [1] * 101}])),
        ("MAX_PACKED_INTEGERS", InferRequest(inputs=[{"contents": {"int64_contents": [1] * 101}}])),
        ("MAX_PACKED_INTEGERS", predict(inputs={"x": {"bool_val": [True] * 101}})),
    ],
    ids=range(6),
)
def test_a_message_of_too_many_parts_is_not_parsed(monkeypatch, count, message):
    payload = message.SerializeToString() + BALLAST
    monkeypatch.setattr(wire, "LANE_OBJECTS", 10)
    monkeypatch.setattr(wire, count, 100)
    with pytest.raises(SessionError, match="more than 100 ") as raised:
        wire.parse(type(message), payload)
    assert raised.value.code is Code.RESOURCE_EXHAUSTED
    monkeypatch.setattr(wire, count, 110)
    assert wire.parse(type(message), payload).ByteSize() == len(payload)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.integers(0, 60), st.binary(max_size=12))
def test_counting_changes_nothing_about_which_messages_are_valid(place, noise):
    valid = predict(inputs={"x": {"int_val": [1, -1], "string_val": [b"a"], "float_val": [1]}})
    payload = valid.SerializeToString()
    payload = payload[:place] + noise + payload[place + len(noise) :]
    outcomes = []
    for start in (b"", BALLAST):
        try:
            outcomes.append(wire.parse(PredictRequest, start + payload).model_spec.name)
        except InvalidInput:
            outcomes.append(None)
    assert outcomes[0] == outcomes[1]


def test_json_of_too_many_examples_is_refused_before_one_is_read():
    with pytest.raises(SessionError, match="more than 1048576 examples"):
        json_tensors.read_input({"examples": [None] * (wire.MAX_FIELDS + 1)})


def test_json_of_too_many_lists_or_too_deep_is_refused():
    with pytest.raises(SessionError, match="more than 8388608 lists and objects"):
        json_body.parse_object(b'{"a": [' + b"[]," * json_body.MAX_CONTAINERS + b"0]}")
    with pytest.raises(InvalidInput, match="nested too deeply"):
        json_body.parse_object(b'{"a":' + b"[" * 100_000)


_PIECES = [b"\x08\x01", b"\x0b", b"\x0c", b"\x0d1234", b"\x80", b"\xff" * 9, b"\x0e", b"\0"]
_MESSAGES = st.recursive(
    st.sampled_from(_PIECES) | st.binary(max_size=3),
    lambda inner: st.builds(
        lambda number, parts: wire.field_start(number, len(value := b"".join(parts))) + value,
        st.integers(1, 7),
        st.lists(inner, max_size=3),
    ),
)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(st.lists(_MESSAGES, max_size=4).map(b"".join), st.integers(0, 12))
def test_the_crate_counts_parts_as_python_does(payload, most):
    def outcome(count):
        try:
            return count(payload, most)
        except ValueError:
            return "damaged"

    for kind in (pb.RunRequest, InferRequest, PredictRequest):
        follow = wire.fields_to_follow(kind.DESCRIPTOR)
        assert outcome(_front.PartCounter(follow)) == outcome(partial(wire.count_parts, follow))
