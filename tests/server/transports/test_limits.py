"""What callers may hold of the server: time, streams and memory."""

import contextlib
import gzip
import http.client
import socket
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc
import pytest
from grpc import StatusCode

from carpool_server.protocols.tf_serving import json_tensors
from carpool_server.transports.grpcio import port as grpc_port
from support.certificates import Authority
from support.scripted import (
    HOLD,
    OpenStream,
    eventually,
    first_output,
    refusal,
    request,
    scripted_server,
)
from support.servers import http_get, metric, serving
from support.sessions import PATIENCE

RUN = "/carpool.v1.Inference/Run"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes([0, 0, 0, 4, 0, 0, 0, 0, 0])
SETTINGS_ACK = bytes([0, 0, 0, 4, 1, 0, 0, 0, 0])
PING = bytes([0, 0, 8, 6, 0, 0, 0, 0, 0])
HALF_THE_HEADERS = bytes([0, 0, 1, 1, 0, 0, 0, 0, 1, 0x83])
GOAWAY = bytes([7, 0, 0, 0, 0, 0])  # A frame's type, flags and stream.
PREDICT = "/v1/models/m:predict"


def connect(address, sent):
    host, port = address.split(":")
    raw = socket.create_connection((host, int(port)), PATIENCE)
    raw.sendall(sent)
    return raw


def start_post(scripted, path, promised, sent):
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {promised}\r\n\r\n"
    return connect(scripted.server.http_address, head.encode() + sent)


def post(scripted, body, **headers):
    with contextlib.closing(http.client.HTTPConnection(scripted.server.http_address)) as line:
        line.request("POST", PREDICT, body, headers)
        response = line.getresponse()
        return response.status, response.read().decode()


def padded(value, size):
    return f'{{"inputs": {{"x": [{value}]}}}}'.encode().ljust(size)


def test_a_call_that_never_sends_its_message_is_ended(tmp_path, lane):
    paths = [RUN, "/carpool.v1.Inference/ListModels", "/grpc.health.v1.Health/Watch"]
    with scripted_server(tmp_path, lane=lane, read_timeout_s=0.2) as scripted:
        grpc.channel_ready_future(scripted.channel).result(
            PATIENCE
        )  # It tries until it is in time.
        slow_model, nothing = scripted.hold(), SimpleQueue()
        calls = [scripted.channel.stream_stream(p)(iter(nothing.get, None)) for p in paths]
        codes = [call.exception(PATIENCE).code() for call in calls]
        for _ in calls:
            nothing.put(None)
        assert codes[0] is (StatusCode.DEADLINE_EXCEEDED if lane else StatusCode.CANCELLED)
        assert codes[1:] == [StatusCode.CANCELLED] * 2
        assert not lane or "read_timeout_s of 0.2" in calls[0].details()
        scripted.script.release()
        assert first_output(slow_model.result()) == [2 * HOLD]


def test_streams_past_the_limit_are_refused_until_one_closes(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, max_open_streams=1) as scripted:

        def reflect():
            return list(scripted.channel.stream_stream(REFLECTION)(iter([])))

        def another():
            with OpenStream(scripted.channel) as stream:
                stream.half_close()
                return stream.rest()[1]

        with OpenStream(scripted.channel) as first:
            first.send(request(1))
            assert first.take(1) == [(0, [2])]
            assert another() is StatusCode.UNAVAILABLE
            code, text = refusal(reflect)
            assert (code, "max_open_streams" in text) == (StatusCode.UNAVAILABLE, True)
            assert metric(scripted.server, "carpool_turned_away_total", reason="streams") == 2
            assert first_output(scripted.stub.Run(request(1))) == [2]
        for _ in range(2):
            eventually(lambda: another() is StatusCode.OK)


def test_a_compressed_message_is_stopped_while_it_inflates(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, max_request_bytes=2**16) as scripted:
        run = scripted.channel.unary_unary(RUN)
        code, text = refusal(run, bytes(2**22), compression=grpc.Compression.Gzip)
        # A grpcio that inflates it all first gives the whole size.
        assert (code, str(2**22) in text) == (StatusCode.RESOURCE_EXHAUSTED, False)


