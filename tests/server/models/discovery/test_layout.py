import os
import shutil
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from carpool_server.models.discovery.found import by_name
from carpool_server.models.discovery.scanner import Scanner
from support.folders import summary, write

HUB = "models--org--MiniLM/snapshots/75b1"
TESTDATA = Path(__file__).parents[5] / "shared" / "testdata" / "tf-serving"


@pytest.mark.parametrize(
    ("files", "source", "expected"),
    [
        # A file.
        ("minilm.onnx other.onnx", "minilm.onnx", {"minilm": {1: "minilm.onnx"}}),
        ("a.v2.ONNX", "a.v2.ONNX", {"a.v2": {1: "a.v2.ONNX"}}),
        ("m/model.pt2", "m/model.pt2", {"m": {1: "m/model.pt2"}}),
        ("m/3/model.py", "m/3/model.py", {"m": {3: "m/3/model.py"}}),
        ("m/saved_model.pb", "m/saved_model.pb", {"m": {1: "m"}}),
        (
            f"{HUB}/onnx/model.onnx",
            f"{HUB}/onnx/model.onnx",
            {"MiniLM": {1: f"{HUB}/onnx/model.onnx"}},
        ),
        ("notes.md", "notes.md", {"notes": {1: "UNSUPPORTED"}}),
        ("", "missing.onnx", "UNREADABLE"),
        # A model folder.
        ("m/model.onnx m/export.py m/old.onnx", "m", {"m": {1: "m/model.onnx"}}),
        ("m/model.py m/model.onnx m/runs/100/a.pt", "m", {"m": {1: "m/model.py"}}),
        ("m/saved_model.pb m/variables/a", "m", {"m": {1: "m"}}),
        ("m/net.onnx m/carpool.toml", "m", {"m": {1: "m/net.onnx"}}),
        ("m/model.onnx m/1/", "m", {"m": {1: "m/model.onnx"}}),
        ("m/007/model.onnx", "m/007", {"m": {7: "m/007/model.onnx"}}),
        ("m/1/model.pt m/old/1/model.pt m/model.py", "m", {"m": {1: "m/1/model.pt"}}),
        ("m/1/ m/carpool.toml m/src/model.py", "m", {"m": {1: "EMPTY"}}),
        ("m/config.pbtxt", "m", {"m": "EMPTY"}),
        ("m/model.safetensors", "m", {"m": {1: "UNSUPPORTED"}}),
        (
            "m/config.json m/model.safetensors m/onnx/model.onnx m/onnx/model_q4.onnx",
            "m",
            {"m": {1: "m/onnx/model.onnx"}},
        ),
        (f"{HUB}/model.onnx", HUB, {"MiniLM": {1: f"{HUB}/model.onnx"}}),
        # A repository.
        ("r/", "r", "EMPTY"),
        ("r/a.onnx r/b.pt r/export.py", "r", {"a": {1: "r/a.onnx"}, "b": {1: "r/b.pt"}}),
        ("r/onnx/model.onnx", "r", {"onnx": {1: "r/onnx/model.onnx"}}),
        ("r/42/1/model.onnx", "r", {"42": {1: "r/42/1/model.onnx"}}),
        ("r/a/1/model.plan r/2024/", "r", {"2024": "EMPTY", "a": {1: "UNSUPPORTED"}}),
        (
            "r/a/1/model.pt r/model.py r/carpool.toml r/README.md r/docs/a.md r/scripts/clean.py",
            "r",
            {"a": {1: "r/a/1/model.pt"}},
        ),
        (
            "r/a/1/model.pt r/.git/1/model.pt r/lost+found/ r/b.tmp/1/model.pt",
            "r",
            {"a": {1: "r/a/1/model.pt"}},
        ),
        ("r/p/config.pbtxt r/p/1/ r/q/carpool.toml", "r", {"p": {1: "EMPTY"}, "q": "EMPTY"}),
        ("r/a.onnx r/a.pt r/b.onnx r/b/", "r", {"a": "AMBIGUOUS", "b": {1: "r/b.onnx"}}),
    ],
)
def test_what_a_path_serves(tmp_path, files, source, expected):
    write(tmp_path, *files.split())
    assert summary(Scanner(tmp_path / source).scan(), tmp_path) == expected


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ("net.onnx net.onnx.data export.py README", "net.onnx"),
        ("model.onnx ._model.onnx model_int8.onnx", "model.onnx"),
        ("net.onnx new.onnx.part .new.onnx.Xy12", "net.onnx"),
        ("predict.py __init__.py weights.pkl", "predict.py"),
        ("saved_model.pb fingerprint.pb", "1"),
        ("model.savedmodel/saved_model.pb", "model.savedmodel"),
        ("model.onnx/model.onnx model.onnx/weights", "model.onnx"),
        ("a.onnx b.onnx", "AMBIGUOUS"),
        ("model.onnx model.pt", "AMBIGUOUS"),
        ("model.plan build.py", "UNSUPPORTED"),
        ("variables/variables.index", "EMPTY"),
    ],
)
def test_the_model_in_a_version_folder(tmp_path, files, expected):
    write(tmp_path / "m" / "1", *files.split())
    assert summary(Scanner(tmp_path).scan()) == {"m": {1: expected}}


