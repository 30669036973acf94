"""The bytes that callers make the server hold: those that arrive, and those that nobody reads."""

import contextlib
import socket
import struct
import time

import grpc
import numpy as np
import pytest
from grpc import StatusCode

from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.wire import NOT_STARTED_KEY
from support.scripted import (
    HOLD,
    OpenStream,
    eventually,
    first_output,
    refusal,
    request,
    scripted_server,
)
from support.sessions import PATIENCE

MIB = 2**20
RUN, RUN_STREAM = "/carpool.v1.Inference/Run", "/carpool.v1.Inference/RunStream"
LIMITS = {"max_request_bytes": 100_000, "max_bytes_in_flight": 150_000}

_WORDY = """
import numpy as np
from carpool_server import TensorSpec
from support.scripted import SCRIPTS

class Model:
    inputs = {{"x": TensorSpec("float32", (None,))}}
    outputs = {{"y": TensorSpec("float32", (None, {width}))}}

    def run(self, x):
        SCRIPTS["{key}"].run(x)
        return {{"y": np.repeat(x[:, None], 2**20, axis=1)}}
"""


@contextlib.contextmanager
def wordy_server(folder, width=2**20, **options):
    """Its model `w` answers each row with 4 MiB."""
    (model := folder / "w").mkdir()
    (model / "model.py").write_text(_WORDY.format(width=width, key=folder.name))
    (model / "carpool.toml").write_text(
        'warmup.enabled = false\nbatching.safety_check = false\nexecution.isolation = "thread"'
    )
    with scripted_server(folder, model, **options) as scripted:
        yield scripted


class RawCalls:
    """HTTP/2 by hand, since no client can be kept from reading replies or finishing a message."""

    def __init__(self, address):
        host, port = address.split(":")
        self.socket, self._stream = socket.create_connection((host, int(port)), PATIENCE), -1
        self.heard = b""
        self.socket.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        self.send(4, 0, 0, b"")
        self.wait_for(b"\4\0\0\0\0\0")
        self.send(4, 1, 0, b"")

    def call(self, path, message, sent=None):
        self._stream += 2
        headers = {":method": "POST", ":scheme": "http", ":path": path, ":authority": "a"}
        headers |= {"content-type": "application/grpc", "te": "trailers"}
        block = "".join(f"\0{len(k):c}{k}{len(v):c}{v}" for k, v in headers.items())
        self.send(1, 4, self._stream, block.encode())
        data = struct.pack(">BI", 0, len(message)) + message[:sent]
        for start in range(0, len(data), 2**14):
            self.send(0, 0, self._stream, data[start : start + 2**14])

    def wait_for(self, text):
        while text not in self.heard:
            self.heard += (chunk := self.socket.recv(2**16))
            assert chunk

    def send(self, kind, flags, stream, payload):
        head = struct.pack(">IBBI", len(payload), kind, flags, stream)[1:]
        self.socket.sendall(head + payload)

    def close(self):
        self.socket.close()


def raw_calls(scripted):
    return contextlib.closing(RawCalls(scripted.address))


def rows_run_in_the_end(scripted, at_least):
    """A wait that is too short can only let a fault pass."""
    eventually(lambda: len(scripted.script.seen) >= at_least)
    before = 0
    while (now := len(scripted.script.seen)) != before:
        before = now
        time.sleep(0.3)
    return now


def many(count):
    return pb.RunStreamRequest(requests=[request(1, model="w")] * count).SerializeToString()


@pytest.mark.parametrize(("width", "most"), [(2**20, 18), (None, 34)], ids=["declared", "free"])
def test_an_unread_stream_runs_only_what_it_may_hold(tmp_path, lane, width, most):
    with wordy_server(tmp_path, width, lane=lane) as scripted, raw_calls(scripted) as raw:
        raw.call(RUN_STREAM, many(80))
        assert rows_run_in_the_end(scripted, 16) <= most


def test_unread_streams_share_a_budget_and_leave_others_their_own(tmp_path, lane):
    limits = {"max_request_bytes": MIB, "max_bytes_in_flight": 16 * MIB}
    with wordy_server(tmp_path, lane=lane, **limits) as scripted:
        with raw_calls(scripted) as raw:
            for _ in range(4):
                raw.call(RUN_STREAM, many(20))
            assert rows_run_in_the_end(scripted, 4) <= 5 + 4 * 3
            with OpenStream(scripted.channel) as stream:
                scripted.hold()
                stream.send(*[request(1)] * 50)
                scripted.wait_until_queued(50)
                scripted.script.release()
        eventually(lambda: scripted.server.ports._admission.budgets.work._used == 0)


