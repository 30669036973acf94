"""Mistakes get an error that names the cause, and leave the log and other callers alone."""

import http.client
import json
import socket

import numpy as np
import pytest

from benchmarks.harness.calls import STREAM_ERROR, WAYS_IN
from benchmarks.harness.protocols import MODEL_INFER, PREDICT, RUN
from carpool_protos.v1 import inference_pb2 as pb
from support.sessions import PATIENCE

ROW = np.float32([[1]])


@pytest.fixture(autouse=True)
def _nothing_is_logged(server):
    before = server.log()
    yield
    assert server.send("v2/infer", 1).answer() == 2
    assert server.log() == before


def refusal(server, protocol, payload):
    call = server.channel.unary_unary(protocol.path).future(payload, PATIENCE)
    return call.code().name, call.details()


def connect(address):
    host, _, port = address.rpartition(":")
    return socket.create_connection((host, int(port)), PATIENCE)


@pytest.mark.parametrize("protocol", [RUN, MODEL_INFER, PREDICT], ids=lambda p: p.path)
@pytest.mark.parametrize("model", ["m", "half", "chain"])
def test_wrong_tensors_are_named(server, protocol, model):
    for feeds, named in [({"z": ROW}, "z"), ({"x": np.ones((1, 3), np.float32)}, "3]")]:
        code, text = refusal(server, protocol, protocol.encode(model, feeds))
        assert (code, named in text) == ("INVALID_ARGUMENT", True), text
    cut_short = protocol.encode(model, {"x": ROW})[:-1]
    assert refusal(server, protocol, cut_short)[0] == "INVALID_ARGUMENT"


def test_an_output_cannot_be_asked_for_twice(server):
    request = pb.RunRequest.FromString(RUN.encode("m", {"x": ROW}))
    request.fetches.extend(["y", "y"])
    code, text = refusal(server, RUN, request.SerializeToString())
    assert (code, "'y'" in text) == ("INVALID_ARGUMENT", True)


def test_an_unknown_model(server):
    calls = [server.send(way, 1, "absent") for way in WAYS_IN]
    statuses = [call.answer() for call in calls]
    assert statuses == [*["NOT_FOUND"] * 4, STREAM_ERROR, *["HTTP 404"] * 2]
    assert all("absent" in call.text for call in calls)


@pytest.mark.parametrize("path", ["/v2/models/m/infer", "/v1/models/m:predict"])
def test_bodies_that_are_no_request(server, path):
    connection = http.client.HTTPConnection(server.http_address, timeout=PATIENCE)
    for body in (b"", b"x=1", b'{"inputs": [', b"\xff\xfe{\0", b"[]", b'{"inputs": [{}]}'):
        connection.request("POST", path, body)
        response = connection.getresponse()
        assert (response.status, bool(json.load(response)["error"])) == (400, True)
    connection.close()


@pytest.mark.parametrize("path", ["/v2/models/m/infer", "/v1/models/m:predict"])
def test_a_caller_that_leaves_in_the_middle_of_its_body(server, path):
    with connect(server.http_address) as caller:
        caller.sendall(f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: 99\r\n\r\n{{".encode())
        caller.shutdown(socket.SHUT_WR)
        assert caller.makefile("rb").read() == b""


def test_http_sent_to_the_grpc_port(server):
    with connect(server.grpc_address) as caller:
        caller.sendall(b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n")
        assert b"carpool" not in caller.makefile("rb").read()


def test_grpc_sent_to_the_http_port(server):
    with connect(server.http_address) as caller:
        caller.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert b" 400 " in caller.makefile("rb").readline()
