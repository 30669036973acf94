"""Bodies as people write them for curl."""

import gzip
import json
import zlib

import numpy as np
import pytest

from support.kserve import rest
from support.models import identity
from support.servers import serving

HALF = "/v2/models/half/infer"
LENGTH = "Inference-Header-Content-Length"


def body(data=(1, 2, 3), shape=(1, 3), datatype="FP32", **members):
    tensor = {"name": "x", "shape": shape, "datatype": datatype, "data": data}
    return json.dumps({"inputs": [tensor], **members}).encode()


def gzipped_body():
    # Without the time in its header: these bytes become test ids, which workers must agree on.
    return gzip.compress(body(), mtime=0)


def binary(size, tail):
    tensor = {"name": "x", "shape": [1, 3], "datatype": "FP32"}
    head = json.dumps({"inputs": [{**tensor, "parameters": {"binary_data_size": size}}]}).encode()
    return head + tail, {LENGTH: len(head)}


def test_the_whole_reply(server):
    reply = rest(server, HALF, body(id="é"))
    assert reply.headers["Content-Type"] == "application/json"
    assert LENGTH not in reply.headers
    assert reply.json == {
        "id": "é",
        "model_name": "half",
        "model_version": "2",
        "outputs": [{"name": "y", "datatype": "FP32", "shape": [1, 3], "data": [4.0, 6.0, 8.0]}],
    }


@pytest.mark.parametrize(
    ("sent", "headers"),
    [
        (body([[1, 2, 3]]), {}),
        (body(shape=[1.0, 3.0]), {}),
        (body([1.0, 2e0, 3]), {"Content-Type": "application/x-www-form-urlencoded"}),
        (body(), {"Content-Type": "text/plain; charset=latin-1"}),
        (b"\xef\xbb\xbf" + body().replace(b", ", b",\r\n\t") + b"\r\n", {}),
        (body(id=None, parameters=None, outputs=None), {}),
        (body(outputs=[], parameters={"priority": None, "content_type": "np"}), {}),
        (body(parameters={"sequence_id": 0, "sequence_start": False}), {}),
        (gzipped_body(), {"Content-Encoding": "GZIP"}),
        (zlib.compress(body()), {"Content-Encoding": "deflate"}),
        (body(), {LENGTH: len(body())}),
        binary(12, np.float32([1, 2, 3]).tobytes()),
    ],
)
def test_ways_to_write_one_request(server, sent, headers):
    assert rest(server, HALF, sent, headers).json["outputs"][0]["data"] == [4, 6, 8]


@pytest.mark.parametrize(
    ("model", "datatype", "text"),
    [
        ("int64", "INT64", b"[-9223372036854775808,9007199254740993,9223372036854775807]"),
        ("uint64", "UINT64", b"[0,9007199254740993,18446744073709551615]"),
        ("float32", "FP32", b"[0.1,3.4028235e+38,1e-45]"),
        ("float32", "FP32", b"[NaN,Infinity,-Infinity]"),
        ("float64", "FP64", b"[0.30000000000000004,5e-324,-0.0]"),
        ("bfloat16", "BF16", b"[1.0,-2.5,256.0]"),
        ("bool", "BOOL", b"[true,false,true]"),
    ],
)
def test_numbers_come_back_to_the_digit(server, model, datatype, text):
    sent = body("DATA", datatype=datatype).replace(b'"DATA"', text)
    assert b'"data":' + text in rest(server, f"/v2/models/{model}/infer", sent).body


