"""A store that fails for a while loses nothing, against a web server and a hub on loopback."""

import shutil
import threading

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from carpool_server.dropin.tf_serving import files
from carpool_server.models.remote import web
from carpool_server.models.remote.mirror import RemoteScanner
from carpool_server.models.sources import SourceError
from carpool_server.settings import SettingsError
from support import models, stores
from support.folders import summary
from support.tf_serving import set_up

CONTENT = bytes(range(256)) * 4


@pytest.fixture
def site():
    with stores.site() as server:
        server.files["net.pt"] = CONTENT
        yield server


@pytest.fixture
def scanner(site, tmp_path):
    return RemoteScanner(f"{site.url}/net.pt", cache_dir=tmp_path / "cache")


def copy_of(scanner):
    scanner.refresh()
    (model,) = scanner.scan().models.values()
    return model.versions[1].path.read_bytes()


@pytest.mark.parametrize("status", [401, 403, 429, 500, 503])
@pytest.mark.parametrize("name", ["net.toml", "net.onnx.data", "net.onnx"])
def test_only_not_found_means_gone(site, tmp_path, name, status):
    table = [[1.0] * 1024]
    options = {"save_as_external_data": True, "location": "net.onnx.data"}
    models.lookup(tmp_path / "net.onnx", np.float32(table), **options)
    site.files = {file.name: file.read_bytes() for file in tmp_path.iterdir()} | {"net.toml": b"#"}
    scanner = RemoteScanner(f"{site.url}/net.onnx", cache_dir=tmp_path / "cache")
    scanner.refresh()
    before = scanner.scan()
    site.statuses[name] = status
    with pytest.raises(SourceError, match=str(status)):
        scanner.refresh()
    assert scanner.scan() == before
    site.statuses = {"net.toml": 404}
    scanner.refresh()
    assert scanner.scan().models["net"].settings_file is None


def test_a_first_download_waits_for_settings_that_are_unavailable(site, scanner):
    site.statuses["net.toml"] = 503
    with pytest.raises(SourceError, match="503"):
        scanner.refresh()
    assert summary(scanner.scan()) == "UNREADABLE"
    site.statuses["net.toml"] = 403  # As for a URL that is signed for the model's file alone.
    assert copy_of(scanner) == CONTENT


def test_a_download_goes_on_from_each_cut(site, scanner):
    site.most_bytes = 400
    assert copy_of(scanner) == CONTENT
    assert [start for _, start in site.sent] == [0, 400, 800]


def test_a_silent_download_is_resumed(site, scanner, monkeypatch):
    over = threading.Event()
    monkeypatch.setattr(web, "SILENCE_SECONDS", 1)
    site.most_bytes, site.after_a_cut = 600, over.wait
    try:
        assert copy_of(scanner) == CONTENT
    finally:
        over.set()
    assert site.sent[-1] == ("net.pt", 600)


@pytest.mark.parametrize(
    ("later", "start"), [(CONTENT, 400), (CONTENT[::-1], 0)], ids=["same", "changed"]
)
def test_the_next_refresh_resumes_the_same_file_only(site, scanner, later, start):
    site.most_bytes, site.after_a_cut = 400, lambda: site.statuses.update({"net.pt": 503})
    with pytest.raises(SourceError):
        scanner.refresh()
    site.most_bytes, site.statuses, site.files["net.pt"] = None, {}, later
    assert copy_of(scanner) == later
    assert site.sent[-1] == ("net.pt", start)


def test_a_server_that_always_cuts_and_cannot_resume_is_given_up_on(site, scanner):
    site.most_bytes, site.has_ranges = 400, False
    with pytest.raises(SourceError):
        scanner.refresh()
    assert len(site.sent) == 2


def test_a_file_with_no_etag_or_date_is_compared(site, scanner):
    site.has_etags = False
    scanner.refresh()
    before = scanner.scan()
    scanner.refresh()
    assert scanner.scan() == before
    site.files["net.pt"] = CONTENT[::-1]
    assert copy_of(scanner) == CONTENT[::-1]


def test_a_proxy_is_used(site, tmp_path, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HTTP_PROXY", site.url)
    with stores.site() as empty:
        assert copy_of(RemoteScanner(f"{empty.url}/net.pt", cache_dir=tmp_path)) == CONTENT


def test_the_hubs_own_cache_saves_a_download_and_serves_offline(tmp_path, monkeypatch):
    def copy(cache):
        return copy_of(RemoteScanner("hf://owner/m", cache_dir=tmp_path / cache))

    with stores.hub(tmp_path / "hub") as hub:
        from huggingface_hub import constants, hf_hub_download

        hub.files["onnx/model.onnx"] = CONTENT
        hf_hub_download("owner/m", "onnx/model.onnx")
        assert (copy("online"), len(hub.sent)) == (CONTENT, 1)
        hub.files["onnx/model.onnx"] = b"newer"
        assert copy("online") == b"newer"
        with monkeypatch.context() as patch:
            patch.setattr(constants, "HF_HUB_OFFLINE", True)
            assert copy("offline") == copy("offline") == CONTENT
            with pytest.raises(SourceError, match="HF_HUB_OFFLINE"):
                copy("online")
            shutil.rmtree(tmp_path / "hub")
            with pytest.raises(SourceError, match=r"HF_HUB_OFFLINE.*does not have it"):
                copy("offline")


def test_tritons_azure_url_names_the_account(tmp_path, monkeypatch):
    asked = []

    class Azure(MemoryFileSystem):
        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("az://"))

    def connect(url, account_name, **_):
        asked.append((url, account_name))
        return Azure(), url

    monkeypatch.setattr(fsspec, "url_to_fs", connect)
    Azure().pipe(f"{tmp_path.name}/net.pt", CONTENT)
    assert copy_of(RemoteScanner(f"as://me/{tmp_path.name}/net.pt", cache_dir=tmp_path)) == CONTENT
    assert asked == [(f"az://{tmp_path.name}/net.pt", "me")]


def test_tf_servings_files_may_be_urls(site):
    model = "name: 'm' base_path: '/m' model_platform: 'tensorflow'"
    site.files["models"] = f"model_config_list {{ config {{ {model} }} }}".encode()
    site.files["batching"] = b"max_batch_size { value: 7 }"
    setup = set_up(
        f"--model_config_file={site.url}/models",
        "--enable_batching",
        f"--batching_parameters_file={site.url}/batching",
    )
    assert (list(setup.listed), setup.model_flags["batching"]["max_batch_size"]) == (["m"], 7)
    site.statuses["models"] = 503
    with pytest.raises(SettingsError, match=r"/models: cannot be read.*503") as caught:
        files.read_model_config(files.file_at(f"{site.url}/models?token=secret"))
    assert "secret" not in str(caught.value)