def test_silent_connections_are_closed_on_both_ports(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, read_timeout_s=0.2, idle_timeout_s=0.2) as scripted:
        http_address = scripted.server.http_address
        connections = [
            connect(http_address, b""),
            connect(http_address, b"GET /metrics HTTP/1.1\r\nHo"),
            connect(http_address, b"GET /v2 HTTP/1.1\r\nHost: a\r\n\r\nGET /v2 HT"),
            connect(scripted.address, b""),
            connect(scripted.address, PREFACE[:10]),
        ]
        for raw in connections:
            with raw, contextlib.suppress(ConnectionResetError):
                while raw.recv(4096):  # It times out if the connection stays open.
                    pass


@pytest.mark.parametrize("more", [b"", HALF_THE_HEADERS], ids=["no call", "half the headers"])
def test_an_idle_grpc_connection_is_sent_away(tmp_path, more, lane):
    with (
        scripted_server(tmp_path, lane=lane, idle_timeout_s=0.2) as scripted,
        connect(scripted.address, PREFACE) as raw,
    ):
        heard = raw.recv(4096)
        raw.sendall(SETTINGS_ACK + more)
        while GOAWAY not in heard:
            chunk = raw.recv(4096)
            assert chunk
            heard += chunk


@pytest.mark.parametrize("tls", [False, True], ids=["plain", "tls"])
@pytest.mark.parametrize("port", ["grpc_address", "http_address"])
def test_connections_past_the_limit_are_closed_until_one_ends(tmp_path, port, tls, caplog):
    """With TLS, those that hold the places have not even shaken hands."""
    authority = Authority(tmp_path)
    files = dict(zip(("cert", "key"), authority.issue("server"), strict=True)) if tls else {}
    context = ssl.create_default_context(cafile=authority.cert)
    context.set_alpn_protocols(["h2", "http/1.1"])

    def is_answered():
        with contextlib.suppress(ConnectionError, ssl.SSLError), connect(address, b"") as raw:
            with (line := context.wrap_socket(raw, server_hostname="server") if tls else raw):
                line.sendall(PREFACE)  # The HTTP port answers it too, with a 400.
                heard = line.recv(1)
            return bool(heard)
        return False

    with serving(lane=False, max_connections=2, tls=files) as server:
        address = getattr(server, port)
        with connect(address, b""), connect(address, b"") as second:
            eventually(lambda: not is_answered())
            assert not is_answered()
            assert ("max_connections of 2" in caplog.text) == (port == "http_address")
            second.close()
            for _ in range(3):
                eventually(is_answered)


def test_a_full_port_answers_probes_and_nothing_else(tmp_path, caplog):
    with scripted_server(tmp_path, max_connections=1) as scripted:
        server = scripted.server
        with connect(server.grpc_address, b""), connect(server.http_address, b""):
            check = scripted.channel.unary_unary("/grpc.health.v1.Health/Check")
            assert check(b"", wait_for_ready=True, timeout=PATIENCE) == b"\x08\x01"
            assert "true" in http_get(server, "/v2/health/ready")
            assert refusal(scripted.stub.Run, request(1))[0] is StatusCode.UNAVAILABLE
            assert post(scripted, padded(1, 0))[0] == 503
            eventually(lambda: caplog.text.count("port has its max_connections of 1") >= 2)


def test_callers_who_keep_trying_a_full_port_do_not_crowd_out_a_probe(tmp_path):
    with scripted_server(tmp_path, max_connections=1) as scripted, contextlib.ExitStack() as stack:
        stack.enter_context(start_post(scripted, PREDICT, 100, b"{"))
        for _ in range(40):
            stack.enter_context(connect(scripted.server.http_address, b""))
        assert "true" in http_get(scripted.server, "/v2/health/ready")


