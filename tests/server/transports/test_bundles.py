"""Requests that the compiled transport has learned get what they would get from Python."""

import contextlib
import gzip
import http.client
import json
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
import numpy as np
import pytest
from grpc import StatusCode
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx.helper import make_node

from carpool_protos.v1.inference_pb2_grpc import InferenceStub
from carpool_server import server as server_module
from carpool_server.protocols.kserve.messages import InferRequest
from carpool_server.protocols.tf_serving.messages import PredictRequest, PredictResponse
from carpool_server.serving import access
from carpool_server.transports.compiled import ports
from carpool_server.transports.ports import Listening
from support.certificates import Authority
from support.models import identity, save_graph, tensor
from support.scripted import BLAME, eventually, first_output, request, scripted_server
from support.servers import serving
from support.sessions import PATIENCE

LESSONS = 4


def one_by_one(server, monkeypatch):
    """Comes to hold the header of each request that is not in a bundle."""
    headers, submit = [], server.gateway.submit
    monkeypatch.setattr(server.gateway, "submit", lambda h, *a: headers.append(h) or submit(h, *a))
    return headers


@pytest.fixture
def taught(tmp_path, monkeypatch):
    with scripted_server(tmp_path, batching={"max_queued_rows": 8}) as scripted:
        for _ in range(LESSONS):
            scripted.stub.Run(request(0, id="id-0"))
        singles = one_by_one(scripted.server, monkeypatch)
        yield scripted
        assert len(singles) <= 1  # That which holds the model.


def behind_a_held_run(scripted, *calls):
    """Each is a value and the options of its call."""
    held = scripted.hold()
    sent = [scripted.stub.Run.future(request(x, id=f"id-{abs(x)}"), **how) for x, how in calls]
    return held, sent


def test_each_member_has_its_own_answer_id_error_and_count(taught):
    held, calls = behind_a_held_run(taught, *((x, {}) for x in (1, 2, BLAME, 4)))
    taught.wait_until_queued(4)
    taught.script.release()
    replies = [call.result() for call in calls if not call.exception()]
    assert [(first_output(r), r.id) for r in replies] == [([2 * x], f"id-{x}") for x in (1, 2, 4)]
    assert calls[2].code() is StatusCode.INVALID_ARGUMENT
    assert taught.metric("requests_total", status="OK") == LESSONS + 3 + bool(held.result())
    assert taught.metric("requests_total", status="INVALID_ARGUMENT") == 1
    assert not taught.server.gateway.bundles


def test_a_member_that_is_cancelled_or_late_leaves_the_queue(taught):
    _, calls = behind_a_held_run(taught, (1, {}), (2, {}), (4, {"timeout": 0.5}), (5, {}))
    assert calls[2].code() is StatusCode.DEADLINE_EXCEEDED
    calls[1].cancel()
    taught.wait_until_queued(2)
    taught.script.release()
    assert [first_output(calls[i].result()) for i in (0, 3)] == [[2], [10]]
    assert not {2, 4} & set(taught.script.seen)


def test_a_full_queue_refuses_only_the_members_that_do_not_fit(taught):
    _, calls = behind_a_held_run(taught, *[(1, {})] * 11)
    eventually(lambda: sum(call.done() for call in calls) == 3)
    taught.script.release()
    refused = [call for call in calls if call.exception()]
    assert [call.code() for call in refused] == [StatusCode.UNAVAILABLE] * 3
    assert all(call.trailing_metadata() for call in refused)


def test_many_callers_never_get_each_others_rows(taught):
    start = threading.Barrier(8)

    def call(first):
        start.wait(PATIENCE)
        return [
            first_output(taught.stub.Run(request(x, id="id-0"))) for x in range(first, first + 50)
        ]

    with ThreadPoolExecutor(8) as callers:
        answers = [y for each in callers.map(call, range(1, 401, 50)) for (y,) in each]
    assert answers == list(range(2, 802, 2))


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """The compiled server, and the portable one as its oracle."""
    root = tmp_path_factory.mktemp("models")
    for dtype in ("float32", "float64", "int8", "uint16", "int64"):
        identity(root / dtype / "model.onnx", dtype, (None, 2))
    identity(root / "whole" / "model.onnx", "float32", (1, 2))
    sides = [tensor("a", "float32", (None,)), tensor("b", "int32", (None, 2))]
    outputs = [tensor("y", "float32", (None,)), tensor("z", "int32", (None, 2))]
    nodes = [make_node("Neg", ["a"], ["y"]), make_node("Neg", ["b"], ["z"])]
    save_graph(root / "two" / "model.onnx", nodes, sides, outputs)
    with serving(root) as compiled, serving(root, lane=False) as portable:
        yield compiled, portable


def post(server, path, body, **headers):
    line = http.client.HTTPConnection(server.http_address, timeout=PATIENCE)
    try:
        line.request("POST", path, body.encode(), headers)
        response = line.getresponse()
        data = response.read()
    finally:
        line.close()
    data = gzip.decompress(data) if response.headers["Content-Encoding"] == "gzip" else data
    return response.status, json.loads(data, parse_constant=str)


