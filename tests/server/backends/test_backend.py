import subprocess
import sys

import pytest

from carpool_server.backends import LoadError, backend_for
from support.backends import load, load_error, write_source
from support.models import half_plus_two


@pytest.mark.parametrize(
    ("filename", "name", "reentrant"),
    [
        ("a.onnx", "onnx", True),
        ("MODEL.ONNX", "onnx", True),
        ("model.py", "python", False),
        ("a.pt2", "pytorch", True),
        ("v1.2.pt", "pytorch", True),
    ],
)
def test_picks_by_suffix(tmp_path, filename, name, reentrant):
    backend = backend_for(tmp_path / filename)
    assert (backend.name, backend.reentrant) == (name, reentrant)


def test_a_folder_is_a_model_only_with_a_saved_model_in_it(tmp_path):
    folder = tmp_path / "model.onnx"
    folder.mkdir()
    with pytest.raises(LoadError, match="is not a model"):
        backend_for(folder)
    (folder / "saved_model.pb").touch()
    assert backend_for(folder).name == "tensorflow"


def test_another_suffix_lists_the_known_ones(tmp_path):
    assert ".onnx, .py, .pt2, .pt" in load_error(tmp_path / "model.gguf")


def test_a_missing_file(tmp_path):
    assert "No such file" in load_error(tmp_path / "model.onnx")


def test_a_git_lfs_pointer(tmp_path):
    path = write_source(tmp_path / "m.onnx", "version https://git-lfs.github.com/spec/v1\nsize 9")
    assert "git lfs pull" in load_error(path)


@pytest.mark.parametrize(
    ("filename", "extra"), [("a.pt", "torch"), ("a.pt2", "torch"), ("saved_model.pb", "tensorflow")]
)
def test_a_missing_framework_names_its_extra(tmp_path, monkeypatch, filename, extra):
    monkeypatch.setitem(sys.modules, extra, None)
    path = write_source(tmp_path / filename, "weights")
    message = load_error(tmp_path if extra == "tensorflow" else path)
    assert f"pip install 'carpool-serving[{extra}]'" in message


def test_imports_are_imported(tmp_path, monkeypatch):
    write_source(tmp_path / "registers_operators.py", "DONE = True")
    monkeypatch.syspath_prepend(tmp_path)
    path = half_plus_two(tmp_path / "m.onnx")
    load(path, imports=("registers_operators",))
    assert sys.modules.pop("registers_operators").DONE
    assert "cannot import 'no_such_operators'" in load_error(path, imports=("no_such_operators",))


def test_importing_the_package_imports_no_framework_and_turns_telemetry_off(monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY", raising=False)
    script = (
        "import os, sys, carpool_server.backends\n"
        "print({'onnx', 'onnxruntime', 'torch', 'tensorflow'} & set(sys.modules))\n"
        "print(os.environ['ORT_DISABLE_TELEMETRY'])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n1\n"
