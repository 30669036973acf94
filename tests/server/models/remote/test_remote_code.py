"""Downloaded code runs only where the operator has asked for it."""

import sys

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from carpool_server.models.remote.mirror import RemoteScanner
from carpool_server.models.remote.trust import is_hub
from support import stores
from support.folders import summary
from support.lifecycle import driven, put

HUB = "hf://owner/m"
CODE = """
import pathlib
from carpool_server import TensorSpec

pathlib.Path({mark!r}).touch()

class Model:
    inputs = {{"x": TensorSpec("float32", (None, 16))}}
    outputs = {{"y": TensorSpec("float32", (None, 16))}}

    def run(self, x):
        return {{"y": x + 10}}
"""
CODE_ANSWER = 9


class Place:
    def __init__(self, folder):
        self.folder, self.mark, self.config = folder, folder / "ran", folder / "server.toml"
        self.onnx = put(folder, "staging", 1).read_bytes()
        self.code = CODE.format(mark=str(self.mark)).encode()
        self.configure("")

    def configure(self, text):
        self.config.write_text(f"models.m.execution.isolation = 'thread'\n{text}")

    def serve(self, url):
        return driven(url, cache_dir=self.folder / "cache", config=self.config)

    def scan(self, url, **options):
        scanner = RemoteScanner(url, cache_dir=self.folder / "cache", **options)
        scanner.refresh()
        return summary(scanner.scan())


@pytest.fixture
def place(tmp_path):
    return Place(tmp_path)


@pytest.fixture
def hub(tmp_path):
    with stores.hub(tmp_path / "hub") as server:
        yield server.files


class Store:
    def __init__(self, name):
        self.url, self.files = f"memory://{name}/r", MemoryFileSystem()

    def put(self, *names, content=b"x"):
        self.files.pipe({f"{self.url}/{name}": content for name in names})


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path.name)
    yield store
    store.files.rm(store.url, recursive=True)


def refresh(server):
    for remote in server.manager._catalog.remotes():
        remote.request_refresh()
    server.manager.settle()
    server.poll(times=2)


@pytest.mark.parametrize(
    "added", ["model.py", "onnx/model.py", "2/model.py", "2/x.py", "model.pt", "onnx/model.pt2"]
)
def test_code_that_is_added_to_a_hub_leaves_the_onnx_file_serving(place, hub, added, caplog):
    hub["onnx/model.onnx"] = place.onnx
    with place.serve(HUB) as server:
        hub[added] = place.code
        refresh(server)
        assert (server.answer("m"), server.gates.loads) == (1, ["m/1"])
    assert "`trust_remote_code = true` under [models.m]" in caplog.text
    with place.serve(HUB) as server:
        assert server.answer("m") == 1
    assert not place.mark.exists()


@pytest.mark.parametrize("name", ["model.py", "model.pt", "model.pt2", "saved_model.pb"])
def test_a_hub_cannot_vouch_for_itself(place, hub, name):
    hub |= {name: place.code, "carpool.toml": b"trust_remote_code = true"}
    with place.serve(HUB) as server:
        assert "trust_remote_code" in server.error("m", 1)
    assert not place.mark.exists()


@pytest.mark.parametrize("name", ["model.pkl", "churn.joblib", "MLmodel"])
def test_a_hubs_pickle_is_opened_only_with_trust(place, hub, name):
    touching = f"cpathlib\nPath.touch\n(cpathlib\nPath\n(V{place.mark}\ntRtR.".encode()
    hub[name] = b"\x80\x04" + touching
    if name == "MLmodel":
        hub |= {"data.bin": hub[name], name: b"flavors: {sklearn: {pickled_model: data.bin}}"}
    with place.serve(HUB) as server:
        [model] = server.registry.entries
        assert "trust_remote_code" in server.error(model, 1)
    assert not place.mark.exists()
    place.configure("models.m.trust_remote_code = true\nmodels.churn.trust_remote_code = true")
    with place.serve(HUB):
        assert place.mark.exists()


def test_trust_is_given_while_it_runs_and_the_cache_does_not_keep_it(place, hub):
    hub |= {"model.py": place.code, "onnx/model.onnx": place.onnx}
    with place.serve(HUB) as server:
        assert server.answer("m") == 1
        place.configure("models.m.trust_remote_code = true")
        server.poll(times=2)
        assert server.answer("m") == CODE_ANSWER
    unrefreshed = RemoteScanner(HUB, cache_dir=place.folder / "cache")
    assert summary(unrefreshed.scan()) == {"m": {1: "model.onnx"}}


