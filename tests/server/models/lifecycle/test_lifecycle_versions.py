"""Versions that come, go and break while a server runs."""

import logging
import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import numpy as np
import pytest

from carpool_batching import Code, SessionError
from carpool_client import CarpoolError, Client
from carpool_server.models.sources import Source
from carpool_server.settings import ConfiguredModel
from support.folders import write
from support.lifecycle import PATIENCE, driven, eventually, put
from support.servers import carpool_command, server_process

SAVED_MODEL = Path(__file__).parents[5] / "shared/testdata/tf-serving/saved_model_half_plus_two_cpu"


def refusal(server, model, version=None):
    with pytest.raises(CarpoolError) as caught:
        server.answer(model, version)
    return caught.value.code, str(caught.value)


def truncate(file):
    file.write_bytes(file.read_bytes()[:40])


def test_the_old_version_serves_until_the_new_one_is_warm(tmp_path, caplog):
    caplog.set_level(logging.INFO, "carpool_server")
    put(tmp_path, "m/1", 1)
    with driven(tmp_path, hold=["m/2"]) as server:
        put(tmp_path, "m/2", 2)
        server.manager.poll()
        assert server.gates.reached["m/2"].wait(PATIENCE)
        assert server.states("m") == {1: "READY", 2: "LOADING"}
        assert server.answer("m") == 1
        assert refusal(server, "m", 2)[0] is grpc.StatusCode.UNAVAILABLE
        server.gates.release()
        server.poll()
        assert server.states("m") == {1: "UNLOADED", 2: "READY"}
        assert server.answer("m") == 2
        assert refusal(server, "m", 1)[0] is grpc.StatusCode.NOT_FOUND
    for line in ("version 2 loaded", "swapped from version 1 to 2", "version 1 unloaded"):
        assert caplog.text.count(f"Model m {line}") == 1


def test_swaps_under_load_fail_no_request(tmp_path):
    put(tmp_path, "m/1", 1)
    done = threading.Event()

    def call():
        seen = []
        while not seen or not done.is_set():
            out = server.client.run("m", {"x": np.ones((1, 16), np.float32)})
            assert out["y"][0, 0] == out.version + 2
            seen.append(out.version)
        return seen

    with driven(tmp_path) as server, ThreadPoolExecutor(4) as pool:
        callers = [pool.submit(call) for _ in range(4)]
        try:
            for version in range(2, 14):
                put(tmp_path, f"m/{version}", version)
                server.poll()
                assert server.answer("m") == version
        finally:
            done.set()
        for caller in callers:
            assert caller.result() == sorted(caller.result())
        assert len(server.states("m")) <= 11


def test_a_change_is_noticed_without_being_asked(tmp_path):
    with driven(tmp_path, poll_interval_s=0.01) as server:
        put(tmp_path, "m/1", 1)
        server.wait_for(lambda: server.states("m") == {1: "READY"})
        shutil.rmtree(tmp_path / "m")
        server.wait_for(lambda: not server.registry.entries)


def test_deleting_the_newest_version_rolls_back(tmp_path):
    put(tmp_path, "m/1", 1)
    put(tmp_path, "m/2", 2)
    with driven(tmp_path, hold=["m/1"]) as server:
        shutil.rmtree(tmp_path / "m/2")
        server.manager.poll()
        assert server.answer("m") == 2
        server.gates.release()
        server.poll()
        assert server.answer("m") == 1


def test_a_broken_version_is_reported_once_and_retried_when_it_changes(tmp_path, caplog):
    put(tmp_path, "m/1", 1)
    with driven(tmp_path) as server:
        truncate(put(tmp_path, "m/2", 2))
        write(tmp_path, "m/3/")
        server.poll(times=3)
        assert server.states("m") == {1: "READY", 2: "FAILED", 3: "FAILED"}
        assert "model.onnx" in server.error("m", 2)
        assert server.error("m", 2) in refusal(server, "m", 2)[1]
        assert server.answer("m") == 1
        assert caplog.text.count("Model m version 2 did not load") == 1
        put(tmp_path, "m/2", 2)
        server.poll()
        assert (server.answer("m"), server.error("m", 2)) == (2, "")


def test_a_cold_start_falls_back_on_an_older_version(tmp_path):
    put(tmp_path, "m/1", 1)
    truncate(put(tmp_path, "m/2", 2))
    with driven(tmp_path) as server:
        assert server.states("m") == {1: "READY", 2: "FAILED"}


def test_a_file_overwritten_in_place_replaces_its_version_only_once_it_loads(tmp_path):
    file = put(tmp_path, "m", 1)
    with driven(file) as server:
        truncate(file)
        server.poll()
        assert server.answer("m") == 1
        assert server.states("m") == {1: "READY"}
        assert server.error("m", 1)
        put(tmp_path, "m", 5)
        server.poll()
        assert (server.answer("m"), server.error("m", 1)) == (5, "")


