"""Ways in which other servers have failed, by their own faults or their libraries'."""

import contextlib
import gc
import os
import pickle
import re
import socket
from urllib.parse import quote

import grpc
import numpy as np
import psutil
import pytest

from benchmarks.harness import calls
from carpool_client import CarpoolError, Client
from carpool_server.backends import DEFAULT_SIGNATURE, LoadOptions, backend_for
from carpool_server.serving.gateway import Request
from carpool_server.transports.calls import Endpoints
from support import models
from support.kserve import python_model, rest
from support.lifecycle import driven, put
from support.scripted import eventually
from support.servers import http_get, serving
from support.sessions import PATIENCE

FAILING = """
from carpool_server import TensorSpec

class Model:
    inputs, outputs = {"x": TensorSpec("float32", (1, 1))}, {"y": TensorSpec("float32", (1, 1))}

    def run(self, x):
        raise RuntimeError("out of order")
"""


@contextlib.contextmanager
def asking(*paths, **settings):
    """A server, and a function that calls one of its models by some way in."""

    def ask(way, model):
        x = np.float32([[1]])
        model = model if way in calls.GRPC_WAYS else quote(model, safe="")
        return calls.start(way, channel, server.http_address, model, x, PATIENCE).answer()

    with (
        serving(*paths, **settings) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        yield server, ask


def test_it_listens_on_loopback_alone_and_its_workers_not_at_all(server):
    listening = {
        (process.pid, found.laddr.ip.removeprefix("::ffff:"), found.laddr.port)
        for process in (psutil.Process(server.process.pid), *server.children())
        for found in process.net_connections()
        if found.status == psutil.CONN_LISTEN
    }
    ports = (int(a.rpartition(":")[2]) for a in (server.grpc_address, server.http_address))
    assert listening == {(server.process.pid, "127.0.0.1", port) for port in ports}


def test_a_worker_is_a_new_program_and_no_fork_of_a_process_with_grpc(server):
    [worker] = server.children()
    assert worker.cmdline() != psutil.Process(server.process.pid).cmdline()


def test_a_models_name_is_never_a_path_or_a_url(tmp_path):
    models.half_plus_two(tmp_path / "served" / "a" / "1" / "model.onnx", width=1)
    models.half_plus_two(tmp_path / "other" / "1" / "model.onnx", width=1)
    with (
        socket.create_server(("127.0.0.1", 0)) as ours,
        asking(tmp_path / "served", model_management=True) as (server, ask),
    ):
        url = f"http://127.0.0.1:{ours.getsockname()[1]}/model.onnx"
        for name in ("../other", str(tmp_path / "other"), "a/../a", url):
            for way in calls.WAYS_IN:
                assert "unknown model" in ask(way, name).text
            load = f"/v2/repository/models/{quote(name, safe='')}/load"
            assert rest(server, load, {}).status in (400, 404)
        assert list(server.registry.entries) == ["a"]
        ours.setblocking(False)
        with pytest.raises(BlockingIOError):
            ours.accept()


def test_nothing_that_callers_send_is_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return os.mkdir, (tmp_path / "unpickled",)

    body, headers = pickle.dumps(Marker()), {"Content-Type": "application/python-pickle"}
    with (
        serving(models.half_plus_two(tmp_path / "m.onnx"), model_management=True) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
    ):
        endpoints = Endpoints.union(server.endpoints())
        for path in (*endpoints.hot, *endpoints.streams, *endpoints.cold):
            with contextlib.suppress(grpc.RpcError):
                list(channel.stream_stream(path)(iter([body]), PATIENCE))
        posts = [re.sub("{.*?}", "m", r.path) for r in endpoints.http if r.method == "POST"]
        for path in ("/v1/models/m:predict", *posts):
            assert rest(server, path, body, headers).status < 500
    assert not (tmp_path / "unpickled").exists()


def test_a_failed_request_is_freed_with_no_garbage_collection(tmp_path):
    """An exception holds its frames, and they hold the request's tensors."""

    def alive():
        return sum(type(each) is Request for each in gc.get_objects())

    with asking(python_model(tmp_path / "m", FAILING)) as (_, ask):
        gc.disable()
        try:
            before = alive()
            for way in calls.WAYS_IN * 5:
                assert "out of order" in ask(way, "m").text
            eventually(lambda: alive() - before < 5)  # A thread may keep its last.
        finally:
            gc.enable()


def test_onnx_runtimes_threads_do_not_spin(tmp_path):
    path = models.half_plus_two(tmp_path / "m.onnx")
    session = backend_for(path).load(path, LoadOptions())[DEFAULT_SIGNATURE]
    options = session._runtime.get_session_options()
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "0"


def test_strings_that_share_an_onnx_batch_stay_whole_and_apart(tmp_path):
    """It would show bytes as their repr, run a full-width one into the next, and stop at a NUL."""
    sent = [np.array([b"full"], "S4"), np.array([b"next"], object), np.array(["a\0b\0"], object)]
    sent += [np.array([b"\xff"], object), np.array(["é"])]
    path = models.identity(tmp_path / "m.onnx", "string", (None,))
    flags = {"batching": {"max_batch_size": 4, "batch_timeout_ms": 60_000}}
    with serving(path, flags=flags) as server, Client(server.grpc_address) as client:
        results = client.map("m", ({"x": x} for x in sent))
        answers = [next(results) for _ in range(3)]
        with pytest.raises(CarpoolError, match="UTF-8") as refused:
            next(results)
        answers += results
    assert refused.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert [answer["y"].item() for answer in answers] == ["full", "next", "a\0b\0", "é"]
    assert {answer.metadata.batch_size for answer in answers} == {4}


def test_a_versions_series_go_when_it_is_unloaded(tmp_path):
    def series_of_version_1():
        lines = http_get(running.server, "/metrics").splitlines()
        return {line.partition("{")[0] for line in lines if 'version="1"' in line}

    put(tmp_path, "m/1", 1)
    with driven(tmp_path) as running:
        assert running.answer("m") == 1
        assert "carpool_requests_total" in series_of_version_1()
        put(tmp_path, "m/2", 2)
        running.poll()
        assert not series_of_version_1()