def v2(dtype, data, shape="[1,2]"):
    datatype = dtype.upper().replace("FLOAT", "FP")
    tensor = f'{{"name":"x","shape":{shape},"datatype":"{datatype}","data":{data}}}'
    return f"/v2/models/{dtype}/infer", f'{{"id":"é{len(data)}","inputs":[{tensor}]}}'


BODIES = {
    "v2": lambda dtype, p, q: v2(dtype, f"[{p}, {q}]"),
    "v2 nested": lambda dtype, p, q: v2(dtype, f"[[{p},{q}],\n[{q},1]]", "[2,2]"),
    "rows": lambda dtype, p, q: (f"/v1/models/{dtype}:predict", f'{{"instances": [[{p},{q}]]}}'),
    "columns": lambda dtype, p, q: (
        f"/v1/models/{dtype}:predict",
        f'{{"inputs":{{"x":[[{p},{q}]]}}}}',
    ),
    "record": lambda _, p, q: (
        "/v1/models/two:predict",
        f'{{"instances":[{{"b":[{q},7],"a":{p}}}]}}',
    ),
    "two rows": lambda _, p, q: (
        "/v1/models/two:predict",
        f'{{"inputs":{{"a":[{p},1],"b":[[{q},2],[3,4]]}}}}',
    ),
    "invocations": lambda dtype, p, q: (
        f"/models/{dtype}/invocations",
        f'{{"dataframe_split":{{"data":[[{p},{q}]]}}}}',
    ),
    "invoked by record": lambda _, p, q: (
        "/models/two/invocations",
        f'{{"dataframe_records":[{{"b":[{q},7],"a":{p}}}]}}',
    ),
    "unmerged": lambda _, p, q: ("/v1/models/whole:predict", f'{{"instances":[[{p},{q}]]}}'),
}
numbers = st.one_of(
    st.integers(-300, 300),
    st.integers(-(2**65), 2**65),
    st.floats(allow_nan=False, allow_infinity=False),
    st.floats(width=32, allow_nan=False, allow_infinity=False),
    st.sampled_from(
        ["-0", "1e400", "NaN", "null", "01", "1.", "1E+2", '"1"', "[1]", "true", "1,2", ""]
    ),
)


@pytest.mark.parametrize("form", BODIES)
def test_json_is_learned(both, form, monkeypatch):
    for _ in range(LESSONS):
        post(both[0], *BODIES[form]("float32", 1, 2))
    singles = one_by_one(both[0], monkeypatch)
    other = BODIES[form]("float32", -1234.5, 66)
    assert post(both[0], *other) == post(both[1], *other)
    assert singles == []


@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(
    st.sampled_from(list(BODIES)),
    st.sampled_from(["float32", "float64", "int8", "uint16", "int64"]),
    numbers,
    numbers,
)
def test_any_numbers_get_what_python_gives(both, form, dtype, p, q):
    for _ in range(2):
        post(both[0], *BODIES[form](dtype, 1, 2))
    path, body = BODIES[form](dtype, p, q)
    assert post(both[0], path, body) == post(both[1], path, body)


def test_a_learned_reply_is_compressed_if_that_is_asked_for(both):
    sent = v2("float32", str([0.25] * 2000), "[1000,2]")
    for _ in range(LESSONS):
        assert post(both[0], *sent, **{"Accept-Encoding": "gzip"}) == post(both[1], *sent)


def infer(x):
    inputs = [{"name": "x", "datatype": "FP32", "shape": x.shape}]
    message = InferRequest(model_name="float32", id=f"{x[0, 0]:09}", inputs=inputs)
    message.raw_input_contents.append(x.tobytes())
    return "/inference.GRPCInferenceService/ModelInfer", message, bytes


def predict(x):
    dims = {"dim": [{"size": size} for size in x.shape]}
    dtype = "DT_FLOAT" if x.dtype == "float32" else "DT_INT64"
    inputs = {"x": {"dtype": dtype, "tensor_shape": dims, "tensor_content": x.tobytes()}}
    message = PredictRequest(model_spec={"name": x.dtype.name}, inputs=inputs)
    return "/tensorflow.serving.PredictionService/Predict", message, PredictResponse.FromString


@pytest.mark.parametrize(
    ("make", "dtype"), [(infer, "float32"), (predict, "float32"), (predict, "int64")]
)
def test_other_protocols_are_learned(both, make, dtype, monkeypatch):
    def replies(server, values):
        made = [make(np.full((2, 2), value, dtype)) for value in values]
        with grpc.insecure_channel(server.grpc_address) as channel:
            method = channel.unary_unary(made[0][0], None, made[0][2])
            calls = [method.future(message.SerializeToString()) for _, message, _ in made]
            return [call.result() for call in calls]

    replies(both[0], range(LESSONS))
    singles = one_by_one(both[0], monkeypatch)
    assert replies(both[0], range(40)) == replies(both[1], range(40))
    assert singles == []


