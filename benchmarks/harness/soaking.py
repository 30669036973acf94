"""The soak test's models and callers. Every answer is checked against the versions then served."""

import itertools
import random
import shutil
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path

import grpc
import numpy as np
import onnx
import onnx.parser

from benchmarks.harness import BenchmarkError, calls
from carpool_client import Client, InternalError, InvalidArgument

HANG_SECONDS = 60
WORKERS = 2
_WIDTH = 4
_REPLIES = 12
_IDLE_SECONDS = 0.5
# In a Python model's input, these make the run raise, or take 20 ms.
_POISON, _SLOW = -1, -2
_PYTHON = f"""
import time
from carpool_server import TensorSpec

class Model:
    inputs = {{"x": TensorSpec("float32", (None, {_WIDTH}))}}
    outputs = {{"y": TensorSpec("float32", (None, {_WIDTH}))}}

    def __init__(self):
        self.weights = bytearray(b"1") * 2**22  # So that a copy that is never freed shows.

    def run(self, x):
        if {_POISON} in x:
            raise RuntimeError("poisoned")
        if {_SLOW} in x:
            time.sleep(0.02)
        return {{"y": x * SCALE + 2}}
"""
_ONNX = f"""
<ir_version: 10, opset_import: ["": 21]>
scaled (float[N, {_WIDTH}] x) => (float[N, {_WIDTH}] y) <float scale = {{SCALE}}, float two = {{2}}>
{{ product = Mul(x, scale)  y = Add(product, two) }}
"""
_STATE = f"""
<ir_version: 10, opset_import: ["": 21]>
summed (float[N, {_WIDTH}] x, float[N, {_WIDTH}] h) => (float[N, {_WIDTH}] y)
<float scale = {{SCALE}}>
{{ product = Mul(x, scale)  y = Add(product, h) }}
"""
_STREAM = f"""
from carpool_server import TensorSpec

class Model:
    inputs = {{"x": TensorSpec("float32", (None, {_WIDTH}))}}
    outputs = {{"y": TensorSpec("float32", (None, {_WIDTH}))}}

    def run(self, x):
        held = bytearray(b"1") * 2**16  # So that a generator that is never closed shows.
        for reply in range({_REPLIES}):
            yield {{"y": x * SCALE + reply}}
        if {_POISON} in x:
            raise RuntimeError("poisoned")
"""
_SOURCES = {"onnx": _ONNX, "child": _PYTHON, "inline": _PYTHON, "state": _STATE, "stream": _STREAM}
_SETTINGS = {
    "state": f'sequence = {{ state.h = "y", idle_timeout_s = {_IDLE_SECONDS} }}',
    "inline": 'execution.isolation = "thread"',
    "pipeline": """graph.arguments = ["x"]
        graph.nodes = { child.inputs.x = "x", onnx.inputs.x = "child.y" }
        graph.results.y = "onnx.y" """,
}
# What each name runs, in order.
_STEPS = {"onnx": ["onnx"], "child": ["child"], "inline": ["inline"], "pipeline": ["child", "onnx"]}

_KINDS = {"good": 70, "misshapen": 6, "unknown": 4, "poisoned": 4, "cancelled": 8, "expiring": 8}
_REFUSALS = {
    "misshapen": {"INVALID_ARGUMENT", "HTTP 400", calls.STREAM_ERROR},
    "unknown": {"NOT_FOUND", "HTTP 404", calls.STREAM_ERROR},
    "poisoned": {"INTERNAL", "HTTP 500", calls.STREAM_ERROR},
    "expiring": {"DEADLINE_EXCEEDED", calls.STREAM_ERROR},
}
_CALLS_PER_CONNECTION = 300


