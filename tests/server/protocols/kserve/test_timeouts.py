from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from support.kserve import GATE, Triton, gated_model
from support.servers import serving

X = {"x": np.int32([1])}
POLICY = "dynamic_batching { default_queue_policy { default_timeout_microseconds: 300000 } }"


def refusal(client, **options):
    with pytest.raises(InferenceServerException) as raised:
        client.run("m", X, **options)
    return raised.value.status()


def test_a_timeout_is_answered_while_the_model_still_runs(tmp_path, kind):
    with serving(gated_model(tmp_path / "m")) as server, Triton(server, kind) as client:
        try:
            running, waiting = (refusal(client, timeout=300_000) for _ in range(2))
            assert running == waiting == client.status("UNAVAILABLE", 503)
        finally:
            GATE.open.set()
        assert client.run("m", X, timeout=60_000_000).as_numpy("y") == 1
        assert GATE.entered.qsize() == 2


def test_the_default_timeout_bounds_only_the_wait(tmp_path, kind):
    (gated_model(tmp_path / "m") / "config.pbtxt").write_text(POLICY)
    with (
        serving(tmp_path / "m") as server,
        Triton(server, "grpc") as first,
        Triton(server, kind) as second,
        ThreadPoolExecutor() as threads,
    ):
        running = threads.submit(first.run, "m", X)
        try:
            GATE.entered.get(timeout=60)
            assert refusal(second) == second.status("UNAVAILABLE", 503)
        finally:
            GATE.open.set()
        assert running.result().as_numpy("y") == 1
