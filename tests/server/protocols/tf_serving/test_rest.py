import gzip

import pytest

from support.kserve import python_model, rest
from support.models import half_plus_two
from support.servers import serving

HALF = "/v1/models/half/versions/1:predict"


def reply(server, path, body=None, **options):
    response = rest(server, path if path[0] == "/" else f"/v1/models/{path}", body, **options)
    assert response.status == 200, response.body
    assert response.headers["Content-Type"] == "application/json"
    return response


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ({"instances": [[1.0, 2.0], [5, 6]]}, {"predictions": [[2.5, 3], [4.5, 5]]}),
        ({"instances": [{"x": [1, 2]}, {"x": [5, 6]}]}, {"predictions": [[2.5, 3], [4.5, 5]]}),
        ({"inputs": [[1, 2]], "signature_name": "serving_default"}, {"outputs": [[2.5, 3]]}),
        ({"inputs": {"x": [[1, 2]], "extra": "is ignored"}}, {"outputs": [[2.5, 3]]}),
        ({"inputs": [1, 2, 5, 6]}, {"outputs": [[2.5, 3], [4.5, 5]]}),
    ],
)
def test_rows_and_columns(server, body, expected):
    assert reply(server, HALF, body).json == expected


def test_several_inputs_and_outputs(server):
    instances = [{"a": [2**62, 1], "b": "é"}, {"b": {"b64": "/wA="}, "a": [1, 2]}]
    assert reply(server, "pair:predict", {"instances": instances}).json["predictions"] == [
        {"sum": 2**62 + 1, "text": "é", "text_bytes": {"b64": "w6k="}},
        {"sum": 3, "text": {"b64": "/wA="}, "text_bytes": {"b64": "/wA="}},
    ]
    outputs = reply(server, "pair:predict", {"inputs": {"a": [[1, 2]], "b": ["x"]}}).json["outputs"]
    assert outputs == {"sum": [3], "text": ["x"], "text_bytes": [{"b64": "eA=="}]}


@pytest.mark.parametrize(
    ("dtype", "sent", "expected"),
    [
        ("float32", "[0.1,2,NaN,Infinity,-Infinity]", "[0.1,2.0,NaN,Infinity,-Infinity]"),
        ("float64", "[0.30000000000000004]", None),
        ("float16", "[0.5]", None),
        ("float32", "1.5", None),
        ("float32", "[]", None),
        ("int64", "[9223372036854775807,-9007199254740993]", None),
        ("uint64", "[18446744073709551615]", None),
        ("int32", "[1.0]", "[1]"),
        ("bool", "[true,false]", None),
        ("string", '["a\\u0000b","🚗"]', None),
        ("bytes", '{"b64":"aGk="}', '"hi"'),
        ("bytes", '[{"b64":"aG\\nk"}]', '["hi"]'),
    ],
)
def test_values_keep_their_exact_text(server, dtype, sent, expected):
    response = reply(server, f"{dtype}:predict", f'{{"inputs":{sent}}}'.encode())
    assert response.body.decode() == f'{{"outputs":{expected or sent}}}'


@pytest.mark.parametrize(
    ("encode", "headers"),
    [
        (bytes, {"Content-Type": "application/x-www-form-urlencoded"}),
        (gzip.compress, {"Content-Encoding": "gzip"}),
    ],
)
def test_bodies_as_curl_sends_them(server, encode, headers):
    response = reply(server, HALF, encode(b'{"instances": [[1, 2]]}'), headers=headers)
    assert response.json == {"predictions": [[2.5, 3]]}


@pytest.mark.parametrize(
    ("path", "y"),
    [("half:predict", 4), ("half/labels/stable:predict", 2.5), ("h%61lf%3Apredict", 4)],
)
def test_paths(server, path, y):
    assert reply(server, path, {"instances": [[1, 1]]}).json == {"predictions": [[y, y]]}


def test_classify_and_regress(server):
    body = {"examples": [{"x": 0.2}, {"x": [1, 1.0], "none": []}]}
    assert reply(server, "classifier:classify", body).body.decode() == (
        '{"results":[[["cat",2.1],["dög",-2.1]],[["cat",3.0],["dög",-3.0]]]}'
    )
    assert reply(server, "scorer:classify", body).json == {"results": [[["", 2.1]], [["", 3]]]}
    body = {"context": {"c": 4.0}, "examples": [{"x": 2}, {"s": ["a", {"b64": "/w=="}]}, {}]}
    assert reply(server, "both:regress", body | {"signature_name": "r"}).json == {
        "results": [104, 1004, 4]
    }


