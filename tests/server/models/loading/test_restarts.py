"""What a worker restarts from, and when a version says that it cannot answer."""

import contextlib
import os
import shutil
import signal

import numpy as np
import pytest

from carpool_batching import Code, PoolOptions, Scheduler, SessionError
from carpool_server.backends import DEFAULT_SIGNATURE, LoadError, backend_for
from carpool_server.models.loading import scratch
from carpool_server.models.loading.context import LoadContext
from carpool_server.models.loading.copies import Copies
from carpool_server.settings import ModelSettings
from support.backends import write_source
from support.lifecycle import eventually
from support.models import half_plus_two
from support.servers import server_process

X = {"x": np.float32([[0, 0]])}
MODEL = """
    from pathlib import Path
    from carpool_batching import TensorSpec
    HERE = Path(__file__).parent
    class Model:
        inputs = outputs = {{"x": TensorSpec("float32", (None, 2))}}
        def __init__(self):
            {setup}
        def run(self, x):
            {body}
"""


@pytest.fixture(autouse=True)
def kept(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("kept")
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


def python_model(folder, body, setup="pass"):
    return write_source(folder / "model.py", MODEL.format(body=body, setup=setup))


def sum_of_files(folder):
    """Answers 111: a late import, a file read at load and a file read in the run."""
    write_source(folder / "late.py", "K = 1")
    write_source(folder / "data" / "early.txt", "10")
    write_source(folder / "late.txt", "100")
    return python_model(
        folder,
        "import late; return {'x': x + late.K + self.k + int((HERE / 'late.txt').read_text())}",
        "self.k = int((HERE / 'data/early.txt').read_text())",
    )


@contextlib.contextmanager
def loaded(path, owns_folder=True, **execution):
    settings = ModelSettings.model_validate({"execution": execution})
    copies = Copies(
        "m",
        path,
        backend_for(path),
        settings,
        LoadContext(Scheduler({"default": PoolOptions(1)})),
        owns_folder,
    )
    with contextlib.closing(copies):
        copies.load()
        yield copies


def answer(copies):
    return next(iter(copies.session(DEFAULT_SIGNATURE).run(X).values()))[0, 0]


def kill_worker(copies):
    os.kill(copies.workers[0].pid, signal.SIGKILL)


def overwrite(folder):
    for file in folder.rglob("*.*"):
        file.write_text("7" if file.suffix == ".txt" else "K = (")


@pytest.mark.parametrize("damage", [overwrite, shutil.rmtree])
@pytest.mark.parametrize(
    ("isolation", "owns_folder"), [("process", True), ("process", False), ("thread", True)]
)
def test_a_version_keeps_its_files(tmp_path, kept, damage, isolation, owns_folder):
    with loaded(sum_of_files(tmp_path / "m"), owns_folder, isolation=isolation) as copies:
        damage(tmp_path / "m")
        assert answer(copies) == 111
        if isolation == "process":
            kill_worker(copies)
            assert answer(copies) == 111
    assert not list(kept.iterdir())


def test_an_onnx_worker_restarts_from_the_file_that_a_link_led_to(tmp_path):
    blob = half_plus_two(tmp_path / "blob.onnx", 2)
    (tmp_path / "m.onnx").symlink_to(blob)
    with loaded(tmp_path / "m.onnx", isolation="process") as copies:
        blob.write_bytes(b"broken")
        kill_worker(copies)
        assert answer(copies) == 2


def test_tracebacks_show_the_users_path_and_the_code_that_ran(tmp_path):
    path = python_model(tmp_path, "return 1 / 0")
    with loaded(path) as copies:
        overwrite(tmp_path)
        with pytest.raises(SessionError) as caught:
            answer(copies)
    assert f'File "{path}", line 9, in run\n    return 1 / 0' in str(caught.value.__cause__)


def test_a_load_error_shows_the_users_paths(tmp_path):
    path = python_model(tmp_path, "pass", "open(HERE / 'gone.txt')")
    with pytest.raises(LoadError) as caught, loaded(path, isolation="thread"):
        pass
    assert str(caught.value).startswith("model.py, line 7: FileNotFoundError")
    assert f"'{tmp_path}/gone.txt'" in str(caught.value)


def test_paths_out_of_the_folder_and_hidden_folders_lead_to_the_originals(tmp_path):
    write_source(tmp_path / "shared" / "k.txt", "5")
    (tmp_path / "m" / "1" / ".state").mkdir(parents=True)
    body = "return {'x': x + int((HERE / '../../shared/k.txt').read_text())}"
    setup = "(HERE / '.state/seen').touch(); (HERE / 'calls.log').write_text('loaded')"
    path = python_model(tmp_path / "m" / "1", body, setup)
    with loaded(path, isolation="thread") as copies:
        assert answer(copies) == 5
    assert (tmp_path / "m" / "1" / ".state" / "seen").exists()
    assert (tmp_path / "m" / "1" / "calls.log").read_text() == "loaded"
    assert (tmp_path / "shared" / "k.txt").exists()


def test_large_neighbours_are_not_copied_and_are_not_seen_once_changed(tmp_path, kept):
    film = tmp_path / "film.mp4"
    with film.open("wb") as file:
        file.truncate(33 << 20)
    (tmp_path / "loop").symlink_to(tmp_path)
    path = python_model(tmp_path, "return {'x': x + len(list(HERE.glob('f*')))}")
    with loaded(path, owns_folder=False) as copies:
        (root,) = kept.iterdir()
        assert (root / film.relative_to("/")).is_symlink()
        assert answer(copies) == 1
        film.write_text("another")
        kill_worker(copies)
        assert answer(copies) == 0
    assert film.read_text() == "another"


@pytest.fixture(params=["no room", "nowhere to write"])
def without_copies(request, monkeypatch):
    monkeypatch.setattr(scratch, "_clone", lambda _, copy: copy.touch())
    monkeypatch.setattr(scratch, "MOST_BYTES_ON_DISK", 0)
    monkeypatch.setattr(scratch, "_MOST_BYTES_IN_MEMORY", 0)
    if request.param == "nowhere to write":
        monkeypatch.delenv("TMPDIR")
        monkeypatch.setattr(scratch, "_PLACES", ())


@pytest.mark.usefixtures("without_copies")
def test_without_a_copy_a_worker_does_not_restart_from_changed_files(tmp_path):
    with loaded(sum_of_files(tmp_path)) as copies:
        kill_worker(copies)
        assert answer(copies) == 111
        write_source(tmp_path / "data" / "early.txt", "2000")
        kill_worker(copies)
        assert f" {tmp_path}/data/early.txt has changed since" in eventually(copies.trouble)
        with pytest.raises(SessionError) as caught:
            answer(copies)
        assert caught.value.code is Code.UNAVAILABLE


@pytest.mark.usefixtures("without_copies")
def test_without_a_copy_a_changed_module_is_not_imported(tmp_path):
    with loaded(sum_of_files(tmp_path)) as copies:
        write_source(tmp_path / "late.py", "K = 22")
        with pytest.raises(SessionError, match=r"late\.py has changed since"):
            answer(copies)


def test_the_copies_of_a_killed_server_are_removed_and_a_live_ones_are_not(tmp_path, kept):
    path = sum_of_files(tmp_path)
    with loaded(path, isolation="thread") as first:
        (live,) = kept.iterdir()
        with server_process("serve", path, "--port", 0, "--http-port", 0):
            (abandoned,) = eventually(lambda: set(kept.glob(".carpool-files-*")) - {live})
        assert abandoned.exists()
        with loaded(path, isolation="thread"):
            assert not abandoned.exists()
        assert answer(first) == 111


def test_calls_avoid_a_worker_that_cannot_restart_and_trouble_needs_them_all(tmp_path):
    blocker = tmp_path / "blocker"
    setup = f"assert not Path('{blocker}').exists(), 'no licence'"
    with loaded(python_model(tmp_path / "m", "return {'x': x + 1}", setup), instances=2) as copies:
        blocker.touch()
        kill_worker(copies)
        eventually(copies.workers[0].trouble)
        assert (copies.trouble(), answer(copies)) == ("", 1)
        os.kill(copies.workers[1].pid, signal.SIGKILL)
        assert "no licence" in eventually(copies.trouble)
        blocker.unlink()
        eventually(lambda: not copies.trouble())
        assert answer(copies) == 1
