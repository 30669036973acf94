"""The example pipelines, run with the commands in their READMEs."""

import io
import re
import runpy
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import grpc
import numpy as np
import onnxruntime
import pytest
from PIL import Image

from carpool_client import CarpoolError, Client
from support.servers import metric, server_process

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits"


def readme(example):
    return (ROOT / "examples" / example / "README.md").read_text("utf-8")


def command(example, program):
    return shlex.split(re.search(rf"^\.venv/bin/{program} (.*)$", readme(example), re.M)[1])


@contextmanager
def serving_example(example):
    arguments = [*command(example, "carpool"), "--port", 0, "--http-port", 0]
    with server_process(*arguments, cwd=ROOT) as server:
        yield server


def client_prints(example, server, *arguments):
    script = [sys.executable, *command(example, "python"), "--server", server.grpc_address]
    done = subprocess.run([*script, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def image_server():
    with serving_example("image_labels") as server:
        yield server


as_jpeg = runpy.run_path(str(ROOT / "examples/image_labels/client.py"))["as_jpeg"]
SAMPLES = np.load(DIGITS / "samples.npz")["pixels"]
LABELS = np.load(DIGITS / "labels.npy")


def test_the_image_client_prints_what_its_readme_shows(image_server):
    labels = re.findall(r"sample \d: \d", client_prints("image_labels", image_server))
    assert labels == [f"sample {n}: {LABELS[n]}" for n in range(10)]
    assert re.findall(r"sample \d: \d", readme("image_labels")) == labels[:3]


def test_jpegs_get_the_labels_of_the_pixels_that_they_show(image_server):
    pixels = SAMPLES[:100]
    direct = onnxruntime.InferenceSession(DIGITS / "model.onnx").run(["label"], {"pixels": pixels})

    def runs():
        models = ("decoder", "digits")
        return np.array([metric(image_server, "carpool_batch_size_count", model=m) for m in models])

    before = runs()
    with Client(image_server.grpc_address) as client:
        out = client.run("read_digits", {"jpeg": [as_jpeg(row) for row in pixels]})
    assert out["label"].tolist() == direct[0].tolist()
    decoder_runs, classifier_runs = runs() - before
    assert decoder_runs == 100 > classifier_runs


def test_a_large_colour_photograph_held_sideways_is_read(image_server, tmp_path):
    upright = Image.open(io.BytesIO(as_jpeg(SAMPLES[0]))).convert("RGB").resize((900, 1200))
    exif = Image.Exif()
    exif[0x0112] = 6  # To be turned a quarter clockwise.
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif)
    assert f"a.jpg: {LABELS[0]} " in client_prints("image_labels", image_server, tmp_path / "a.jpg")


@pytest.mark.parametrize("bad", [b"", b"GIF89a", as_jpeg(SAMPLES[0])[:-200]], ids=len)
def test_a_bad_image_is_named_by_its_row(image_server, bad):
    with Client(image_server.grpc_address) as client, pytest.raises(CarpoolError) as raised:
        client.run("read_digits", {"jpeg": [as_jpeg(SAMPLES[0]), bad]})
    assert raised.value.code is grpc.StatusCode.INVALID_ARGUMENT
    assert "node 'decoder': row 1: this is not a whole JPEG image" in str(raised.value)


def test_the_library_example_in_the_manual_prints_what_it_says(capsys):
    manual = (ROOT / "docs/guides/pipelines.md").read_text("utf-8")
    (code,) = re.findall(r"```python\n(.*?)```", manual, re.S)
    exec(code, {})
    assert f"# {capsys.readouterr().out}" in code