class Repository:
    """Each version of a model gives y = x * scale + 2, with a scale unlike its neighbours'."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder / "models"
        self.newest = dict.fromkeys(_SOURCES, 0)
        for name in self.newest:
            self._publish(name)
        self.serving = dict(self.newest)
        for name, text in _SETTINGS.items():
            (self.folder / name).mkdir(exist_ok=True)
            (self.folder / name / "carpool.toml").write_text(text)

    def swap_all(self, client: Client) -> None:
        for name in self.newest:
            self._publish(name)
        for name, number in self.newest.items():
            client.wait_until_ready(name, number, HANG_SECONDS)
            self.serving[name] = number
            shutil.rmtree(self.folder / name / str(number - 1))

    def check(self, model: str, x: np.ndarray, y: np.ndarray, oldest: dict[str, int]) -> None:
        """`oldest` is what `serving` was before the request was sent."""
        right = [x]
        for name in _STEPS[model]:
            numbers = range(oldest[name], self.newest[name] + 1)
            right = [given * _scale(number) + 2 for given in right for number in numbers]
        if not any(np.array_equal(y, one) for one in right):
            raise BenchmarkError(f"{model} answered {y.tolist()} to {x.tolist()}")

    def _publish(self, name: str) -> None:
        self.newest[name] = number = self.newest[name] + 1
        (staging := self.folder.with_name("staging")).mkdir()
        text = _SOURCES[name].replace("SCALE", f"{_scale(number)}.0")
        if name in ("onnx", "state"):
            onnx.save(onnx.parser.parse_model(text), staging / "model.onnx")
        else:
            (staging / "model.py").write_text(text)
        (self.folder / name).mkdir(parents=True, exist_ok=True)
        staging.rename(self.folder / name / str(number))


class Caller:
    """One thread's traffic. It raises `BenchmarkError` at an answer that is wrong or missing."""

    def __init__(self, seed: int, repository: Repository, grpc_address: str, http_address: str):
        self._random = random.Random(seed)
        self._repository = repository
        self._grpc_address, self._http_address = grpc_address, http_address
        self.counts: Counter[str] = Counter()

    def call_until(self, stop: threading.Event) -> None:
        own_connection = [("grpc.use_local_subchannel_pool", 1)]
        while not stop.is_set():
            with grpc.insecure_channel(self._grpc_address, own_connection) as channel:
                for _ in range(_CALLS_PER_CONNECTION):
                    if not stop.is_set():
                        self._call(channel)

    def map_until(self, stop: threading.Event) -> None:
        """Long streams, each closed with requests in flight."""
        with Client(self._grpc_address, retries=0) as client:
            while not stop.is_set():
                model, sent = self._random.choice(list(_STEPS)), {}
                inputs = self._noted_inputs(sent)
                with client.map(model, inputs, num_parallel_calls=8, timeout=HANG_SECONDS) as map_:
                    for index, outputs in enumerate(itertools.islice(map_, 2000)):
                        x, oldest = sent.pop(index)
                        self._repository.check(model, x, outputs["y"], oldest)
                        self.counts["mapped"] += 1
                        if stop.is_set():
                            break

    def last_until(self, stop: threading.Event) -> None:
        """Sequences and streams, of which some are left unfinished."""
        with Client(self._grpc_address, retries=0) as client:
            while not stop.is_set():
                self._sequence(client)
                self._stream(client)

    def _sequence(self, client: Client) -> None:
        call, total, versions, sent = client.sequence("state"), 0, set(), time.monotonic()
        for _ in range(self._random.randint(1, 20)):
            x, last_sent, sent = self._rows()[:1], sent, time.monotonic()
            try:
                outputs = call.run({"x": x}, timeout=HANG_SECONDS)
            except InvalidArgument as error:
                if "expired" in error.message and time.monotonic() - last_sent >= _IDLE_SECONDS:
                    return
                raise
            versions.add(outputs.version)
            total = total + x * _scale(outputs.version)
            if len(versions) > 1 or not np.array_equal(outputs["y"], total):
                raise BenchmarkError(f"a sequence on {versions} got {outputs['y']}, not {total}")
            self.counts["steps"] += 1
        if self._random.random() < 0.8:
            call.close()

    def _stream(self, client: Client) -> None:
        x, count = self._rows(), 0
        [kind] = self._random.choices(["whole", "left", "poisoned"], [6, 3, 1])
        if kind == "poisoned":
            x[0, 0] = _POISON
        try:
            for count, outputs in enumerate(
                client.stream("stream", {"x": x}, timeout=HANG_SECONDS), 1
            ):
                if not np.array_equal(outputs["y"], x * _scale(outputs.version) + count - 1):
                    raise BenchmarkError(f"reply {count} to {x.tolist()} was {outputs['y']}")
                self.counts["streamed replies"] += 1
                if kind == "left" and self._random.random() < 0.3:
                    return
            has_failed = False
        except InternalError:
            has_failed = True
        if (count, has_failed) != (_REPLIES, kind == "poisoned"):
            raise BenchmarkError(f"a {kind} stream ended after {count}; failed: {has_failed}")

    def _noted_inputs(self, sent: dict[int, object]) -> Iterator[dict[str, np.ndarray]]:
        for index in itertools.count():
            sent[index] = (x := self._rows(), dict(self._repository.serving))
            yield {"x": x}

    def _rows(self) -> np.ndarray:
        """Whole numbers that stay exact in float32. Some requests are too large for one batch."""
        [rows] = self._random.choices([1, 2, 7, 150], [80, 10, 9, 1])
        return np.float32(self._random.choices(range(4096), k=rows * _WIDTH)).reshape(rows, _WIDTH)

    def _call(self, channel: grpc.Channel) -> None:
        chance, timeout, x = self._random, HANG_SECONDS, self._rows()
        [kind] = chance.choices(list(_KINDS), _KINDS.values())
        way = chance.choice(calls.GRPC_WAYS if kind == "expiring" else calls.WAYS_IN)
        model = chance.choice([m for m in _STEPS if m != "onnx" or kind != "poisoned"])
        if kind == "misshapen":
            x = np.ones((1, chance.randrange(_WIDTH + 1, 2000)), np.float32)
        elif kind == "unknown":
            model = f"absent{chance.getrandbits(32)}"
        elif kind != "good":
            x[-1, 0] = _POISON if kind == "poisoned" else _SLOW
        if kind == "expiring":
            timeout = chance.uniform(0.001, 0.04)
        oldest = dict(self._repository.serving)
        self.counts[kind] += 1
        try:
            call = calls.start(way, channel, self._http_address, model, x, timeout)
            if kind == "cancelled":
                time.sleep(chance.uniform(0, 0.03))
                call.cancel()
                return
            answer = call.answer()
        except OSError as error:
            answer = calls.Refusal("no answer", repr(error))
        if isinstance(answer, np.ndarray) and kind in ("good", "expiring"):
            self._repository.check(model, x, answer, oldest)
        elif isinstance(answer, np.ndarray) or answer.status not in _REFUSALS.get(kind, ()):
            raise BenchmarkError(f"a request to {model} by {way} that was {kind} got {answer}")


def _scale(version: int) -> int:
    return version % 50 + 1
