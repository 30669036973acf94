"""Settings that change while a server runs, and pipelines that wait for their models."""

import logging
import re
import shutil
import threading
import tomllib
from pathlib import Path

import grpc
import numpy as np
import pytest

from carpool_client import CarpoolError
from carpool_server.backends import LoadError
from carpool_server.models.discovery.found import FoundModel, FoundVersion
from carpool_server.models.recipes import make_offer
from carpool_server.settings import ModelSettings
from support.folders import write
from support.lifecycle import PATIENCE, driven, put

PIPELINE = """
[graph]
arguments = ["x"]
nodes.first = {model = "m", inputs = {x = "x"}}
results.y = "first.y"
"""


@pytest.fixture
def repository(tmp_path):
    for version in (1, 2, 3):
        put(tmp_path / "models", f"m/{version}", version)
    return tmp_path / "models"


def configure(repository, text):
    write(repository, "m/carpool.toml", content=text)


def max_batch_size(server):
    return server.registry.resolve("m").settings.batching.max_batch_size


@pytest.mark.parametrize(
    ("policy", "served"),
    [("", [3]), ("latest = 2", [2, 3]), ("all = true", [1, 2, 3]), ("specific = [1]", [1])],
)
def test_policies_hold_from_a_cold_start(repository, policy, served):
    configure(repository, f"[versions]\n{policy}")
    with driven(repository) as server:
        assert server.states("m") == dict.fromkeys(served, "READY")
        assert server.answer("m") == max(served)


def test_moving_labels_or_the_policy_reloads_nothing(repository):
    configure(repository, "[versions]\nall = true\nlabels = {stable = 1}")
    with driven(repository) as server:
        assert server.answer("m", "stable") == 1
        configure(repository, "[versions]\nlatest = 1\nlabels = {stable = 2}")
        server.poll()
        assert (server.answer("m", "stable"), server.answer("m")) == (2, 3)
        assert server.states("m") == {1: "UNLOADED", 2: "READY", 3: "READY"}
        assert sorted(server.gates.loads) == ["m/1", "m/2", "m/3"]


@pytest.mark.parametrize(
    ("before", "after", "reloads"), [("nan", "nan", False), ("1", "true", True), ("1", "1.0", True)]
)
def test_settings_count_as_changed_by_what_they_say(tmp_path, before, after, reloads):
    model = FoundModel("m", tmp_path, {1: FoundVersion(tmp_path, tmp_path / "model.py")})
    old, new = (
        make_offer(model, ModelSettings(attrs=tomllib.loads(f"a = {value}"))).recipes[1]
        for value in (before, after)
    )
    assert (old != new) is reloads


def test_a_label_keeps_its_version_until_the_next_is_loaded(repository):
    configure(repository, "versions.labels = {stable = 1}")
    with driven(repository, hold=["m/2"]) as server:
        configure(repository, "versions.labels = {stable = 2, canary = 2}")
        server.manager.poll()
        assert server.answer("m", "stable") == 1
        with pytest.raises(CarpoolError, match="version 2 is loading") as caught:
            server.answer("m", "canary")
        assert caught.value.code is grpc.StatusCode.UNAVAILABLE
        server.gates.release()
        server.poll()
        assert (server.answer("m", "stable"), server.states("m")[1]) == (2, "UNLOADED")


def test_asking_for_a_version_that_is_not_there_says_so_and_unloads_nothing(repository):
    with driven(repository) as server:
        configure(repository, "versions.specific = [9]")
        server.poll()
        assert server.answer("m") == 3
        assert "ask for version 9, and its folder has only 1, 2, 3" in server.error("m")


def test_new_batching_settings_are_applied_and_logged(repository, caplog):
    caplog.set_level(logging.INFO, "carpool_server")
    with driven(repository) as server:
        configure(repository, "[batching]\nmax_batch_size = 8\nbatch_timeout_ms = 2")
        server.poll(times=2)
        assert max_batch_size(server) == 8
    change = "256 rows with the learned policy to up to 8 rows with a fixed wait of 2 ms"
    assert caplog.text.count(change) == 1