@pytest.mark.parametrize(
    ("sent", "headers", "words"),
    [
        (body([[1, 2], [3]]), {}, "'x' is ragged"),
        (body([1, [2], 3]), {}, "'x' is ragged"),
        (body([1, "2", 3]), {}, "'x' holds text"),
        (body([1, {}, 3]), {}, "'x' holds an object"),
        (body([1, True, 3]), {}, "'x' holds true or false"),
        (body([1, 2, 1e39]), {}, "'x' holds 1e+39"),
        (body([1, 2]), {}, "'x' has 2 values, expected 3"),
        (body([[1, 2], [3, 4], [5, 6]], [2, 3]), {}, "'x' is nested as [3, 2]"),
        (body(None), {}, "'x' needs either `data`"),
        (body(shape="1,3"), {}, "'x' needs a `shape`"),
        (body(shape=[1, 3.5]), {}, "'x' needs a `shape`"),
        (body(shape=[-1, 3]), {}, "'x' has a negative dimension"),
        (body(datatype="float32"), {}, "'x' has datatype 'float32'"),
        (body(id=7), {}, "`id` of the request is a number, expected text"),
        (body(outputs=["y"]), {}, "`outputs[0]` must be an object"),
        (b'{"instances": [[1, 2, 3]]}', {}, "no `inputs`"),
        (b"", {}, "not valid JSON"),
        (body(), {"Content-Encoding": "gzip"}, "not valid gzip"),
        (gzipped_body()[:-4], {"Content-Encoding": "gzip"}, "not one whole gzip"),
        (body(), {"Content-Encoding": "br"}, "neither gzip nor deflate"),
        (body(), {LENGTH: "9999"}, LENGTH),
        (body(), {LENGTH: "-1"}, LENGTH),
        (*binary(12, bytes(8)), "8 bytes are left"),
        (*binary(12, bytes(13)), "1 bytes that belong to no input"),
        (*binary(8, bytes(8)), "'x' has 8 bytes, expected 12"),
    ],
)
def test_mistakes_get_a_400_that_names_the_cause(server, sent, headers, words):
    reply = rest(server, HALF, sent, headers)
    assert reply.status == 400
    assert words in reply.json["error"]


@pytest.mark.parametrize(
    ("sent", "headers"),
    [
        pytest.param(body(shape=[2**40, 3]), {}, id="declared"),
        pytest.param(body() + b" " * 2**21, {}, id="sent"),
        pytest.param([body(), b" " * 2**21], {}, id="sent in chunks"),
        pytest.param(
            gzip.compress(body() + b" " * 2**21), {"Content-Encoding": "gzip"}, id="inflated"
        ),
    ],
)
def test_the_size_limit(server, sent, headers):
    reply = rest(server, HALF, sent, headers)
    assert reply.status == 413
    assert f"limit of {2**21} bytes" in reply.json["error"]


def test_a_large_body_and_a_compressed_reply(server):
    x = np.random.default_rng(0).random((3, 5000), np.float32)
    sent = body(x.tolist(), x.shape)
    reply = rest(server, "/v2/models/float32/infer", sent, {"Accept-Encoding": "gzip"})
    assert (
        np.float32(json.loads(gzip.decompress(reply.body))["outputs"][0]["data"]).tobytes()
        == x.tobytes()
    )


@pytest.mark.parametrize(
    ("model", "sent", "shape", "data"),
    [
        ("half", np.float32([1, 2, 3]).tobytes(), [1, 3], np.float32([4, 6, 8]).tobytes()),
        ("int16", b"abcdef", [1, 3], b"abcdef"),
        ("bytes", b"\xffJPEG", [1, 1], b"\5\0\0\0\xffJPEG"),
    ],
)
def test_a_body_with_no_json_is_one_row(server, model, sent, shape, data):
    reply = rest(server, f"/v2/models/{model}/infer", sent, {LENGTH: 0})
    length = int(reply.headers[LENGTH])
    assert json.loads(reply.body[:length])["outputs"][0]["shape"] == shape
    assert reply.body[length:] == data


def test_bytes_that_are_not_text_cannot_go_in_json(server):
    tensor = {
        "name": "x",
        "shape": [1, 1],
        "datatype": "BYTES",
        "parameters": {"binary_data_size": 5},
    }
    head = json.dumps({"inputs": [tensor]}).encode()
    reply = rest(server, "/v2/models/bytes/infer", head + b"\1\0\0\0\xff", {LENGTH: len(head)})
    assert reply.status == 400
    assert "'y' is not UTF-8" in reply.json["error"]


@pytest.mark.parametrize(
    ("path", "status"),
    [
        ("/v2/health/live", 200),
        ("/v2/", 200),
        ("/v2/models/half/versions/1/ready", 200),
        ("/v2/models/broken/ready", 400),
        ("/v2/models/nope/ready", 404),
        ("/v2/models/%ff%00/config", 404),
        (HALF, 404),
        ("/v2/trace/setting", 501),
    ],
)
def test_routes(server, path, status):
    reply = rest(server, path)
    assert reply.status == status
    assert status == 200 or reply.json["error"]


def test_classes_of_countless_empty_rows(tmp_path):
    model = identity(tmp_path / "m.onnx", "float32", (None, None))
    sent = body([], [2**39, 0], outputs=[{"name": "y", "parameters": {"classification": 1}}])
    with serving(model, flags={"batching": {"mode": "off"}}) as server:
        [output] = rest(server, "/v2/models/m/infer", sent).json["outputs"]
    assert (output["shape"], output["data"]) == ([2**39, 0], [])
