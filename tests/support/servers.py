"""Real servers on ports that the system picks."""

import contextlib
import re
import subprocess
import sys
import urllib.request
from dataclasses import dataclass

from prometheus_client.parser import text_string_to_metric_families

from carpool_server.models.sources import parse_sources
from carpool_server.server import Server
from carpool_server.settings import ServerSettings


@contextlib.contextmanager
def serving(*paths, flags=None, lane=True, wait=True, **settings):
    """A server in this process. With `lane=False` its transport is the portable one."""
    transport = "compiled" if lane else "python"
    settings = {"port": 0, "http_port": 0, "transport": transport, **settings}
    settings = ServerSettings.model_validate(settings)
    server = Server(parse_sources(map(str, paths), settings), settings, flags).start()
    try:
        assert not wait or server.registry.started.wait(100)
        yield server
    finally:
        server.stop()


@dataclass
class ServerProcess:
    process: subprocess.Popen
    banner: str
    grpc_address: str
    http_address: str


def carpool_command(*arguments):
    return [sys.executable, "-m", "carpool_server", *map(str, arguments)]


@contextlib.contextmanager
def server_process(*arguments, **popen_options):
    """`carpool ARGUMENTS` as a user runs it, from when it has printed its addresses."""
    command = carpool_command(*arguments)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **popen_options) as process:
        try:
            banner = ""
            while not (http := re.search(r"HTTP on https?://([^\s/]+)", banner)):
                line = process.stdout.readline()
                assert line, f"the server exited with {process.wait()}:\n{banner}"
                banner += line
            yield ServerProcess(process, banner, re.search(r"gRPC on (\S+)", banner)[1], http[1])
        finally:
            process.kill()


def http_get(server, path):
    with urllib.request.urlopen(f"http://{server.http_address}{path}", timeout=30) as response:
        return response.read().decode()


def metric(server, name, path="/metrics", **labels):
    """The sum of the samples of this name that have these labels."""
    return sum(
        sample.value
        for family in text_string_to_metric_families(http_get(server, path))
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    )