def test_unreadable_settings_leave_the_last_good_ones_in_force(repository, caplog):
    configure(repository, "batching.max_batch_size = 8")
    with driven(repository) as server:
        configure(repository, "batching.max_bach_size = 4")
        put(repository, "m/4", 4)
        server.poll(times=3)
        assert (server.answer("m"), max_batch_size(server)) == (4, 8)
        assert "did you mean batching.max_batch_size?" in server.error("m")
        assert caplog.text.count("max_bach_size") == 1
        configure(repository, "batching.max_batch_size = 8 # as it was")
        server.poll()
        assert (server.error("m"), server.gates.loads) == ("", ["m/3", "m/4"])


def test_settings_that_do_not_fit_the_model_leave_it_serving(repository):
    with driven(repository) as server:
        configure(repository, "batching.pad.typo = 0")
        server.poll()
        assert server.answer("m") == 3
        assert "no input 'typo'" in server.error("m", 3)
        (repository / "m/carpool.toml").unlink()
        server.poll()
        assert (server.error("m", 3), server.gates.loads) == ("", ["m/3"])


def test_broken_settings_at_a_cold_start_serve_nothing_until_mended(repository):
    configure(repository, "[batching")
    with driven(repository) as server:
        with pytest.raises(CarpoolError, match="is not valid TOML"):
            server.answer("m")
        configure(repository, "")
        server.poll()
        assert server.answer("m") == 3


def test_a_changed_triton_config_is_applied(repository):
    write(repository, "m/config.pbtxt", content="max_batch_size: 4 dynamic_batching {}")
    with driven(repository) as server:
        assert max_batch_size(server) == 4
        write(repository, "m/config.pbtxt", content="max_batch_size: 16 dynamic_batching {}")
        server.poll()
        assert max_batch_size(server) == 16


def test_a_changed_warm_up_sample_reloads(repository):
    configure(repository, 'warmup.samples = "sample.npy"')
    np.save(repository / "m/sample.npy", np.ones((1, 16), np.float32))
    with driven(repository) as server:
        np.save(repository / "m/sample.npy", np.ones((2, 16), np.float32))
        server.poll(times=2)
        assert server.gates.loads == ["m/3", "m/3"]


def test_the_config_file_adds_changes_and_removes_models(repository, tmp_path, caplog):
    config = tmp_path / "server.toml"
    put(tmp_path, "elsewhere", 9)
    config.write_text('models.old.path = "elsewhere"')
    with driven(repository, config=config) as server:
        config.write_text(
            'port = 1\nmodels.new.path = "elsewhere"\nmodels.m.batching.max_batch_size = 8'
        )
        server.poll(times=2)
        server.wait_for(lambda: set(server.registry.entries) == {"m", "new"})
        assert (server.answer("new"), max_batch_size(server)) == (9, 8)
        assert caplog.text.count("a change to port needs a restart") == 1
        config.write_text("[models.m")
        server.poll(times=3)
        assert (server.answer("new"), max_batch_size(server)) == (9, 8)
        assert caplog.text.count("The settings stay as they were") == 1


