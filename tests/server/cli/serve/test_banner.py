"""What `carpool serve` prints."""

import json
import re
import shutil
import subprocess

import pytest

from carpool_server.cli.serve.banner import banner
from carpool_server.observability.example_call import example_call
from support.command_line import carpool, mistake, python_model
from support.models import half_plus_two, identity
from support.servers import serving

needs_curl = pytest.mark.skipif(not shutil.which("curl"), reason="curl is not installed")


def paste(lines):
    [command] = (line for line in lines if "curl " in line)
    shell = ["bash", "-o", "pipefail", "-c", command]
    return subprocess.run(shell, capture_output=True, text=True, check=True, timeout=60).stdout


@needs_curl
def test_the_banner_of_the_digits_example(digits):
    with serving(digits / "model.onnx") as server:
        lines = banner(server).splitlines()
        assert len(json.loads(paste(lines))["outputs"]["probabilities"][0]) == 10
    assert lines[:4] == [
        "digits version 1 (onnx)",
        "  in   pixels         float32[?, 64]",
        "  out  label          int64[?]",
        "  out  probabilities  float32[?, 10]",
    ]
    assert lines[4].startswith("  Mode batch. Requests are merged")
    assert lines[-4:] == [
        "The transport is compiled",
        f"Status page at http://{server.http_address}/",
        f"gRPC on {server.grpc_address}",
        f"HTTP on http://{server.http_address}",
    ]


def test_the_banner_names_the_portable_transport(digits):
    with serving(digits / "model.onnx", lane=False) as server:
        assert "The transport is python" in banner(server).splitlines()


@needs_curl
def test_the_call_works_for_every_kind_of_model(server):
    for served in server.registry.served_versions():
        reply = paste(example_call([served], f"http://{server.http_address}"))
        assert "outputs" in json.loads(reply), served.name


@needs_curl
@pytest.mark.parametrize("width", [2, 5000])
def test_the_call_is_short_and_quotes_names(tmp_path, width):
    name, tensor = 'it\'s "$(x)"\n`é`', ("float32", (None, width))
    body = f"return {{'y': feeds[{name!r}] + 1}}"
    with serving(python_model(tmp_path / "m", body, {name: tensor}, {"y": tensor})) as server:
        lines = banner(server).splitlines()
        assert paste(lines).startswith('{"outputs":[[2.0,2.0')
    assert max(map(len, lines)) < 300


def test_failures_and_their_causes_are_one_plain_line_each(tmp_path):
    half_plus_two(tmp_path / "good/1/model.onnx")
    (tmp_path / "good/2").mkdir()
    (tmp_path / "good/2/model.onnx").write_text("not a model")
    python_model(tmp_path / "bad", "pass")
    (tmp_path / "bad/model.py").write_text("raise ValueError('\\x1b[2J[red]\\ngRPC on nowhere:1')")
    with serving(tmp_path) as server:
        text = banner(server)
    assert re.search(r"^bad is not served: .*\\x1b\[2J\[red\]", text, re.MULTILINE)
    assert re.search(r"^good version 2 did not load: \S", text, re.MULTILINE)
    assert re.findall(r"^gRPC on (\S+)", text, re.MULTILINE) == [server.grpc_address]


def test_past_a_dozen_models_each_has_one_line(tmp_path):
    for number in range(12):
        identity(tmp_path / f"m{number:02}.onnx", "float32", (None, 2))
    python_model(tmp_path / "leaky", "return {'y': x - x.mean(0)}")
    with serving(tmp_path) as server:
        lines = banner(server).splitlines()
    assert lines[0].startswith("Serving 13 models")
    assert re.match(r" +leaky +1 +python +off +Requests are not merged, because", lines[2])
    assert [line.split() for line in lines[3:15]] == [
        [f"m{number:02}", "1", "onnx", "batch"] for number in range(12)
    ]


def test_a_mistyped_path(digits):
    result = carpool(
        "serve", digits.with_name("digit") / "model.onnx", "--port", 0, "--http-port", 0
    )
    assert mistake(result).endswith("did you mean 'digits'?")
