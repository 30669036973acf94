"""A version's fingerprint changes with what it needs, and with nothing else."""

import errno
import os

import numpy as np
import pytest
from onnx import helper, numpy_helper

from carpool_server.models.discovery import scanner as scanning
from carpool_server.models.discovery.references import references
from carpool_server.models.discovery.scanner import Scanner
from support import models
from support.folders import summary, write

TABLE = np.ones((64, 64), np.float32)


def fingerprint(scanner):
    (model,) = scanner.scan().models.values()
    assert model.versions[1].path
    return model.versions[1].fingerprint


def noticed(scanner, root, *names):
    """Those of the files whose writing changes the fingerprint."""
    changes = []
    for name in names:
        before = fingerprint(scanner)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        with (root / name).open("a") as file:
            file.write("\n")
        if fingerprint(scanner) != before:
            changes.append(name)
    return changes


def test_an_onnx_file_among_neighbours(tmp_path):
    path = models.lookup(tmp_path / "m.onnx", TABLE, save_as_external_data=True, location="w.bin")
    files = ["m.onnx.txt", "other.onnx", "films/a.mp4", "m.toml", "w.bin", "m.onnx"]
    assert noticed(Scanner(path), tmp_path, *files) == ["w.bin", "m.onnx"]


def test_external_data_that_arrives_late(tmp_path):
    path = models.lookup(tmp_path / "m.onnx", TABLE, save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").unlink()
    assert noticed(Scanner(path), tmp_path, "w.bin") == ["w.bin"]


def test_external_data_of_a_constant_in_a_subgraph_after_inline_weights(tmp_path):
    value = numpy_helper.from_array(np.ones(2**16, np.float32), "far")
    output = models.tensor("y", "float32", None)
    constant = helper.make_node("Constant", [], ["y"], value=value)
    branch = helper.make_graph([constant], "branch", [], [output])
    path = models.save_graph(
        tmp_path / "m.onnx",
        [helper.make_node("If", ["c"], ["y"], then_branch=branch, else_branch=branch)],
        [models.tensor("c", "bool", ())],
        [output],
        {"inline": np.ones(2**15, np.float32)},
        save_as_external_data=True,
        all_tensors_to_one_file=False,
        convert_attribute=True,
        size_threshold=2**18 - 1,
    )
    assert references(path) == {"far"}
    path.write_bytes(path.read_bytes()[:1000])
    assert references(path) == set()


def test_a_python_file_among_neighbours(tmp_path):
    script = """
import numpy, helpers
from package.inner import name
table = numpy.load(HERE / "table.npy")
words = HERE / "vocabulary"
elsewhere = "../outside.txt"
"""
    root = write(tmp_path / "downloads", "m.py", content=script)
    write(root, "helpers.py", content="def late():\n    import deeper")
    write(root, "package/inner.py", content="from . import sibling\nfrom ..top import name")
    needed = ["m.py", "helpers.py", "deeper.py", "package/__init__.py", "package/inner.py"]
    needed += ["package/sibling.py", "top.py", "table.npy", "vocabulary/en.txt"]
    others = ["other.py", "package/unused.py", "photos/a.jpg", "numpy/a.txt", "../outside.txt"]
    assert noticed(Scanner(root / "m.py"), root, *needed, *others) == needed


def test_a_python_models_own_folder(tmp_path):
    root = write(tmp_path / "m" / "1", "model.py", "venv/pyvenv.cfg")
    (root / "loop").symlink_to(root)
    others = ["__pycache__/a.pyc", ".state", "server.log", "model.py~", "venv/lib/a.py"]
    assert noticed(Scanner(tmp_path), root, "a.bin", "b/c.txt", *others) == ["a.bin", "b/c.txt"]


def test_a_python_folder_too_large_to_watch_falls_back_on_imports(tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "MAX_WATCHED_ENTRIES", 3)
    write(tmp_path, "model.py", "a", "b", "c", content="import helpers")
    assert noticed(Scanner(tmp_path), tmp_path, "a", "helpers.py") == ["helpers.py"]


def test_a_saved_model(tmp_path):
    root = write(tmp_path / "m" / "1", "saved_model.pb")
    needed = ["variables/variables.index", "assets/a.txt", "assets.extra/w", "saved_model.pb"]
    assert noticed(Scanner(tmp_path), root, *needed, "README.md") == needed


def test_a_kubernetes_volume_swapped_for_one_with_the_same_sizes_and_times(tmp_path):
    for generation in ("..2025_1", "..2025_2"):
        os.utime(write(tmp_path / generation, "model.pt") / "model.pt", (0, 0))
    (tmp_path / "..data").symlink_to("..2025_1")
    (tmp_path / "model.pt").symlink_to("..data/model.pt")
    scanner = Scanner(tmp_path, "m")
    before = fingerprint(scanner)
    (tmp_path / "..new").symlink_to("..2025_2")
    (tmp_path / "..new").replace(tmp_path / "..data")
    assert fingerprint(scanner) != before
    (tmp_path / "..data").unlink()
    assert summary(scanner.scan()) == {"m": {1: "UNREADABLE"}}


@pytest.mark.parametrize("name", ["carpool.toml", "config.pbtxt"])
def test_settings_have_a_fingerprint_of_their_own(tmp_path, name):
    scanner = Scanner(write(tmp_path, "m/1/model.pt"))
    seen = [scanner.scan().models["m"]]
    for content in ("a", "longer"):
        write(tmp_path / "m", name, content=content)
        seen.append(scanner.scan().models["m"])
    assert len({model.settings_fingerprint for model in seen}) == 3
    assert seen[0].versions == seen[2].versions


def test_an_unchanged_model_is_opened_once(tmp_path, monkeypatch):
    opened = []
    monkeypatch.setattr(scanning, "references", lambda file: opened.append(file) or frozenset())
    scanner = Scanner(write(tmp_path, "m/1/model.onnx"))
    assert scanner.scan() == scanner.scan() == scanner.scan()
    assert opened == [tmp_path / "m/1/model.onnx"]


def test_a_scan_of_unchanged_files_is_not_worked_out_again(tmp_path):
    scanner = Scanner(write(tmp_path, "m/1/model.onnx"))
    first = scanner.scan()
    assert scanner.scan() is first
    write(tmp_path, "m/2/model.onnx")
    assert list(scanner.scan().models["m"].versions) == [1, 2]


def test_a_read_that_fails_once_is_tried_again(tmp_path, monkeypatch):
    def fail(file):
        raise OSError(errno.EIO, "Input/output error")

    scanner = Scanner(write(tmp_path, "m/1/model.onnx"))
    with monkeypatch.context() as patch:
        patch.setattr(scanning, "references", fail)
        assert summary(scanner.scan()) == {"m": {1: "UNREADABLE"}}
    assert summary(scanner.scan()) == {"m": {1: "model.onnx"}}