def test_what_was_learned_of_one_version_does_not_decode_for_the_next(tmp_path):
    identity(tmp_path / "m/1/model.onnx", "float32", (None, 1))
    with serving(tmp_path, poll_interval_s=0) as server:
        sent = "/v1/models/m:predict", '{"instances":[[0.1234567890123]]}'
        for _ in range(LESSONS):
            assert post(server, *sent) == (200, {"predictions": [[0.12345679]]})
        identity(tmp_path / "m/2/model.onnx", "float64", (None, 1))
        server.manager.load("m")
        assert post(server, *sent) == (200, {"predictions": [[0.1234567890123]]})


def ask(address, path, body, headers=(), context=None):
    kind = partial(http.client.HTTPSConnection, context=context) if context else None
    with contextlib.closing((kind or http.client.HTTPConnection)(address)) as line:
        line.request("POST", path, body, dict(headers))
        response = line.getresponse()
        return response.status, response.read()


def test_a_learned_grpc_method_is_no_http_route(taught):
    message = request(7, id="id-7").SerializeToString()
    assert ask(taught.server.http_address, "/carpool.v1.Inference/Run", message)[0] in (404, 405)
    assert 7 not in taught.script.seen


def test_only_the_id_of_a_request_is_its_id(tmp_path):
    inputs = [{"name": "x", "datatype": "FP32", "shape": [1], "data": [1]}]
    with scripted_server(tmp_path) as scripted:
        for n in range(2 * LESSONS):
            body = json.dumps({"id": f"a{n}", "inputs": inputs, "parameters": {"id": "b"}})
            _, reply = ask(scripted.server.http_address, "/v2/models/m/infer", body)
            assert json.loads(reply)["id"] == f"a{n}"


def test_what_is_learned_needs_a_token_until_that_is_revoked(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "REREAD_SECONDS", 0.01)
    monkeypatch.setattr(ports, "usable_cpus", lambda: 16)
    kept, revoked, tokens = "caller-secret-4f1c", "another-secret-77d0", tmp_path / "tokens"
    tokens.write_text(f"{kept}\n{revoked}\n")
    with scripted_server(tmp_path, auth={"tokens_file": tokens}) as scripted:

        def answers(token):
            given = [("authorization", f"Bearer {token}")] if token else []
            path, body = "/v1/models/m:predict", '{"inputs": {"x": [1]}}'
            call = scripted.stub.Run.future(request(1), metadata=given)
            return call.code(), ask(scripted.server.http_address, path, body, given)[0]

        let_in, refused = (StatusCode.OK, 200), (StatusCode.UNAUTHENTICATED, 401)
        assert {answers(revoked) for _ in range(LESSONS)} == {let_in}
        singles = one_by_one(scripted.server, monkeypatch)
        assert [answers(each) for each in (revoked, "", "x" * 16)] == [let_in, refused, refused]
        tokens.write_text(kept)
        eventually(lambda: answers(revoked) == refused)
        assert (answers(kept), singles) == (let_in, [])


def test_what_is_learned_needs_a_certificate_which_no_header_replaces(tmp_path, monkeypatch):
    authority = Authority(tmp_path)
    cert, key = authority.issue("server")
    bare, certified = (ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) for _ in range(2))
    for context in (bare, certified):
        context.load_verify_locations(authority.cert)
    certified.load_cert_chain(*authority.issue("client"))
    with scripted_server(
        tmp_path, tls={"cert": cert, "key": key, "client_ca": authority.cert}
    ) as s:
        post = partial(ask, s.server.http_address, "/v1/models/m:predict", '{"inputs": {"x": [1]}}')
        assert {post(context=certified)[0] for _ in range(LESSONS)} == {200}
        singles = one_by_one(s.server, monkeypatch)
        for headers in ({}, {"X-Carpool-Certified": "true"}):
            assert post(headers, bare)[0] == 403
        assert (post(context=certified)[0], singles) == (200, [])


def test_callers_on_a_unix_socket_and_several_threads_get_their_own_rows(tmp_path, monkeypatch):
    monkeypatch.setattr(ports, "usable_cpus", lambda: 16)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(server_module, "Listening", partial(Listening, grpc_socket="./socket"))

    def caller(first):
        with grpc.insecure_channel(
            "unix:./socket", [("grpc.use_local_subchannel_pool", 1)]
        ) as line:
            values, run = range(first, first + 200), InferenceStub(line).Run
            calls = [run.future(request(x), PATIENCE, compression=x % 3) for x in values]
            return [first_output(call.result()) for call in calls] == [[2 * x] for x in values]

    with scripted_server(tmp_path, max_connection_age_s=0.05), ThreadPoolExecutor(4) as callers:
        assert all(callers.map(caller, range(0, 1600, 200)))
