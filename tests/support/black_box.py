"""`carpool serve` as a process, with a model that a test steers through files.

`m` is a Python model in a child process and `inline` is the same on one of the server's threads.
Both give y = 2x. `chain` is a pipeline of `m` and then ONNX, and gives y = x + 2.
"""

import contextlib
import http.client
import os

import grpc
import numpy as np
import psutil
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.harness import calls
from support import models
from support.scripted import eventually
from support.servers import metric, server_process
from support.sessions import PATIENCE

# A run with one of these in `x` does more than double it.
HOLD, RAISE, EXIT, SEGFAULT = -1, -2, -3, -4

_SOURCE = f"""
import os, pathlib, signal
from carpool_server import TensorSpec

class Model:
    inputs = {{"x": TensorSpec("float32", (None, 1))}}
    outputs = {{"y": TensorSpec("float32", (None, 1))}}

    def __init__(self, controls):
        self.controls = pathlib.Path(controls)

    def run(self, x):
        with (self.controls / "seen").open("a") as seen:
            print(*x.ravel(), file=seen)
        if {HOLD} in x:
            (self.controls / "gate").read_bytes()
        if {RAISE} in x:
            raise RuntimeError("out of order")
        if {EXIT} in x:
            os._exit(3)
        if {SEGFAULT} in x:
            signal.raise_signal(signal.SIGSEGV)
        return {{"y": 2 * x}}
"""
_SETTINGS = """
warmup.enabled = false
batching.safety_check = false
attrs.controls = "{controls}"
"""
_CHAIN = """
[graph]
arguments = ["x"]
nodes.m.inputs.x = "x"
nodes.half.inputs.x = "m.y"
results.y = "half.y"
"""


@contextlib.contextmanager
def black_box(folder, config="", served=("m", "half", "chain"), prelude=""):
    """`prelude` goes before the source of the Python models."""
    repository = folder / "models"
    for name in served:
        (model := repository / name).mkdir(parents=True)
        if name == "half":
            models.half_plus_two(model / "model.onnx", width=1)
        elif name == "chain":
            (model / "carpool.toml").write_text(_CHAIN)
        else:
            isolation = 'execution.isolation = "thread"' * (name == "inline")
            (model / "model.py").write_text(prelude + _SOURCE)
            (model / "carpool.toml").write_text(_SETTINGS.format(controls=folder) + isolation)
    os.mkfifo(folder / "gate")
    (folder / "server.toml").write_text(f"port = 0\nhttp_port = 0\n{config}")
    with (
        (folder / "log").open("w") as log,
        server_process("serve", repository, "--config", folder / "server.toml", stderr=log) as up,
        grpc.insecure_channel(up.grpc_address) as channel,
    ):
        yield BlackBox(up, channel, folder)


class BlackBox:
    def __init__(self, server, channel, folder):
        self.process, self.channel, self._folder = server.process, channel, folder
        self.grpc_address, self.http_address = server.grpc_address, server.http_address

    def send(self, way, value, model="m", timeout=PATIENCE):
        """Starts a request of one row."""
        x = np.float32([[value]])
        return _Call(calls.start(way, self.channel, self.http_address, model, x, timeout))

    @contextlib.contextmanager
    def holding(self, model="m"):
        """Keeps the model inside a run, and gives that run's call."""
        call = self.send("Run", HOLD, model, timeout=None)
        with (self._folder / "gate").open("w"):  # It opens once the model is reading it.
            yield call

    def wait_until_queued(self, rows):
        eventually(lambda: metric(self, "carpool_queued_rows", model="m") == rows)

    def seen(self):
        return set(map(float, (self._folder / "seen").read_text().split()))

    def log(self):
        return (self._folder / "log").read_text()

    def children(self):
        return psutil.Process(self.process.pid).children(recursive=True)


def have_ended(processes):
    """An orphan stays a zombie where the first process of a container reaps none."""
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                return False
    return True


def http_status(server, path):
    with contextlib.closing(http.client.HTTPConnection(server.http_address)) as connection:
        connection.request("GET", path)
        return connection.getresponse().status


def probes(server, channel):
    """What HTTP's liveness and readiness and gRPC's health say."""
    check = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), PATIENCE)
    statuses = (http_status(server, f"/v2/health/{probe}") for probe in ("live", "ready"))
    return (*statuses, _health_name(check))


def watch_health(channel):
    watch = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest(), PATIENCE)
    return map(_health_name, watch)


def _health_name(response):
    return response.ServingStatus.Name(response.status)


class _Call:
    def __init__(self, call):
        self._call, self.cancel = call, call.cancel

    def answer(self):
        """The output, or the status that took its place. A refusal's words go in `text`."""
        answer = self._call.answer()
        if isinstance(answer, calls.Refusal):
            self.text = answer.text
            return answer.status
        return answer.item()
