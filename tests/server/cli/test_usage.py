"""What all commands have in common: help, variables, usage errors and what they import."""

import subprocess
import sys
from importlib.metadata import version

import pytest
import typer.main

from carpool_server.cli import app
from carpool_server.cli.serve import running
from carpool_server.settings import ServerSettings
from support.command_line import carpool


def test_the_version():
    assert carpool("--version").stdout == f"carpool {version('carpool-serving')}\n"


def test_no_command_gives_the_help():
    assert carpool().stdout == carpool("--help").stdout != ""


@pytest.mark.parametrize("name", ["serve", "inspect", "run", "bench", "tf-serving"])
def test_help_has_examples_and_every_flag_a_variable(name):
    assert f"    carpool {name} " in carpool(name, "--help").stdout
    command = typer.main.get_command(app).commands[name]
    flags = {p.opts[0]: p.envvar for p in command.params if p.opts[0].startswith("--")}
    assert flags
    assert all(v == "CARPOOL_" + flag[2:].replace("-", "_").upper() for flag, v in flags.items())


@pytest.mark.parametrize("name", ["host", "port", "http_port"])
def test_help_shows_the_default_that_the_settings_have(name):
    flags = {flag.name: flag for flag in typer.main.get_command(app).commands["serve"].params}
    assert flags[name].show_default == str(getattr(ServerSettings(), name))


@pytest.mark.parametrize(
    ("arguments", "cause", "fix"),
    [
        ("serv", "'serv'", "'serve'"),
        ("serve --prot 1", "--prot", "--port"),
        ("serve --port eighty", "--port", "integer"),
        ("serve --port", "--port", "requires an argument"),
        ("run m", "INPUT", " run --help`"),
        ("run m in.npy", "--output", " run --help`"),
        ("bench m \x1b[2J", "\\x1b[2J", " bench --help`"),
    ],
)
def test_a_usage_error_is_one_line(arguments, cause, fix):
    result = carpool(*arguments.split())
    assert (result.exit_code, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    assert line.startswith("error: ")
    assert cause in line
    assert fix in line


@pytest.mark.parametrize(
    ("port", "http_port", "expected"),
    [("9000", "9001", (9000, 9001)), ("tcp://10.0.0.1:80", "tcp://[fd00::1]:81", (8500, 8501))],
    ids=["numbers", "kubernetes"],
)
def test_ports_from_variables(monkeypatch, digits, port, http_port, expected):
    given = []
    monkeypatch.setattr(running, "run_until_signalled", lambda s: given.append(s.settings))
    carpool("serve", digits / "model.onnx", CARPOOL_PORT=port, CARPOOL_HTTP_PORT=http_port)
    assert (given[0].port, given[0].http_port) == expected


def test_nothing_is_imported_before_it_is_needed(monkeypatch):
    for name in ("HF_HUB_DISABLE_TELEMETRY", "DISABLE_TELEMETRY", "DO_NOT_TRACK"):
        monkeypatch.delenv(name, raising=False)
    program = """if True:
        import sys, carpool_server.cli
        print(*sys.modules)
        import carpool_server.cli.serve.running, carpool_server.dropin.tf_serving.stand_in
        print(*sys.modules)
        import huggingface_hub.constants as hub
        print(hub.HF_HUB_DISABLE_TELEMETRY)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True).splitlines()
    for_help, to_serve, telemetry_is_off = (set(line.split()) for line in printed)
    assert "aiohttp" in to_serve
    assert not for_help & {"aiohttp", "grpc", "pydantic"}
    assert not to_serve & {"carpool_client", "filelock", "fsspec", "onnxruntime", "rich", "tqdm"}
    assert not [name for name in to_serve if name.startswith(("tensorflow", "torch"))]
    assert telemetry_is_off == {"True"}