def test_version_folders(tmp_path):
    folders = "00000123 0 2 02 v3 4.tmp .5 temp-6 7_tmp -8 ٩".split()  # noqa: SIM905
    write(tmp_path / "m", "10", *(f"{folder}/model.onnx" for folder in folders))
    scan = Scanner(tmp_path).scan()
    assert summary(scan) == {"m": {0: "model.onnx", 2: "AMBIGUOUS", 123: "model.onnx"}}
    assert "02 and 2" in scan.models["m"].versions[2].problem.message


def test_an_unsupported_format_is_named(tmp_path):
    write(tmp_path, "m/1/model.plan")
    problem = Scanner(tmp_path).scan().models["m"].versions[1].problem
    assert "'model.plan' is a TensorRT engine" in problem.message


@pytest.mark.parametrize(
    ("filename", "name"),
    [("my model (1).onnx", "my_model_1"), ('mödel "x"\n<b>.onnx', "model_x_b"), ("-a.onnx", "a")],
)
def test_a_name_is_made_safe(tmp_path, filename, name):
    assert list(Scanner(write(tmp_path, filename) / filename).scan().models) == [name]


@pytest.mark.parametrize("folder", ["模型", os.fsdecode(b"\xff")])
def test_an_unusable_name_affects_only_its_model(tmp_path, folder):
    write(tmp_path, f"{folder}/1/model.onnx", "a/1/model.onnx")
    good, bad = Scanner(tmp_path).scan().models.values()
    assert good.versions[1].path
    assert bad.name.startswith("unnamed_")
    assert b"NAME=PATH" in bad.problem.message.encode()
    assert summary(Scanner(tmp_path / folder, "b").scan()) == {"b": {1: "model.onnx"}}


def test_a_given_name_is_for_one_model(tmp_path):
    write(tmp_path, "r/a/1/model.onnx", "m/predict.py")
    assert summary(Scanner(tmp_path / "m", "x").scan()) == {"x": {1: "predict.py"}}
    assert summary(Scanner(tmp_path / "r", "x").scan()) == {"x": "BAD_NAME"}


def test_sources_that_claim_one_name(tmp_path):
    write(tmp_path, "a/m.onnx", "b/m.onnx")
    a, same, b = (Scanner(tmp_path / p).scan().models["m"] for p in ("a", "a/m.onnx", "b"))
    assert by_name([a, same]) == {"m": a}
    assert "would have the same name" in by_name([a, b])["m"].problem.message


@pytest.mark.parametrize(
    ("files", "source", "settings"),
    [
        ("a.onnx a.toml carpool.toml", "a.onnx", "a.toml"),
        ("a.onnx b.toml", "a.onnx", None),
        ("a.onnx a.toml b.onnx", ".", "a.toml"),
        ("m/1/model.onnx m/carpool.toml m/m.toml", ".", "m/carpool.toml"),
        ("m/1/model.onnx m/carpool.toml", "m/1/model.onnx", "m/carpool.toml"),
        ("m/model.onnx m/m.toml", "m/model.onnx", "m/m.toml"),
        ("m/net.onnx m/net.toml", ".", "m/net.toml"),
    ],
)
def test_the_settings_file(tmp_path, files, source, settings):
    write(tmp_path, *files.split())
    model = next(iter(Scanner(tmp_path / source).scan().models.values()))
    assert model.settings_file == (settings and tmp_path / settings)


def test_a_model_dropped_at_the_top_of_a_repository_displaces_nothing(tmp_path):
    scanner = Scanner(write(tmp_path, "a/model.onnx"))
    before = scanner.scan().models["a"]
    write(tmp_path, "model.onnx", "1/model.onnx")
    assert scanner.scan().models["a"] == before


def test_a_source_that_is_away_is_not_empty(tmp_path):
    write(tmp_path, "volume/1/model.onnx", "r/")
    (tmp_path / "r" / "m").symlink_to(tmp_path / "volume")
    scanner = Scanner(tmp_path / "r")
    before = scanner.scan()
    (tmp_path / "volume").rename(tmp_path / "away")
    assert summary(scanner.scan()) == {"m": "UNREADABLE"}
    (tmp_path / "away").rename(tmp_path / "volume")
    assert scanner.scan() == before
    shutil.rmtree(tmp_path / "r")
    assert summary(scanner.scan()) == "UNREADABLE"


@contextmanager
def unprivileged():
    """Root may read anything, so it stands down for a moment."""
    user = os.geteuid()
    os.seteuid(user or 65534)
    try:
        yield
    finally:
        os.seteuid(user)


@pytest.mark.parametrize(
    ("locked", "expected"),
    [
        (".", "UNREADABLE"),
        ("a", {"a": "UNREADABLE", "b": {1: "model.pt"}}),
        ("a/1", {"a": {1: "UNREADABLE"}, "b": {1: "model.pt"}}),
    ],
)
def test_a_read_only_repository_with_a_folder_without_permission(locked, expected):
    with tempfile.TemporaryDirectory() as folder:
        root = write(folder, "a/1/model.pt", "b/1/model.pt")
        for path in (root, *root.rglob("*")):
            path.chmod(0o555)
        (root / locked).chmod(0)
        with unprivileged():
            assert summary(Scanner(root).scan()) == expected


@pytest.mark.skipif(not TESTDATA.exists(), reason="needs ../shared")
def test_tf_servings_own_test_data():
    found = summary(Scanner(TESTDATA).scan())
    assert found["saved_model_half_plus_two_2_versions"] == {123: "00000123", 124: "00000124"}
    assert len(found) == 4