def test_status_metadata_and_the_list(server):
    status = {"state": "AVAILABLE", "status": {"error_code": "OK", "error_message": ""}}
    first, second = ({"version": number, **status} for number in "12")
    of_kserve = {"name": "half", "ready": True}
    assert reply(server, "half").json == {"model_version_status": [second, first], **of_kserve}
    for path in ("half/versions/1", "half/labels/stable"):
        assert reply(server, path).json == {"model_version_status": [first]}
    assert reply(server, "broken").json["model_version_status"][0]["state"] == "END"
    listed = {model.pop("name"): model for model in reply(server, "/v1/models").json["models"]}
    assert listed["half"] == {"model_version_status": [second, first], "labels": {"stable": "1"}}
    metadata = reply(server, "int8/versions/1/metadata").json
    assert metadata["model_spec"] == {"name": "int8", "version": "1", "signature_name": ""}
    assert metadata["metadata"]["signature_def"]["signature_def"]["serving_default"]["inputs"] == {
        "x": {"name": "x", "dtype": "DT_INT8", "tensor_shape": {"dim": [], "unknown_rank": True}}
    }


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("half:predict", {"instances": [[1, 2], [3]]}, 400, "input 'x' is ragged"),
        ("half:predict", {"instances": [["a", "b"]]}, 400, "input 'x' holds text"),
        ("half:predict", {"instances": [[1, {}]]}, 400, "input 'x' holds an object"),
        ("half:predict", {"instances": [1, 2]}, 400, "input 'x' has shape [2]"),
        ("half:predict", {"inputs": [1, 2, 3]}, 400, "input 'x' has shape [3]"),
        ("half:predict", {"instances": [{"z": 1}]}, 400, "unknown input 'z'"),
        ("half:predict", {"instances": [{"x": [1, 2]}, [1, 2]]}, 400, "instance 1 is not"),
        ("half:predict", {"instances": []}, 400, "No values in 'instances'"),
        ("half:predict", {"instances": {"x": 1}}, 400, "expected a list"),
        ("half:predict", {"instances": [1], "inputs": [1]}, 400, "not both"),
        ("half:predict", {"data": [1]}, 400, "Missing 'inputs' or 'instances' key"),
        ("half:predict", {"inputs": 1, "signature_name": 1}, 400, "'signature_name' is a number"),
        ("half:predict", {"inputs": 1, "signature_name": "s"}, 400, 'signature key "s" not found'),
        ("half:predict", b"", 400, "not valid JSON"),
        ("half:predict", b'{"inputs":' + b"[" * 5000, 400, "nested too deeply"),
        ("int8:predict", {"inputs": [1.5]}, 400, "input 'x' holds 1.5"),
        ("bytes:predict", {"inputs": {"b64": "!"}}, 400, "Unable to base64 decode"),
        ("pair:predict", {"instances": [1]}, 400, "must be an object"),
        ("pair:predict", {"inputs": {"a": [[1, 2]]}}, 400, "input 'b' (bytes[?]) is missing"),
        ("pair:predict", {"inputs": {"a": [[13, 0]], "b": [""]}}, 500, "unlucky"),
        ("complex64:predict", {"inputs": [1]}, 501, "JSON cannot hold input 'x'"),
        ("int64:predict", {"inputs": [0] * (2**17 + 1)}, 429, "the limit of 1048576"),
        ("regressor:regress", {}, 400, "needs 'examples'"),
        ("regressor:regress", {"examples": []}, 400, "Input is empty"),
        ("regressor:regress", {"examples": [1]}, 400, "example 0 is a number"),
        ("regressor:regress", {"examples": [{"x": [1, "a"]}]}, 400, "feature 'x' of example 0"),
        ("regressor:regress", {"examples": [{"x": 2**63}]}, 400, "does not fit int64"),
        ("m:predict", {"inputs": 1}, 404, "Servable not found for request: Latest(m)"),
        ("half/versions/7:predict", {"inputs": 1}, 404, "Specific(half, 7)"),
        ("half/labels/x:predict", {"inputs": 1}, 400, "Unrecognized servable version label"),
        ("m", None, 404, "Could not find any versions of model m"),
        ("m/metadata", None, 404, "Latest(m)"),
        ("half:predict", None, 400, "Malformed request: GET"),
        ("half", {}, 400, "Malformed request: POST"),
        ("half:explain", {}, 400, "Malformed request"),
        ("half/versions/x", None, 400, "Malformed request"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_errors(server, path, body, status, words):
    response = rest(server, f"/v1/models/{path}", body)
    assert (response.status, list(response.json)) == (status, ["error"])
    assert words in response.json["error"]


_SUMMARY = """
import numpy as np
from carpool_server import TensorSpec

class Model:
    inputs = {"x": TensorSpec("float32", (None, 1)), "k": TensorSpec("float32", (), optional=True)}
    outputs = {"y": TensorSpec("float32", (None, 1)), "total": TensorSpec("float32", ())}

    def run(self, x, k=1):
        return {"y": x * k, "total": np.array(x.sum())}
"""


def test_flat_rows_an_optional_input_and_an_output_without_rows(tmp_path):
    half = half_plus_two(tmp_path / "half.onnx", width=1)
    with serving(half, python_model(tmp_path / "sum", _SUMMARY)) as server:
        flat = reply(server, "half:predict", {"instances": [1.0, 2.0, 5.0]}).json
        whole = reply(server, "sum:predict", {"inputs": [[1], [2]]}).json
        by_row = rest(server, "/v1/models/sum:predict", {"instances": [[1], [2]]})
    assert flat == {"predictions": [[2.5], [3], [4.5]]}
    assert whole == {"outputs": {"y": [[1], [2]], "total": 3}}
    assert by_row.status == 400
    assert "send 'inputs' in place of 'instances'" in by_row.json["error"]