def test_a_copy_whose_files_changed_under_it_never_takes_a_request(tmp_path):
    put(tmp_path, "m/1", 1)
    with driven(tmp_path, hold=["m/2"]) as server:
        published = []
        server.registry.on_change(
            lambda: published.extend(server.registry.entries["m"].versions.values())
        )
        put(tmp_path, "m/2", 2)
        server.manager.poll()
        assert server.gates.reached["m/2"].wait(PATIENCE)
        put(tmp_path, "m/2", 7)
        server.gates.release()
        server.poll()
        assert server.answer("m") == 7
        assert len({version for version in published if version.number == 2}) == 1


WRITES_TO_ITS_FOLDER = """
import pathlib, uuid
from carpool_server import TensorSpec

class Model:
    inputs = {"x": TensorSpec("float32", (None, 16))}
    outputs = {"y": TensorSpec("float32", (None, 16))}

    def __init__(self):
        pathlib.Path(__file__).with_name(uuid.uuid4().hex).touch()

    def run(self, x):
        return {"y": x * 3}
"""


@pytest.mark.parametrize(("by_full_path", "loads"), [(False, 1), (True, 2)])
def test_a_model_that_writes_to_its_folder_as_it_loads_settles(
    tmp_path, caplog, by_full_path, loads
):
    file = repr(str(tmp_path / "m/model.py")) if by_full_path else "__file__"
    write(tmp_path, "m/model.py", content=WRITES_TO_ITS_FOLDER.replace("__file__", file))
    write(tmp_path, "m/carpool.toml", content='execution.isolation = "thread"')
    with driven(tmp_path) as server:
        server.poll(times=3)
        assert server.answer("m") == 1
        assert server.gates.loads == ["m/1"] * loads
        assert ("writes to its own folder" in caplog.text) is by_full_path


def test_hung_loads_block_neither_other_models_nor_their_own_repair(tmp_path):
    hung = [f"hung{index}/1" for index in range(5)]
    for folder in [*hung, "quick/1"]:
        put(tmp_path, folder, 1)
    with driven(tmp_path, hold=hung, wait=False) as server:
        server.wait_for(lambda: server.states("quick") == {1: "READY"})
        assert server.server.health.why_not_ready() == "models are loading"
        assert server.gates.reached["hung0/1"].wait(PATIENCE)
        put(tmp_path, "hung0/2", 2)
        server.manager.poll()
        server.wait_for(lambda: server.states("hung0") == {1: "UNLOADED", 2: "READY"})
        server.gates.release()
        assert server.registry.started.wait(PATIENCE)
        assert server.server.health.is_ready()
        assert server.answer("hung0") == 2


def test_a_load_past_its_time_limit_fails_and_start_up_ends(tmp_path):
    put(tmp_path, "m/1", 1)
    with driven(tmp_path, hold=["m/1"], load_timeout_s=0.01) as server:
        assert server.states("m") == {1: "FAILED"}
        assert "load_timeout_s" in server.error("m", 1)


def test_when_hung_loads_hold_every_thread_others_say_so_and_load_once_one_ends(
    tmp_path, caplog, monkeypatch
):
    monkeypatch.setattr("carpool_server.models.lifecycle.workers.MAX_THREADS", 2)
    for folder in ("a/1", "b/1"):
        put(tmp_path, folder, 1)
    with driven(tmp_path, hold=["a/1", "b/1"], wait=False) as server:
        assert all(server.gates.reached[folder].wait(PATIENCE) for folder in ("a/1", "b/1"))
        for folder in ("a/1", "b/1"):
            put(tmp_path, folder, 2).rename(tmp_path / folder / "renamed.onnx")
        put(tmp_path, "c/1", 3)
        server.poll()
        assert server.registry.started.wait(PATIENCE)
        assert "all 2 loading threads are stuck in loads of 'a', 'b'" in refusal(server, "c")[1]
        assert caplog.text.count("All 2 carpool-load threads are slow or stuck") == 1
        server.gates.release("a/1")
        server.wait_for(lambda: server.states("a") == {1: "READY"})
        server.gates.release()
        server.wait_for(lambda: len(server.registry.served_versions()) == 3)
        assert [server.answer(name) for name in "abc"] == [2, 2, 3]


def test_a_worker_process_that_hangs_as_it_loads_is_ended_at_the_time_limit(tmp_path):
    write(tmp_path, "m/model.py", content="import threading; threading.Event().wait()")
    with driven(tmp_path, load_timeout_s=0.05) as server:
        assert server.states("m") == {1: "FAILED"}
        assert "0.05 s" in server.error("m", 1)
        assert eventually(lambda: not server.manager.is_loading)


def test_stopping_does_not_wait_for_a_hung_load(tmp_path):
    put(tmp_path, "m/1", 1)
    with driven(tmp_path, hold=["m/1"], wait=False) as server, ThreadPoolExecutor(1) as pool:
        assert server.gates.reached["m/1"].wait(PATIENCE)
        waiting = pool.submit(server.manager.settle)
        assert server.server.stop()
        assert server.manager.is_loading
        assert waiting.exception().code is Code.UNAVAILABLE


