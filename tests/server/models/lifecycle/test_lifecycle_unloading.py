"""An old version finishes its requests, then leaves nothing behind."""

import sys
import threading
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from carpool_server.models.lifecycle.workers import MAX_THREADS, Workers
from carpool_server.models.manager import pause_between_polls
from support.folders import write
from support.lifecycle import PATIENCE, driven, put
from support.servers import http_get, metric

MODEL = """
import lifecycle_probe as probe
from carpool_server import TensorSpec

class Model:
    inputs = {"x": TensorSpec("float32", (None, 16))}
    outputs = {"y": TensorSpec("float32", (None, 16))}

    def __init__(self):
        self.itself = self
        probe.on_load(self)

    def run(self, x):
        probe.on_run()
        return {"y": x * 3}
"""


@pytest.fixture
def probe(monkeypatch, tmp_path):
    """A module through which the Python model in `m/1` reaches the test."""
    module = types.ModuleType("lifecycle_probe")
    module.on_load = module.on_run = lambda *_: None
    monkeypatch.setitem(sys.modules, module.__name__, module)
    write(tmp_path, "m/1/model.py", content=MODEL)
    write(tmp_path, "m/carpool.toml", content='execution.isolation = "thread"')
    return module


def when_freed(thing):
    freed = threading.Event()
    weakref.finalize(thing, freed.set)
    return freed


def test_an_old_version_finishes_its_request_and_holds_up_nothing(tmp_path, probe):
    entered, proceed = threading.Event(), threading.Event()
    with driven(tmp_path) as server, ThreadPoolExecutor(1) as pool:
        probe.on_run = lambda: (entered.set(), proceed.wait(PATIENCE))
        slow = pool.submit(server.answer, "m")
        assert entered.wait(PATIENCE)
        for version in (2, 3):
            put(tmp_path, f"m/{version}", version)
            server.manager.poll()
            server.manager.settle()
        server.wait_for(lambda: server.states("m") == {1: "UNLOADING", 2: "UNLOADED", 3: "READY"})
        assert server.answer("m") == 3
        proceed.set()
        assert slow.result() == 1
        server.wait_for(lambda: server.states("m")[1] == "UNLOADED")


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("change", ["new version", "new settings", "unload"])
def test_nothing_keeps_a_closed_version_alive(tmp_path, probe, change):
    freed = []
    probe.on_load = lambda model: freed.append(when_freed(model))
    put(tmp_path, "other/1", 1)
    with driven(tmp_path) as server:
        probe.on_load = lambda model: None
        for model in ["other", "m", "m", "m"]:  # Enough for routes and templates to be learned.
            assert server.answer(model) == 1
        assert metric(server.server, "carpool_batch_size_count", model="m", version="1") >= 3
        freed.append(when_freed(server.registry.resolve("m")))
        freed.append(when_freed(server.registry.resolve("m").signature().session))
        if change == "new version":
            put(tmp_path, "m/2", 2)
        elif change == "new settings":
            with (tmp_path / "m/carpool.toml").open("a") as file:
                file.write("\nbatching.max_batch_size = 2")
        else:
            server.manager.unload("m")
        server.poll()
        assert [event.wait(10) for event in freed] == [True] * 3
        if change != "new settings":
            assert 'model="m",version="1"' not in http_get(server.server, "/metrics")


@pytest.mark.usefixtures("no_collector")
def test_nothing_keeps_a_model_that_failed_to_load_alive(tmp_path, probe):
    freed = []
    probe.on_load = lambda model: (freed.append(when_freed(model)), sys.exit("no weights"))
    with driven(tmp_path) as server:
        assert "no weights" in server.error("m", 1)
        assert freed[0].wait(10)


def test_loading_threads_end_when_idle(tmp_path):
    before = set(threading.enumerate())
    for index in range(20):
        put(tmp_path, f"m{index}/1", 1)
    with driven(tmp_path) as server:
        assert len(server.registry.served_versions()) == 20
        for thread in set(threading.enumerate()) - before:
            if thread.name == "carpool-load":
                thread.join(PATIENCE)
                assert not thread.is_alive()


@pytest.mark.parametrize(("patience_s", "most"), [(3600, 3), (0.001, MAX_THREADS)])
def test_workers_go_past_their_size_only_for_slow_jobs(monkeypatch, patience_s, most):
    monkeypatch.setattr("carpool_server.models.lifecycle.workers.PATIENCE_SECONDS", patience_s)
    workers, release = Workers("test", size=3), threading.Event()
    begun, threads = threading.Semaphore(0), []

    def job():
        threads.append(threading.current_thread())
        begun.release()
        release.wait(PATIENCE)

    for _ in range(MAX_THREADS + 10):
        workers.submit(job)
    for _ in range(most):
        assert begun.acquire(timeout=PATIENCE)
    assert not workers.wait_until_idle(0.02)
    assert len(threads) == most
    release.set()
    assert workers.wait_until_idle(PATIENCE)
    assert len(threads) == MAX_THREADS + 10


@pytest.mark.parametrize(("cost", "pause"), [(0.001, 1), (0.015, 1.5), (0.1, 2), (2, 8)])
def test_costly_scans_are_made_less_often(cost, pause):
    assert pause_between_polls(1.0, cost) == pytest.approx(pause)
