"""All the answers of one `carpool run` come from one model."""

import json
from functools import partial

import pytest

from carpool_server.cli.run.job import Job
from support.command_line import carpool, mistake
from support.lifecycle import driven, put

PIPELINE = '[graph]\narguments = ["x"]\nnodes.m.inputs.x = "x"\nresults.y = "m.y"'


@pytest.fixture
def root(tmp_path):
    put(tmp_path / "models", "m/1", scale=1)
    (tmp_path / "models/pipe").mkdir()
    (tmp_path / "models/pipe/carpool.toml").write_text(PIPELINE)
    (tmp_path / "in.json").write_text(json.dumps([[1] * 16] * 10))
    return tmp_path / "models"


def run_across_a_swap(root, monkeypatch, model, folder):
    """Puts a model that answers 9, not 3, into `folder` once the first row is answered."""
    record = Job._record

    def swap_and_record(job, *arguments):
        if not job.rows:
            put(root, folder, scale=7)
            running.poll()
            assert running.answer("m") == 7
        record(job, *arguments)

    monkeypatch.setattr(Job, "_record", swap_and_record)
    with driven(root) as running:
        run = partial(carpool, "run", model, root.parent / "in.json", "--num-parallel-calls", 1)
        return run("--output", root.parent / "o.json", "--server", running.server.grpc_address)


def test_the_job_stays_on_the_version_that_it_began_with(root, monkeypatch):
    (root / "m/carpool.toml").write_text("versions.latest = 2")
    assert run_across_a_swap(root, monkeypatch, "m", "m/2").exit_code == 0
    assert json.loads((root.parent / "o.json").read_text()) == [{"y": [3] * 16}] * 10


@pytest.mark.parametrize(
    ("model", "folder", "words"),
    [
        ("m", "m/2", "version 1 of model 'm' went away during the job"),
        ("m", "m/1", "model 'm' was replaced during the job"),
        ("pipe", "m/2", "model 'pipe' was replaced during the job"),
    ],
)
def test_nothing_is_written_if_it_cannot(root, monkeypatch, model, folder, words):
    assert words in mistake(run_across_a_swap(root, monkeypatch, model, folder))
    assert not (root.parent / "o.json").exists()
