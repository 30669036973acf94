"""Lane lag, garbage collection, CPU throttling and workers' memory."""

import gc
import re
import sys
import threading
import time
from pathlib import Path

import pytest

from carpool_server.observability.stalls import throttled_seconds
from support.kserve import python_model
from support.scripted import eventually, request, scripted_server
from support.servers import metric, serving

ECHO = """
from carpool_server import TensorSpec

class Model:
    inputs = outputs = {"x": TensorSpec("float32", (None,))}

    def run(self, x):
        return {"x": x}
"""


def test_a_long_turn_of_the_lane_is_counted_whole(tmp_path):
    with scripted_server(tmp_path) as scripted:
        gateway, stalled = scripted.server.gateway, []
        submit = gateway.submit

        def dawdle(*arguments):
            began = time.monotonic()
            threading.Event().wait(0.06)
            stalled.append(time.monotonic() - began)
            return submit(*arguments)

        gateway.submit = dawdle
        assert scripted.metric("lane_lag_seconds_count") == 0
        scripted.stub.Run(request(1))
        eventually(lambda: scripted.metric("lane_lag_seconds_sum") >= stalled[0])
        quick = scripted.metric("lane_lag_seconds_bucket", le="0.05")
        assert quick < scripted.metric("lane_lag_seconds_count")


def test_collections_are_timed_until_the_server_stops(tmp_path):
    callbacks = list(gc.callbacks)
    with scripted_server(tmp_path) as scripted:
        pauses = scripted.server.monitor.stalls.gc_pause
        gc.disable()
        try:
            before, began = pauses.snapshot(), time.perf_counter()
            gc.collect(1)
            took, added = time.perf_counter() - began, pauses.snapshot().minus(before)
        finally:
            gc.enable()
        assert added.total == 1
        assert 0 < added.sum <= took
        assert scripted.metric("gc_pause_seconds_count") >= 1
    assert gc.callbacks == callbacks


V1_STAT = "nr_periods 9\nnr_throttled 2\nthrottled_time 2500000000\n"
V2_STAT = "usage_usec 7\nnr_throttled 2\nthrottled_usec 1500000\n"


@pytest.mark.parametrize(
    ("membership", "files", "seconds"),
    [
        ("0::/\n", {"": V2_STAT}, 1.5),
        ("0::/a.slice/b:c\n", {"a.slice/b:c": V2_STAT, "a.slice": V2_STAT, "z": V2_STAT}, 3.0),
        ("0::/\n", {"": "usage_usec 7\n"}, None),
        ("4:cpu,cpuacct:/docker/1f\n3:cpuset:/x\n", {"cpu": V1_STAT, "cpu/x": V1_STAT}, 2.5),
        ("1:cpu:/a\n0::/\n", {"cpu/a": V1_STAT}, 2.5),
        (None, {}, None),
    ],
    ids=["v2 container", "v2 service", "v2 without cpu", "v1 container", "v1 host", "no cgroups"],
)
def test_throttling(tmp_path, membership, files, seconds):
    for group, text in files.items():
        (tmp_path / group).mkdir(parents=True, exist_ok=True)
        (tmp_path / group / "cpu.stat").write_text(text)
    if membership:
        (tmp_path / "membership").write_text(membership)
    assert throttled_seconds(tmp_path, tmp_path / "membership") == pytest.approx(seconds)


@pytest.mark.skipif(sys.platform != "linux", reason="it is read from /proc")
def test_a_workers_memory_is_what_the_kernel_says(tmp_path):
    settings = python_model(tmp_path / "echo", ECHO) / "carpool.toml"
    settings.write_text('execution = {isolation = "process", instances = 1}')
    with serving(tmp_path / "echo") as server:
        [pid] = server.registry.resolve("echo").worker_pids()
        kib = re.search(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]
        exported = metric(server, "carpool_worker_resident_memory_bytes", model="echo")
    assert exported == pytest.approx(1024 * int(kib), rel=0.05)
