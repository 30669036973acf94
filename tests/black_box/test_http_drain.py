"""HTTP callers of a server that stops get a response, and never a reset."""

import contextlib
import http.client
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from support.black_box import black_box
from support.scripted import eventually
from support.sessions import PATIENCE

PATH, BODY = "/v1/models/half:predict", b'{"instances": [[1.0]]}'


def connect(server):
    return contextlib.closing(http.client.HTTPConnection(server.http_address, timeout=PATIENCE))


def post(line):
    line.request("POST", PATH, BODY)
    with line.getresponse() as response:
        response.read()
        return response.status, response.will_close


def has_closed_its_port(server):
    host, _, port = server.http_address.rpartition(":")
    with socket.socket() as attempt:
        return attempt.connect_ex((host, int(port))) != 0


def test_busy_callers_are_answered_until_they_are_told_to_close(tmp_path):
    all_busy = threading.Barrier(17)

    def call_until_told(server):
        with connect(server) as line:
            answers = [post(line)]
            all_busy.wait(PATIENCE)
            while not answers[-1][1]:
                answers.append(post(line))
        return {status for status, _ in answers}

    with black_box(tmp_path, served=["half"]) as server, ThreadPoolExecutor(16) as threads:
        callers = [threads.submit(call_until_told, server) for _ in range(16)]
        all_busy.wait(PATIENCE)
        server.process.terminate()
        # A reset would raise. The reply that tells a caller to close may be its answer.
        assert set().union(*(caller.result() for caller in callers)) in ({200}, {200, 503})
        assert server.process.wait(PATIENCE) == 0


def test_an_idle_caller_a_slow_body_and_one_not_yet_accepted(tmp_path):
    with (
        black_box(tmp_path, served=["half"]) as server,
        connect(server) as idle,
        connect(server) as silent,
        connect(server) as slow,
        connect(server) as waiting,
    ):
        assert post(idle) == post(silent) == (200, False)
        slow.request("POST", PATH, BODY[:5], {"Content-Length": len(BODY)})
        server.process.send_signal(signal.SIGSTOP)
        waiting.request("POST", PATH, BODY)
        server.process.terminate()
        server.process.send_signal(signal.SIGCONT)
        eventually(lambda: has_closed_its_port(server))
        assert waiting.getresponse().status in (200, 503)
        assert post(idle) == (503, True)
        slow.send(BODY[5:])
        assert slow.getresponse().status == 503
        assert silent.sock.recv(1) == b""
        assert server.process.wait(PATIENCE) == 0
        assert "ERROR" not in server.log()


def test_a_request_that_outlasts_the_grace_gets_503(tmp_path):
    with (
        black_box(tmp_path, "shutdown_grace_s = 0.2", served=["m"]) as server,
        server.holding(),
        connect(server) as line,
    ):
        line.request("POST", PATH.replace("half", "m"), BODY)
        server.wait_until_queued(1)
        server.process.terminate()
        response = line.getresponse()
        assert (response.status, b"shutting down" in response.read()) == (503, True)
