"""A settings file that is caught while it is being saved changes nothing."""

import os
import time
from types import SimpleNamespace

import pytest

from carpool_server.models.catalog import catalog, config_file
from carpool_server.settings import writers
from support.lifecycle import driven, put

FILES = {
    "models/m/carpool.toml": "# Tuned.\nbatching.max_batch_size = 8",
    "models/m/config.pbtxt": "# Tuned.\nmax_batch_size: 8 dynamic_batching {}",
    "server.toml": "# Tuned.\nmodels.m.batching.max_batch_size = 8",
}


class Editor:
    """Stands in for the pauses, and does the next of `steps` in each."""

    def __init__(self, root, name):
        self.root, self.file, self.text = root, root / name, FILES[name]
        self.steps, self.pauses = [], []

    def sleep(self, seconds):
        self.pauses.append(seconds)
        if self.steps:
            self.steps.pop(0)()

    def save(self):
        self.file.write_text(self.text)

    def empty(self):
        self.file.write_text("")

    def write_half(self):
        self.file.write_text(self.text[:9])

    def move_away(self):
        self.file.rename(f"{self.file}~")

    def serve(self):
        config = self.file if self.file.name == "server.toml" else None
        return driven(self.root / "models", config=config)


@pytest.fixture(params=FILES)
def editor(request, tmp_path, monkeypatch):
    put(tmp_path, "models/m/1", 1)
    editor = Editor(tmp_path, request.param)
    editor.save()
    monkeypatch.setattr(writers, "time", SimpleNamespace(sleep=editor.sleep, time=time.time))
    monkeypatch.setattr(writers, "EMPTY_SECONDS", 3600)
    return editor


def size_and_loads(server):
    return server.registry.resolve("m").settings.batching.max_batch_size, len(server.gates.loads)


def test_no_state_on_the_way_is_taken_for_settings(editor, caplog):
    with editor.serve() as server:
        for first, *steps in [
            (editor.empty, editor.save),
            (editor.write_half, editor.save),
            (editor.move_away, editor.empty, editor.write_half, editor.save),
        ]:
            first()
            editor.steps = steps
            server.poll(times=len(steps) + 1)
            assert size_and_loads(server) == (8, 1)
        assert not caplog.records


def test_a_file_that_is_emptied_just_as_it_is_read(editor, monkeypatch):
    def empty_then(read):
        return lambda *arguments: (editor.empty(), read(*arguments))[1]

    with editor.serve() as server:
        editor.text += "\n"
        editor.save()
        with monkeypatch.context() as patch:
            if editor.file.name == "server.toml":
                owner, reader = config_file, "read_server_settings"
            else:
                owner, reader = catalog.Catalog, "_read_settings"
            patch.setattr(owner, reader, empty_then(getattr(owner, reader)))
            server.poll()
        assert size_and_loads(server) == (8, 1)


def test_a_file_that_stays_empty_means_the_defaults_after_a_longer_pause(editor):
    with editor.serve() as server:
        editor.empty()
        server.poll(times=2)
        assert size_and_loads(server) == (256, 2)
        assert max(editor.pauses) == pytest.approx(3600, abs=600)


def test_start_up_pauses_only_for_a_file_that_has_just_been_emptied(editor):
    editor.empty()
    os.utime(editor.file, (0, 0))
    with editor.serve() as server:
        assert (size_and_loads(server), editor.pauses) == ((256, 1), [])
    editor.empty()
    editor.steps = [editor.save]
    with editor.serve() as server:
        assert size_and_loads(server) == (8, 1)