@pytest.mark.parametrize("leaves_an_empty_folder", [False, True])
@pytest.mark.parametrize("source", ["{}", "m={}"])
def test_a_volume_that_goes_away_unloads_nothing(tmp_path, source, leaves_an_empty_folder, caplog):
    volume = tmp_path / "volume"
    put(volume, "m/1" if source == "{}" else "1", 1)
    with driven(source.format(volume)) as server:
        volume.rename(tmp_path / "away")
        if leaves_an_empty_folder:
            volume.mkdir()
        server.poll(times=4)
        assert server.answer("m") == 1
        assert str(volume) in server.error("m")
        assert caplog.text.count("Model m still serves") == 1
        (tmp_path / "away").rename(volume)
        server.poll()
        assert (server.error("m"), server.gates.loads) == ("", ["m/1"])


def test_a_rival_for_the_name_unloads_nothing(tmp_path):
    file = put(tmp_path, "m/1", 1)
    with driven(tmp_path) as server:
        shutil.copy(file, tmp_path / "m.onnx")
        server.poll(times=3)
        assert server.answer("m") == 1
        assert "same name" in server.error("m")


def test_a_model_goes_once_two_polls_have_missed_it(tmp_path):
    put(tmp_path, "m/1", 1)
    with driven(tmp_path) as server:
        shutil.rmtree(tmp_path / "m")
        server.poll()
        assert server.answer("m") == 1
        put(tmp_path, "m/1", 2)
        server.poll()
        assert server.answer("m") == 2
        shutil.rmtree(tmp_path / "m")
        server.poll(times=2)
        server.wait_for(lambda: not server.registry.entries)
        assert refusal(server, "m")[0] is grpc.StatusCode.NOT_FOUND


def test_an_unloaded_model_stays_so_until_it_is_loaded(tmp_path):
    put(tmp_path, "m/1", 1)
    with driven(tmp_path) as server:
        server.manager.unload("m")
        put(tmp_path, "m/2", 2)
        server.poll()
        assert server.states("m") == {1: "UNLOADED"}
        server.manager.load("m")
        assert server.answer("m") == 2


def test_load_finds_a_new_model_and_leaves_the_others(tmp_path):
    put(tmp_path, "a/1", 1)
    with driven(tmp_path) as server:
        put(tmp_path, "a/2", 2)
        put(tmp_path, "b/1", 3)
        server.manager.load("b")
        assert (server.answer("a"), server.answer("b")) == (1, 3)


def test_load_and_unload_say_why_they_cannot(tmp_path):
    truncate(put(tmp_path, "m/1", 1))
    with driven(tmp_path) as server:
        with pytest.raises(SessionError, match=r"did not load: .*model\.onnx"):
            server.manager.load("m")
        for action in (server.manager.load, server.manager.unload):
            with pytest.raises(SessionError, match=r"unknown model '\.\./m'") as caught:
                action("../m")
            assert caught.value.code is Code.NOT_FOUND


def test_reconfigure_replaces_sources_and_settings(tmp_path):
    for folder, scale in {"a/1": 1, "b/1": 2, "b/2": 3, "c/1": 4}.items():
        put(tmp_path, folder, scale)
    with driven(tmp_path / "a", tmp_path / "c") as server:
        sources = [Source(str(tmp_path / name), name) for name in ("b", "c", "absent")]
        pinned = ConfiguredModel.model_validate({"versions": {"specific": [1]}})
        server.manager.reconfigure(sources, {"b": pinned})
        assert (server.answer("b"), server.answer("c")) == (2, 4)
        assert refusal(server, "a")[0] is grpc.StatusCode.NOT_FOUND
        assert "No such file" in server.error("absent")
        assert server.gates.loads.count("c/1") == 1


def test_a_missing_path_is_one_line(tmp_path):
    command = carpool_command("serve", tmp_path / "absent", "--port", 0, "--http-port", 0)
    ended = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert ended.returncode == 1
    assert ended.stderr == f"error: cannot read '{tmp_path}/absent': No such file or directory\n"


def test_a_server_whose_only_model_failed_says_why_and_keeps_watching(tmp_path):
    truncate(put(tmp_path, "m/1", 1))
    with server_process("serve", tmp_path, "--port", 0, "--http-port", 0) as server:
        assert "m is not served: " in server.banner
        assert "watching for changes" in server.banner
        put(tmp_path, "m/1", 1)
        with Client(server.grpc_address, retries=0) as client:
            client.wait_until_ready("m")
            assert client.run("m", {"x": np.ones((1, 16), np.float32)})["y"][0, 0] == 3


@pytest.mark.frameworks
@pytest.mark.skipif(not SAVED_MODEL.exists(), reason="needs ../shared/testdata")
def test_a_saved_model_without_its_variables_waits_for_them(tmp_path):
    original = next(SAVED_MODEL.iterdir())
    shutil.copytree(original, tmp_path / "m/1")
    with driven(tmp_path) as server:
        shutil.copytree(original, tmp_path / "m/2", ignore=shutil.ignore_patterns("variables"))
        server.poll()
        assert server.states("m") == {1: "READY", 2: "FAILED"}
        assert "variables" in server.error("m", 2)
        shutil.copytree(original / "variables", tmp_path / "m/2/variables")
        server.poll()
        assert server.states("m") == {1: "UNLOADED", 2: "READY"}
