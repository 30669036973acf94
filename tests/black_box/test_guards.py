"""Ways in which ONNX Runtime, grpcio and Prometheus's client have hurt other servers."""

import grpc
import numpy as np
import pytest

from carpool_client import CarpoolError, Client
from carpool_server.backends import DEFAULT_SIGNATURE, LoadOptions, backend_for
from support import models
from support.lifecycle import driven, put
from support.servers import http_get, serving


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