def test_a_hook_gives_each_version_its_settings_or_fails_it(repository):
    def by_folder(settings, folder):
        batching = settings.batching.model_copy(
            update={"max_batch_size": 6 // (3 - int(folder.name))}
        )
        return settings.model_copy(update={"batching": batching})

    with driven(repository, version_settings=by_folder) as server:
        assert server.error("m", 3).startswith("ZeroDivisionError")
        assert (server.answer("m"), max_batch_size(server)) == (2, 6)


def test_start_up_ends_only_once_a_pipeline_has_loaded(repository):
    write(repository, "a_pipeline/carpool.toml", content=PIPELINE)
    with driven(repository, hold=["m/3", "a_pipeline/1"], wait=False) as server:
        server.wait_for(lambda: server.states("a_pipeline") == {1: "FAILED"})
        assert "model 'm'" in server.error("a_pipeline", 1)
        server.gates.release("m/3")
        assert server.gates.reached["a_pipeline/1"].wait(PATIENCE)
        assert not server.registry.started.is_set()
        server.gates.release()
        assert server.registry.started.wait(PATIENCE)
        assert server.answer("a_pipeline") == 3


@pytest.mark.parametrize("spoilt", [False, True])
def test_pipelines_warn_of_their_models_only_once_those_have_failed(repository, caplog, spoilt):
    write(repository, "inner/carpool.toml", content=PIPELINE)
    write(repository, "outer/carpool.toml", content=PIPELINE.replace('"m"', '"inner"'))
    may_load = threading.Event()

    def hold_m(settings, folder):
        if folder.parent.name == "m" and may_load.wait(PATIENCE) and spoilt:
            raise LoadError("it is spoilt")
        return settings

    def warned():
        return sorted(r.args[0] for r in caplog.records if r.levelname == "WARNING")

    with driven(repository, wait=False, version_settings=hold_m) as server:
        server.wait_for(lambda: server.states("inner") == server.states("outer") == {1: "FAILED"})
        server.manager.poll()
        early = warned()
        may_load.set()
        assert server.registry.started.wait(PATIENCE)
        server.poll()
        assert (early, warned()) == ([], ["inner", "outer"] if spoilt else [])


def test_a_pipeline_in_the_config_file_loads_when_its_model_arrives(repository, tmp_path):
    config = tmp_path / "server.toml"
    config.write_text(PIPELINE.replace("[graph]", "[models.p.graph]"))
    shutil.move(repository / "m", tmp_path)
    with driven(repository, config=config) as server:
        assert server.states("p") == {1: "FAILED"}
        shutil.move(tmp_path / "m", repository)
        server.poll()
        assert server.answer("p") == 3
        put(repository, "m/4", 4)
        server.poll()
        assert (server.answer("p"), server.gates.loads.count("p/1")) == (4, 1)


def manual_example():
    manual = (Path(__file__).parents[4] / "docs" / "guides" / "models.md").read_text()
    return re.search(r"```toml\n(\[versions\].*?)```", manual, re.DOTALL)[1]


@pytest.mark.parametrize(
    ("settings", "default"),
    [
        (manual_example(), 3),
        ("versions.labels = { stable = 3, canary = 5 }", 3),
        ("versions = { latest = 1, labels = { stable = 3, canary = 5 } }", 5),
    ],
    ids=["manual", "no policy", "latest"],
)
def test_where_unlabelled_requests_go_beside_a_canary(tmp_path, settings, default):
    for version in (3, 5):
        put(tmp_path, f"m/{version}", version)
    (tmp_path / "m" / "carpool.toml").write_text(settings)
    with driven(tmp_path) as server:
        assert [server.answer("m", v) for v in (None, "stable", "canary")] == [default, 3, 5]


@pytest.mark.parametrize("served", ["", "m/1/model.onnx"])
@pytest.mark.parametrize(
    "name", ["Config.pbtxt", "config.pbtxt.txt", "Carpool.toml", "carpool.toml.txt"]
)
def test_a_settings_file_as_an_editor_names_it(tmp_path, name, served):
    put(tmp_path, "m/1", 1)
    text = "max_batch_size: 7" if "pbtxt" in name else "batching.max_batch_size = 7"
    (tmp_path / "m" / name).write_text(text)
    with driven(tmp_path / served) as server:
        assert server.registry.resolve("m").settings.batching.max_batch_size == 7


@pytest.mark.parametrize("name", ["1/carpool.toml", "1/config.pbtxt", "carpool.toml.txt"])
def test_a_settings_file_that_does_not_count_is_told_of_once(tmp_path, caplog, name):
    put(tmp_path, "m/1", 1)
    for file in ("carpool.toml", name):
        (tmp_path / "m" / file).write_text("#")
    with driven(tmp_path) as server:
        put(tmp_path, "m/1", 2)
        server.poll()
    assert caplog.text.count(f"{name}' is ignored") == 1