def test_a_connection_that_has_ended_has_no_place_to_give(tmp_path):
    with scripted_server(tmp_path, max_connections=3) as scripted, contextlib.ExitStack() as stack:

        def occupy():
            line = http.client.HTTPConnection(scripted.server.http_address)
            stack.callback(line.close)
            line.request("GET", "/v2")
            response = line.getresponse()
            response.read()
            return response.status == 200

        idle = [stack.enter_context(connect(scripted.server.http_address, b"")) for _ in range(3)]
        eventually(occupy)  # One of them gives way, once they have been idle for long enough.
        for raw in idle:
            raw.close()
        for _ in range(2):
            eventually(occupy)
        assert not occupy()


def test_a_body_far_past_the_limit_gets_its_refusal(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane, max_request_bytes=100_000) as scripted:
        status, text = post(scripted, padded(1, 2**25))
        assert (status, "limit of 100000 bytes" in text) == (429, True)


def test_a_client_may_ping_an_idle_connection(lane, monkeypatch):
    """By gRPC's defaults, a third ping within hours earns a GOAWAY."""
    monkeypatch.setattr(grpc_port, "_MIN_PING_INTERVAL_MS", 1)
    with serving(lane=lane) as server, connect(server.grpc_address, PREFACE + SETTINGS_ACK) as raw:
        heard = b""
        for n in range(6):
            time.sleep(0.005)  # Any longer would do as well.
            raw.sendall(PING + b"ping %3d" % n)
            while b"ping %3d" % n not in heard:
                heard += (chunk := raw.recv(4096))
                assert chunk
        assert b"too_many_pings" not in heard


def test_operators_are_answered_while_large_bodies_take_every_thread(tmp_path, monkeypatch):
    arrived, may_go_on, parse = SimpleQueue(), threading.Event(), json_tensors.parse_body

    def slowly(body):
        arrived.put(None)
        may_go_on.wait(PATIENCE)
        return parse(body)

    monkeypatch.setattr(json_tensors, "parse_body", slowly)
    with scripted_server(tmp_path) as scripted, ThreadPoolExecutor(1) as caller:
        scripted.server.ports._http._loop.set_default_executor(ThreadPoolExecutor(1))
        large = caller.submit(post, scripted, padded(1, 2**15))
        arrived.get(timeout=PATIENCE)
        assert scripted.metric("model_state", state="ready") == 1
        assert '"name": "m"' in http_get(scripted.server, "/status.json")
        assert not large.done()
        may_go_on.set()
        assert large.result()[0] == 200


def test_a_body_that_never_ends_is_refused(tmp_path):
    with scripted_server(tmp_path, read_timeout_s=0.1) as scripted:
        for path, status in [(PREDICT, 504), ("/v2/models/m/infer", 503)]:
            with start_post(scripted, path, 100, b"{") as raw:
                response = http.client.HTTPResponse(raw)
                response.begin()
                assert (response.status, b"read_timeout_s" in response.read()) == (status, True)


def test_bodies_in_flight_are_bounded_as_they_arrive_and_as_inflated(tmp_path):
    limits = {"max_request_bytes": 100_000, "max_http_bytes_in_flight": 150_000}
    large, zipped = padded(1, 90_000), {"Content-Encoding": "gzip"}
    with scripted_server(tmp_path, **limits) as scripted:
        with start_post(scripted, PREDICT, 100_000, b"{"):
            assert post(scripted, large)[0] == 200
        scripted.hold()
        with start_post(scripted, PREDICT, len(large), large):
            scripted.wait_until_queued(1)
            for status, text in (
                post(scripted, large),
                post(scripted, gzip.compress(large), **zipped),
            ):
                assert (status, "max_http_bytes_in_flight" in text) == (503, True)
        scripted.wait_until_queued(0)
        scripted.script.release()
        assert [post(scripted, large)[0] for _ in range(3)] == [200] * 3
        status, text = post(scripted, iter([large, large]))
        assert (status, "limit of 100000 bytes" in text) == (429, True)
