"""Remote sources, against an S3 server on loopback and fsspec's in-memory file system."""

import io
import itertools
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import boto3
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import ThreadedMotoServer

from carpool_server.backends import LoadOptions, backend_for
from carpool_server.models.remote import cache
from carpool_server.models.remote.mirror import RemoteScanner
from carpool_server.models.sources import SourceError
from support import models, stores
from support.folders import summary, write

bucket_numbers = itertools.count()


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    nowhere = str(tmp_path_factory.mktemp("aws") / "none")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.get_host_and_port()[1]}",
            "AWS_ACCESS_KEY_ID": "dummy",
            "AWS_SECRET_ACCESS_KEY": "dummy",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": nowhere,
            "AWS_SHARED_CREDENTIALS_FILE": nowhere,
        }.items():
            patch.setenv(name, value)
        for name in ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3"):
            patch.delenv(name, raising=False)
        yield boto3.client("s3")
    server.stop()


class Bucket:
    def __init__(self, protocol, cache_dir):
        self.cache_dir, self.name = cache_dir, f"bucket{next(bucket_numbers)}"
        self.url = f"{protocol}://{self.name}"

    def scanner(self, key, **options):
        return RemoteScanner(f"{self.url}/{key}", cache_dir=self.cache_dir, **options)

    def cached(self):
        tops = self.cache_dir.glob(f"*/files/{self.name}")
        return {str(p.relative_to(top)) for top in tops for p in top.rglob("*") if p.is_file()}


class S3Bucket(Bucket):
    def __init__(self, client, cache_dir):
        super().__init__("s3", cache_dir)
        self.client = client
        client.create_bucket(Bucket=self.name)

    def put(self, *keys, content=b"x"):
        for key in keys:
            self.client.put_object(Bucket=self.name, Key=key, Body=content)

    def delete(self, key):
        self.client.delete_object(Bucket=self.name, Key=key)


class MemoryBucket(Bucket):
    def put(self, *keys, content=b"x"):
        MemoryFileSystem().pipe({f"{self.url}/{key}": content for key in keys})


@pytest.fixture
def bucket(s3, tmp_path):
    return S3Bucket(s3, tmp_path / "cache")


@pytest.fixture
def store(tmp_path):
    """Far quicker than S3, for what does not depend on the kind of store."""
    store = MemoryBucket("memory", tmp_path / "cache")
    yield store
    MemoryFileSystem().rm(store.url, recursive=True)


def refreshed(scanner, **options):
    scanner.refresh(**options)
    return scanner.scan()