def test_large_messages_that_wait_on_streams_share_a_budget(tmp_path, lane):
    limits = {"max_request_bytes": 4 * MIB, "max_bytes_in_flight": 4 * MIB}
    large = [request(1, load=MIB)] * 3
    with scripted_server(tmp_path, lane=lane, **limits) as scripted:
        scripted.hold()
        with OpenStream(scripted.channel) as first, OpenStream(scripted.channel) as second:
            first.send(*large, num_parallel_calls=1)
            scripted.wait_until_queued(1)
            second.send(*large)
            assert second.rest() == ([], StatusCode.UNAVAILABLE)
            assert "max_bytes_in_flight" in second.call.details()
            scripted.script.release()
            assert len(first.take(3)) == 3
            first.send(*large)
            assert len(first.take(3)) == 3


@pytest.mark.parametrize(("width", "most"), [(2**20, 8), (None, 16)], ids=["declared", "free"])
def test_unread_calls_run_only_what_their_connection_may_hold(tmp_path, width, most):
    options = [("grpc.max_receive_message_length", -1)]
    with (
        wordy_server(tmp_path, width, max_bytes_in_flight=128 * MIB) as scripted,
        raw_calls(scripted) as raw,
        grpc.insecure_channel(scripted.address, options) as channel,
    ):
        for _ in range(60):
            raw.call(RUN, request(1, model="w").SerializeToString())
        assert rows_run_in_the_end(scripted, 7) <= most
        run = channel.unary_unary(RUN, pb.RunRequest.SerializeToString, pb.RunResponse.FromString)
        calls = [run.future(request(x, model="w"), PATIENCE) for x in range(12)]
        firsts = [np.frombuffer(c.result().outputs[0].data, np.float32, 1)[0] for c in calls]
        assert firsts == list(range(12))


def test_a_connection_that_reads_nothing_is_closed_while_too_much_is_unread(tmp_path):
    limits = {"max_request_bytes": MIB, "max_bytes_in_flight": MIB}
    with wordy_server(tmp_path, **limits) as scripted, raw_calls(scripted) as raw:
        raw.call(RUN, request(1, model="w").SerializeToString())
        while raw.socket.recv(2**16):  # It never widens its window, so it gets only the start.
            pass
        assert scripted.script.seen == [1]


def test_messages_that_are_arriving_share_a_budget(tmp_path):
    large = request(1, load=90_000)
    with scripted_server(tmp_path, **LIMITS) as scripted:

        def is_refused():
            return scripted.stub.Run.future(large).code() is StatusCode.UNAVAILABLE

        with raw_calls(scripted) as raw, OpenStream(scripted.channel) as stream:
            stream.send(request(2))
            assert stream.take(1) == [(0, [4])]
            raw.call(RUN, large.SerializeToString(), sent=80_000)
            raw.send(6, 0, 0, b"all sent")
            raw.wait_for(b"all sent")
            eventually(is_refused)
            call = scripted.stub.Run.future(large)
            assert "max_bytes_in_flight" in call.details()
            assert NOT_STARTED_KEY in dict(call.trailing_metadata())
            eventually(lambda: scripted.metric("turned_away_total", reason="bytes") == 2)
            assert first_output(scripted.stub.Run(request(1))) == [2]
            stream.send(large)
            assert stream.rest() == ([], StatusCode.UNAVAILABLE)
            # Its first request did run.
            assert NOT_STARTED_KEY not in dict(stream.call.trailing_metadata())
        eventually(lambda: not is_refused())


def test_a_stream_may_be_silent_but_not_inside_a_message(tmp_path):
    with (
        scripted_server(tmp_path, read_timeout_s=0.3, **LIMITS) as scripted,
        OpenStream(scripted.channel, wait_for_ready=True) as silent,
        raw_calls(scripted) as raw,
    ):
        streams = scripted.server.ports._admission._streams
        raw.call(RUN_STREAM, bytes(90_000), sent=80_000)
        raw.wait_for(b"\1\5\0\0\0\1")  # The headers that end its stream.
        eventually(lambda: len(streams) == 1)
        silent.send(request(1, load=90_000))
        assert silent.take(1) == [(0, [2])]


def test_a_call_sent_just_after_goodbye_costs_no_other_its_answer(tmp_path):
    """gRPC's C core may answer the ping that follows GOAWAY before it sends what it has begun."""
    ping = bytes([0, 0, 8, 6, 0, 0, 0, 0, 0])
    with scripted_server(tmp_path, max_connection_age_s=0.5) as s, raw_calls(s) as raw:
        raw.call(RUN, request(HOLD, id="before").SerializeToString())
        raw.wait_for(ping)
        raw.send(6, 1, 0, raw.heard.partition(ping)[2][:8])
        raw.call(RUN, request(1, id="after").SerializeToString())
        raw.send(8, 0, 3, struct.pack(">I", 5))
        s.wait_until_queued(1)
        s.script.release()
        raw.wait_for(b"before")
        raw.wait_for(b"after")


def test_a_probe_needs_no_token_and_so_may_send_little(tmp_path):
    with scripted_server(tmp_path) as scripted:
        for path in ("/grpc.health.v1.Health/Check", "/grpc.health.v1.Health/Watch"):
            call = scripted.channel.unary_unary(path)
            assert refusal(call, bytes(20_000))[0] is StatusCode.RESOURCE_EXHAUSTED
