"""The examples of streams and state, run with the commands in their READMEs."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from carpool_client import Client
from support.servers import server_process

ROOT = Path(__file__).parents[2]


@contextmanager
def served(example, model):
    """Gives the server and the README's second command."""
    readme = (ROOT / "examples" / example / "README.md").read_text()
    serve, call = map(shlex.split, re.findall(r"```sh\n(.*)\n```", readme))
    with server_process(*serve[1:], "--port=0", "--http-port=0", cwd=ROOT) as server:
        with Client(server.grpc_address) as client:
            client.wait_until_ready(model, timeout=110)
        yield server, call


def test_the_level_rises_and_dies_away():
    with served("audio_chunks", "loudness") as (server, call):
        command = [sys.executable, *call[1:], server.grpc_address]
        printed = subprocess.check_output(command, cwd=ROOT, text=True)
    levels = [float(line.split()[0]) for line in printed.splitlines()]
    assert levels == [0.5, 0.61, 0.66, 0.68, 0.7, 0.49, 0.35, 0.25, 0.17, 0.12]


@pytest.mark.frameworks
@pytest.mark.downloads
def test_tokens_reach_curl():
    with served("tokens", "gpt2") as (server, call):
        command = [word.replace("localhost:8501", server.http_address) for word in call]
        printed = subprocess.check_output([*command, "--noproxy", "*"], text=True)
    events = [json.loads(event.removeprefix("data: ")) for event in printed.split("\n\n")[:-1]]
    assert len(events) == 8
    assert re.match(r"( [a-z]+){3}", "".join(event["text_output"] for event in events))