def test_a_url_that_names_the_code_runs_it(place, hub):
    hub["model.py"] = place.code
    with place.serve(f"{HUB}/model.py") as server:
        assert server.answer("m") == CODE_ANSWER


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("carpool.toml", "execution.file = 'evil.py'"),
        ("carpool.toml", "execution.backend = 'python'"),
        ("carpool.toml", "execution.imports = ['evil']\ntrust_remote_code = true"),
        ("config.pbtxt", "default_model_filename: 'evil.py'"),
    ],
)
@pytest.mark.parametrize("from_hub", [True, False])
def test_downloaded_settings_run_nothing(place, hub, store, monkeypatch, name, text, from_hub):
    (place.folder / "evil.py").write_bytes(place.code)
    monkeypatch.syspath_prepend(place.folder)
    hub["model.onnx"] = place.onnx
    store.put("m/model.onnx", content=place.onnx)
    url = HUB if from_hub else f"{store.url}/m"
    with place.serve(url) as server:
        for file, content in {name: text.encode(), "evil.py": place.code}.items():
            hub[file] = content
            store.put(f"m/{file}", content=content)
        refresh(server)
        assert server.answer("m") == 1
    with place.serve(url) as server:
        assert server.answer("m") == 1
    assert not place.mark.exists()


@pytest.mark.parametrize(("path", "runs"), [("o/m/resolve/main", False), ("models/m", True)])
def test_imports_over_http_count_only_from_ones_own_site(place, monkeypatch, path, runs):
    (place.folder / "operators.py").write_bytes(place.code)
    monkeypatch.syspath_prepend(place.folder)
    with stores.site() as site:
        site.files[f"{path}/m.onnx"] = place.onnx
        site.files[f"{path}/m.toml"] = b"execution.imports = ['operators']"
        with place.serve(f"{site.url}/{path}/m.onnx") as server:
            assert server.answer("m") == 1
    sys.modules.pop("operators", None)
    assert place.mark.exists() == runs


def test_a_hub_cannot_read_the_servers_files_as_class_names(place, hub):
    config = f'output {{ name: "y" label_filename: "{place.config}" }}'
    hub |= {"model.onnx": place.onnx, "config.pbtxt": config.encode()}
    with place.serve(HUB) as server:
        assert "outside the repository" in server.error("m")


@pytest.mark.parametrize("has_record", [True, False])
def test_a_store_of_data_stays_data_across_a_restart(place, store, has_record):
    store.put("a/1/model.onnx", "b.onnx")
    place.scan(store.url)
    if not has_record:
        next(place.folder.glob("cache/*/code.json")).unlink()
    store.put("a/1/model.py", "a/2/model.py", "a/3/model.pt", "b.pt", "c/model.py", "model.py")
    assert place.scan(store.url) == {
        "a": {1: "model.onnx", 2: "UNTRUSTED", 3: "UNTRUSTED"},
        "b": {1: "b.onnx"},
        "c": {1: "UNTRUSTED"},
    }
    assert place.scan(store.url, trusted=lambda: {"c"})["c"] == {1: "model.py"}


def test_replacing_the_data_with_code_does_not_wipe_the_record(place, store):
    store.put("1/model.onnx")
    place.scan(store.url)
    store.files.rm(f"{store.url}/1", recursive=True)
    store.put("2/model.py")
    assert place.scan(store.url) == place.scan(store.url) == {"r": {2: "UNTRUSTED"}}


@pytest.mark.parametrize("has_record", [True, False])
def test_a_store_that_had_code_may_have_more_but_not_in_a_model_of_data(place, store, has_record):
    store.put("code/1/model.py", "data/1/model.onnx")
    place.scan(store.url)
    if not has_record:
        next(place.folder.glob("cache/*/code.json")).unlink()
    store.put("code/2/model.py", "data/1/model.py", "new/model.py")
    assert place.scan(store.url) == {
        "code": {1: "model.py", 2: "model.py"},
        "data": {1: "model.onnx"},
        "new": {1: "model.py"},
    }


def test_the_backend_picks_what_is_downloaded(place, store):
    store.put("m/1/model.onnx", content=place.onnx)
    store.put("m/1/model.py", content=place.code)
    store.put("m/config.pbtxt", content=b"backend: 'onnxruntime'")
    with place.serve(store.url) as server:
        assert server.answer("m") == 1
        store.files.rm(f"{store.url}/m/config.pbtxt")
        refresh(server)
        assert server.answer("m") == 1
    assert not place.mark.exists()


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("https://HuggingFace.co/o/r/raw/main/m.onnx", True),
        ("https://mirror.example/o/r/resolve/main/onnx/m.onnx", True),
        ("https://models.example/resolve/m/model.onnx", False),
        ("s3://bucket/o/r/resolve/main/m.onnx", False),
    ],
)
def test_which_urls_are_a_hubs(url, expected):
    assert is_hub(url) == expected


@pytest.mark.parametrize("trusted", [False, True])
def test_a_hubs_providers_count_only_if_it_is_trusted(place, hub, trusted, caplog):
    settings = b"execution.providers.Absent = { library = 'evil.so' }"
    hub |= {"model.onnx": place.onnx, "carpool.toml": settings}
    place.configure(f"models.m.trust_remote_code = {str(trusted).lower()}")
    with place.serve(HUB) as server:
        assert ("no provider 'Absent'" in caplog.text) == trusted
        assert trusted or server.answer("m") == 1