@contextmanager
def failing_download(name, error):
    """Cuts off the download of one file half way."""
    get_file = MemoryFileSystem.get_file

    def flaky(self, remote, local, **options):
        if remote.endswith(name):
            Path(local).write_bytes(b"half")
            raise error
        get_file(self, remote, local, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(MemoryFileSystem, "get_file", flaky)
        yield


def test_a_file_comes_with_its_external_data_and_settings_and_loads(bucket, tmp_path):
    table = np.arange(4096, dtype=np.float32).reshape(64, 64)
    models.lookup(tmp_path / "m.onnx", table, save_as_external_data=True, location="w.bin")
    for name in ("m.onnx", "w.bin"):
        bucket.put(f"all/{name}", content=(tmp_path / name).read_bytes())
    bucket.put("all/m.toml", content=b"warmup.samples = ['a.npy']")
    bucket.put("all/a.npy", "all/other.onnx")
    model = refreshed(bucket.scanner("all/m.onnx")).models["m"]
    assert bucket.cached() == {"all/m.onnx", "all/w.bin", "all/m.toml", "all/a.npy"}
    assert model.settings_file.name == "m.toml"
    path = model.versions[1].path
    (session,) = backend_for(path).load(path, LoadOptions()).values()
    np.testing.assert_array_equal(session.run({"ids": np.array([3])})["y"], table[[3]])


def test_a_repository_is_copied_without_what_no_version_needs(bucket):
    needed = {"r/a/1/model.onnx", "r/b/2/saved_model.pb", "r/b/2/variables/v", "r/p/config.pbtxt"}
    needed |= {"r/c/model.py", "r/c/data/t.txt", "r/hub/onnx/model.onnx", "r/hub/config.json"}
    bucket.put(*needed, "r/a/1/notes.txt", "r/a/.2/model.onnx", "r/hub/onnx/q4.onnx")
    bucket.put("r/a/2/model.plan", "r/a/../../escape/model.onnx")
    bucket.put("r/", "r/a/", "r/c/", "r/c/data/", "r/p/1/", content=b"")
    scan = refreshed(bucket.scanner("r/"))
    assert bucket.cached() == needed
    assert summary(scan) == {
        "a": {1: "model.onnx", 2: "UNSUPPORTED"},
        "b": {2: "2"},
        "c": {1: "model.py"},
        "hub": {1: "model.onnx"},
        "p": {1: "EMPTY"},
    }
    assert f"'s3://{bucket.name}/r/a/2'" in scan.models["a"].versions[2].problem.message


def test_a_refresh_follows_the_bucket_and_leaves_the_rest_untouched(bucket):
    bucket.put("m/1/model.onnx", "m/2/model.onnx", "m/3/model.onnx", "m/carpool.toml")
    scanner = bucket.scanner("m")
    before = refreshed(scanner).models["m"].versions
    bucket.delete("m/1/model.onnx")
    bucket.delete("m/carpool.toml")
    bucket.put("m/3/model.onnx", "m/4/model.onnx", content=b"y")
    model = refreshed(scanner).models["m"]
    assert (list(model.versions), model.settings_file) == ([2, 3, 4], None)
    assert model.versions[2] == before[2]
    assert model.versions[3].fingerprint != before[3].fingerprint
    assert model.versions[3].path.read_bytes() == b"y"


@pytest.mark.parametrize("scheme", ["", "http://"])
def test_tritons_url_gives_the_stores_address(bucket, monkeypatch, scheme):
    needed = {"m/1/model.onnx", "m/1/batching_params.pbtxt"}
    bucket.put(*needed)
    address = bucket.client.meta.endpoint_url.removeprefix("http://")
    with stores.site() as other:
        monkeypatch.setenv("AWS_ENDPOINT_URL", other.url)
        url = f"s3://{scheme}{address}/{bucket.name}/m"
        RemoteScanner(url, cache_dir=bucket.cache_dir).refresh()
    assert bucket.cached() == needed


def test_only_selected_versions_are_downloaded(store):
    def newest(model):
        assert model.settings_file.read_bytes() == b"x"
        return [max(model.versions)]

    store.put("m/1/model.pt", "m/2/model.pt", "m/carpool.toml")
    scanner = store.scanner("m")
    assert summary(refreshed(scanner, select=newest)) == {"m": {2: "model.pt"}}
    store.put("m/3/model.pt")
    assert summary(refreshed(scanner, select=newest)) == {"m": {2: "model.pt", 3: "model.pt"}}


def test_a_cut_download_publishes_nothing_of_its_version_and_blocks_no_other(store):
    files = ["r/a/1/saved_model.pb", "r/a/1/variables/v"]
    store.put(*files)
    scanner = store.scanner("r")
    before = refreshed(scanner).models["a"].versions[1]
    store.put(*files, "r/a/2/saved_model.pb", "r/a/2/variables/v", "r/b/model.onnx", content=b"y")
    with failing_download("/v", ConnectionResetError("reset")):
        scanner = store.scanner("r")
        with pytest.raises(SourceError, match=r"memory://.*/r/a/1.*reset"):
            scanner.refresh()
    assert summary(scanner.scan()) == {"a": {1: "1", 2: "UNREADABLE"}, "b": {1: "model.onnx"}}
    assert scanner.scan().models["a"].versions[1] == before
    assert summary(refreshed(store.scanner("r")))["a"] == {1: "1", 2: "2"}


def test_a_crash_while_publishing_is_finished_by_the_next_refresh(store, monkeypatch):
    def crash(source, target):
        raise KeyboardInterrupt

    store.put("m/1/model.pt")
    with monkeypatch.context() as patch:
        patch.setattr(cache, "_move", crash)
        with pytest.raises(KeyboardInterrupt):
            store.scanner("m").refresh()
    assert summary(store.scanner("m").scan()) == "UNREADABLE"
    with failing_download("model.pt", AssertionError("downloaded twice")):
        assert summary(refreshed(store.scanner("m"))) == {"m": {1: "model.pt"}}


def test_a_url_that_is_missing_is_named(bucket):
    scanner = bucket.scanner("none.onnx")
    with pytest.raises(SourceError, match=f"'s3://{bucket.name}/none.onnx': not found"):
        scanner.refresh()
    assert summary(scanner.scan()) == "UNREADABLE"


def test_a_terminal_gets_a_progress_bar(store, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    store.put("m.onnx")
    monkeypatch.setattr(sys, "stderr", Terminal())
    store.scanner("m.onnx").refresh()
    assert "m.onnx:   0%" in sys.stderr.getvalue()


def test_a_restart_works_with_the_server_gone(tmp_path):
    handler = partial(SimpleHTTPRequestHandler, directory=write(tmp_path / "www", "m/model.onnx"))
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        url = f"http://127.0.0.1:{server.server_port}/m/model.onnx?token=secret"
        try:
            before = refreshed(RemoteScanner(url, cache_dir=tmp_path))
        finally:
            server.shutdown()
    restarted = RemoteScanner(url, cache_dir=tmp_path)
    assert summary(before) == {"m": {1: "model.onnx"}}
    assert restarted.scan() == before
    with pytest.raises(SourceError, match=r"/m/model\.onnx") as caught:
        restarted.refresh()
    assert "secret" not in str(caught.value)
    assert restarted.scan() == before


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(SourceError, match=r"pip install 'carpool-serving\[gcs\]'"):
        RemoteScanner("gs://bucket/m", cache_dir=tmp_path).refresh()


@pytest.mark.parametrize(
    ("url", "message"),
    [("hf://gpt2", "expected hf://OWNER/"), ("nope://a/b", "nope"), ("nope://a/../b", "cannot")],
)
def test_a_bad_url(tmp_path, url, message):
    with pytest.raises(SourceError, match=message):
        RemoteScanner(url, cache_dir=tmp_path).refresh()


@pytest.mark.downloads
@pytest.mark.parametrize(
    "suffix", ["/onnx/model.onnx", "@751bff37182d3f1213fa05d7196b954e230abad9"]
)
def test_a_model_from_hugging_face(tmp_path, suffix):
    scan = refreshed(RemoteScanner(f"hf://Xenova/all-MiniLM-L6-v2{suffix}", cache_dir=tmp_path))
    path = scan.models["all-MiniLM-L6-v2"].versions[1].path
    assert list(tmp_path.rglob("*/files/**/*.onnx")) == [path]
    (session,) = backend_for(path).load(path, LoadOptions()).values()
    feeds = dict.fromkeys(session.spec.inputs, np.ones((1, 4), np.int64))
    assert session.run(feeds)["last_hidden_state"].shape == (1, 4, 384)
