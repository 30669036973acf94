"""A served model that does as its input says, and the plain generated stub to call it with."""

import contextlib
import threading
import time
from queue import SimpleQueue

import grpc
import numpy as np
import pytest

from carpool_batching import InvalidInput
from carpool_protos.tensors import from_tensor, to_tensor
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.v1.inference_pb2_grpc import InferenceStub
from support.servers import metric, serving
from support.sessions import PATIENCE

# A run with one of these in `x` does more than double it.
HOLD, RAISE, BLAME, LOSE_A_ROW, RANT = -1, -2, -3, -4, -5

SCRIPTS = {}

_SOURCE = """
from carpool_server import TensorSpec
from support.scripted import SCRIPTS

class Model:
    inputs = {
        "x": TensorSpec("float32", (None,)),
        "load": TensorSpec("uint8", (None, None), optional=True),
    }
    outputs = {"y": TensorSpec("float32", (None,)), "z": TensorSpec("float32", (None,))}

    def __init__(self, key):
        self.script = SCRIPTS[key]
        self.script.may_load.wait(60)

    def run(self, x, load=None):
        y = self.script.run(x)
        return {"y": y, "z": -y}
"""
_SETTINGS = """
warmup.enabled = false
batching.safety_check = false
execution = {{ isolation = "thread", instances = {instances} }}
attrs.key = "{key}"
"""


class Script:
    """The test's hold on one model: y = 2x and z = -y."""

    def __init__(self):
        self.batches = []
        self.may_load = threading.Event()
        self._holding = SimpleQueue()
        self._gate = threading.Event()

    def run(self, x):
        self.batches.append(x.tolist())
        if HOLD in x:
            self._holding.put(None)
            assert self._gate.wait(60)
        if RAISE in x:
            raise RuntimeError("out of order")
        if BLAME in x:
            raise InvalidInput("x is no good")
        if RANT in x:
            raise InvalidInput("é%\n\ud800" * 50_000)
        return (x * 2)[1:] if LOSE_A_ROW in x else x * 2

    @property
    def seen(self):
        return [value for batch in self.batches for value in batch]

    def wait_until_held(self):
        self._holding.get(timeout=PATIENCE)

    def close_gate(self):
        self._gate.clear()

    def release(self):
        self.may_load.set()
        self._gate.set()


class Scripted:
    """A server with the model as `m`, and a channel to it that has gRPC's defaults."""

    def __init__(self, server, script, channel):
        self.server = server
        self.script = script
        self.address = server.grpc_address
        self.channel = channel
        self.stub = InferenceStub(channel)

    def hold(self):
        """Occupies the model until `script.release`, and returns that call."""
        call = self.stub.Run.future(request(HOLD))
        self.script.wait_until_held()
        return call

    def metric(self, name, **labels):
        return metric(self.server, f"carpool_{name}", **labels)

    def wait_until_queued(self, rows):
        session = self.server.registry.resolve("m").signature().session
        eventually(lambda: session.queued_rows() == rows)

    def start_stopping(self):
        thread = threading.Thread(target=self.server.stop)
        thread.start()
        eventually(lambda: self.server.gateway.draining)
        return thread


@contextlib.contextmanager
def scripted_server(folder, *others, loaded=True, instances=1, batching=None, **options):
    script = SCRIPTS[folder.name] = Script()
    model = folder / "m"
    model.mkdir(exist_ok=True)
    (model / "model.py").write_text(_SOURCE)
    (model / "carpool.toml").write_text(_SETTINGS.format(key=folder.name, instances=instances))
    if loaded:
        script.may_load.set()
    options = {
        "pools": {"default": {"threads": 2}},
        "flags": {"batching": batching or {}},
    } | options
    with (
        serving(model, *others, wait=loaded, **options) as server,
        grpc.insecure_channel(server.grpc_address, [("grpc.use_local_subchannel_pool", 1)]) as line,
    ):
        try:
            yield Scripted(server, script, line)
        finally:
            script.release()


@pytest.fixture
def scripted(tmp_path, lane):
    with scripted_server(tmp_path, lane=lane) as running:
        yield running


def eventually(condition):
    """For a change on the far side of a socket, of which no event tells."""
    give_up = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < give_up, "it never happened"
        time.sleep(0.002)


def request(*values, model="m", load=None, **fields):
    """`load` is how many bytes of dead weight each row carries."""
    feeds = [to_tensor("x", np.array(values, np.float32))]
    if load is not None:
        feeds.append(to_tensor("load", np.zeros((len(values), load), np.uint8)))
    return pb.RunRequest(model=model, feeds=feeds, **fields)


def first_output(response):
    return from_tensor(response.outputs[0]).tolist()


def refusal(call, *arguments, **options):
    """The code and the text of a call that must fail."""
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code(), raised.value.details()


class OpenStream:
    """A `RunStream` call that sends when it is told to. It takes messages or their bytes."""

    def __init__(self, channel, **options):
        self._outbox = SimpleQueue()
        path = "/carpool.v1.Inference/RunStream"
        method = channel.stream_stream(path, None, pb.RunStreamResponse.FromString)
        self.call = method(iter(self._outbox.get, None), **{"timeout": 60, **options})
        self._outcomes = (outcome for message in self.call for outcome in message.outcomes)

    def send(self, *requests, **fields):
        self.send_bytes(pb.RunStreamRequest(requests=requests, **fields).SerializeToString())

    def send_bytes(self, message):
        self._outbox.put(message)

    def half_close(self):
        self._outbox.put(None)

    def take(self, count):
        """Each outcome as its index, and its first output or its error's code."""
        return [_summary(next(self._outcomes)) for _ in range(count)]

    def rest(self):
        """The remaining outcomes, and the code that the stream ends with."""
        outcomes = []
        with contextlib.suppress(grpc.RpcError):
            for outcome in self._outcomes:
                outcomes.append(_summary(outcome))
        return outcomes, self.call.code()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call.cancel()
        self.half_close()


def _summary(outcome):
    if outcome.HasField("response"):
        return outcome.index, first_output(outcome.response)
    return outcome.index, next(c for c in grpc.StatusCode if c.value[0] == outcome.error.code)
