"""Models at a URL, on fsspec's in-memory file system."""

import threading

import fsspec
import grpc
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from carpool_client import CarpoolError
from support.lifecycle import PATIENCE, driven, put


class Store:
    def __init__(self, folder):
        self.folder, self.url = folder, f"memory://{folder.name}"
        self.files: MemoryFileSystem = fsspec.filesystem("memory")

    def put(self, version, content=None):
        content = content or put(self.folder, "staging", version).read_bytes()
        self.files.pipe(f"{self.url}/m/{version}/model.onnx", content)

    def serve(self, **options):
        return driven(self.url, cache_dir=self.folder / "cache", **options)

    def cached(self):
        return {int(file.parent.name) for file in self.folder.glob("cache/*/files/**/model.onnx")}


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path)
    store.put(1)
    store.put(2)
    yield store
    store.files.rm(store.url, recursive=True)


@pytest.fixture
def stall(monkeypatch):
    """Makes a method of the store wait, as on a slow network. Gives two events."""
    reached, proceed = threading.Event(), threading.Event()

    def patch(method):
        original = getattr(MemoryFileSystem, method)

        def stalled(*arguments, **options):
            reached.set()
            proceed.wait(PATIENCE)
            return original(*arguments, **options)

        monkeypatch.setattr(MemoryFileSystem, method, stalled)
        return reached, proceed

    yield patch
    proceed.set()


def test_start_up_waits_for_the_download_of_only_what_is_wanted(store, stall):
    reached, proceed = stall("get_file")
    with store.serve(wait=False) as server:
        assert reached.wait(PATIENCE)
        server.manager.poll()
        assert not server.server.health.is_ready()
        with pytest.raises(CarpoolError) as caught:
            server.answer("m")
        assert caught.value.code is grpc.StatusCode.UNAVAILABLE
        proceed.set()
        assert server.registry.started.wait(PATIENCE)
        assert (server.answer("m"), store.cached()) == (2, {2})


def test_the_version_to_fall_back_on_is_fetched_before_start_up_ends(store):
    store.put(3, b"not a model")
    with store.serve() as server:
        assert server.states("m") == {2: "READY", 3: "FAILED"}
        assert store.cached() == {2, 3}


def test_falling_back_goes_on_past_every_broken_version(store):
    store.put(3, b"not a model")
    store.put(2, b"nor this")
    with store.serve() as server:
        assert server.states("m") == {1: "READY", 2: "FAILED", 3: "FAILED"}


def test_start_up_ends_when_no_version_to_fall_back_on_can_be_downloaded(store, monkeypatch):
    download = MemoryFileSystem.get_file

    def only_the_newest(files, file, *arguments, **options):
        if "/m/3/" not in file:
            raise ConnectionError("reset")
        download(files, file, *arguments, **options)

    monkeypatch.setattr(MemoryFileSystem, "get_file", only_the_newest)
    store.put(3, b"not a model")
    with store.serve() as server:
        assert server.states("m") == {1: "FAILED", 2: "FAILED", 3: "FAILED"}
        assert "reset" in server.error("m", 1)


def test_a_new_version_at_the_url_goes_live(store):
    with store.serve(poll_interval_s=1000, remote_poll_interval_s=0.01) as server:
        store.put(3)
        server.wait_for(lambda: server.states("m") == {2: "UNLOADED", 3: "READY"})


def test_new_class_names_wait_for_the_version_that_is_being_downloaded(store, monkeypatch):
    def name(first):
        store.files.pipe(f"{store.url}/m/carpool.toml", f"class_names.y = ['{first}']".encode())

    def served_names():
        return server.registry.resolve("m").settings.class_names["y"]

    def download_after_a_poll(files, file, *arguments, **options):
        if file.endswith(".onnx"):
            server.manager.poll()
            meanwhile.append(served_names())
        download(files, file, *arguments, **options)

    name("cat")
    download, meanwhile = MemoryFileSystem.get_file, []
    with store.serve() as server:
        monkeypatch.setattr(MemoryFileSystem, "get_file", download_after_a_poll)
        name("dog")
        store.put(3)
        server.manager.load("m")
        assert (meanwhile, served_names()) == ([("cat",)], ("dog",))
        assert server.gates.loads == ["m/2", "m/3"]


def test_a_changed_policy_fetches_what_it_needs(store):
    config = store.folder / "server.toml"
    config.touch()
    with store.serve(config=config) as server:
        config.write_text("models.m.versions.specific = [1]")
        server.poll()
        assert server.answer("m") == 1


def test_a_restart_serves_the_cache_while_the_url_does_not_answer(store, stall):
    with store.serve():
        pass
    reached, _ = stall("info")
    with store.serve() as server:
        assert reached.is_set()
        assert server.answer("m") == 2


def test_a_refresh_that_fails_during_a_scan_is_not_reported_as_a_missing_download(
    store, stall, caplog
):
    reached, proceed = stall("info")
    url, cache = f"m={store.url}/absent.onnx", store.folder / "cache"
    with driven(url, cache_dir=cache, wait=False) as server:
        assert reached.wait(PATIENCE)
        server.manager.poll()
        assert not caplog.records
        proceed.set()
        while not server.registry.started.is_set():
            server.manager.poll()
        assert "not found" in server.error("m")
        assert "not downloaded yet" not in caplog.text


def test_a_url_with_nothing_there_says_so_once_and_is_tried_again(store, caplog):
    url = f"{store.url}/m/3/model.onnx"
    with driven(f"late={url}", cache_dir=store.folder / "cache") as server:
        server.poll(times=2)
        assert "m/3/model.onnx" in server.error("late")
        assert [record.levelname for record in caplog.records] == ["ERROR"]
        store.put(3)
        server.manager.load("late")
        assert server.answer("late") == 3


def test_the_files_that_a_triton_config_names_are_fetched_with_it(store):
    files = {
        "labels.txt": b"cat\ndog",
        "warmup/row": bytes(64),
        "config.pbtxt": b"""
            max_batch_size: 4
            output { name: "y" label_filename: "labels.txt" }
            model_warmup { batch_size: 1 inputs {
              key: "x" value { data_type: TYPE_FP32 dims: 16 input_data_file: "row" } } }""",
    }
    store.files.pipe({f"{store.url}/m/{name}": content for name, content in files.items()})
    with store.serve() as server:
        settings = server.registry.resolve("m").settings
        assert settings.class_names == {"y": ("cat", "dog")}
        assert [file.read_bytes() for file in settings.warmup.files] == [bytes(64)]
