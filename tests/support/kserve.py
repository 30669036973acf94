"""Triton's own clients and plain HTTP, and the models that they are tried on."""

import contextlib
import http.client
import json
import queue
import threading
from dataclasses import dataclass

import numpy as np
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import np_to_triton_dtype

from carpool_batching.core.dtypes import NUMPY_DTYPES
from support import models

SAMPLES = {
    "bool": np.array([[True, False, True]]),
    **{
        name: np.array([[np.iinfo(name).min, 1, np.iinfo(name).max]], name)
        for name in (f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
    },
    **{
        name: np.array([[0.1, -3, np.inf], [np.nan, 1e-3, 6e4]], NUMPY_DTYPES[name])
        for name in ("float16", "bfloat16", "float32", "float64")
    },
    "bytes": np.array([[b"", 'é\0"'.encode(), b"nan"]], object),
}

_ECHO = """
from carpool_server import TensorSpec

class Model:
    inputs = {{"x": TensorSpec("{0}", (None, None))}}
    outputs = {{"y": TensorSpec("{0}", (None, None))}}

    def run(self, x):
        return {{"y": x}}
"""
_PAIR = """
from carpool_server import TensorSpec

class Model:
    inputs = {"a": TensorSpec("int32", (None, 2)), "b": TensorSpec("int32", (None, 2))}
    outputs = {"sum": TensorSpec("int32", (None, 2)), "difference": TensorSpec("int32", (None, 2))}

    def run(self, a, b):
        if (a == 13).any():
            raise ValueError("unlucky")
        return {"sum": a + b, "difference": a - b}
"""
_GATED = """
from carpool_server import TensorSpec
from support.kserve import GATE

class Model:
    inputs = {"x": TensorSpec("int32", (None,))}
    outputs = {"y": TensorSpec("int32", (None,))}

    def run(self, x):
        GATE.entered.put(int(x[0]))
        assert GATE.open.wait(60)
        return {"y": x}
"""


class Gate:
    """Holds each run of the `gated` model until it is opened, and tells what came."""

    def __init__(self):
        self.entered, self.open = queue.SimpleQueue(), threading.Event()


GATE = Gate()


def python_model(folder, source, settings=""):
    (folder / "1").mkdir(parents=True)
    (folder / "1" / "model.py").write_text(source)
    (folder / "carpool.toml").write_text(
        f'{settings}\n[execution]\nisolation = "thread"\ninstances = 1\n[warmup]\nenabled = false\n'
    )
    return folder


def gated_model(folder):
    GATE.__init__()
    return python_model(folder, _GATED, '[batching]\nmode = "off"\nmax_queued_rows = 4')


def repository(root):
    """An echo for each dtype, `pair`, `half` in two versions, and `broken`."""
    for dtype in SAMPLES:
        python_model(root / dtype, _ECHO.format(dtype))
    python_model(root / "pair", _PAIR, 'class_names = {sum = ["cat", "dog"]}')
    python_model(root / "broken", "raise RuntimeError('no weights')")
    models.half_plus_two(root / "half/1/model.onnx", width=3, scale=0.5)
    models.half_plus_two(root / "half/2/model.onnx", width=3, scale=2)
    (root / "half/carpool.toml").write_text("[versions]\nall = true\nlabels = {stable = 1}\n")
    return root


class Triton:
    """`kind` is "grpc" or "http". The rest of tritonclient's methods pass through."""

    def __init__(self, server, kind):
        self.is_grpc = kind == "grpc"
        self.module = getattr(tritonclient, kind)
        self.client = self.module.InferenceServerClient(getattr(server, f"{kind}_address"))

    def __getattr__(self, name):
        return getattr(self.client, name)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.close()

    def inputs(self, feeds, **options):
        return [
            self.module.InferInput(
                name, list(array.shape), np_to_triton_dtype(array.dtype)
            ).set_data_from_numpy(array, **options)
            for name, array in feeds.items()
        ]

    def run(self, model, feeds, **options):
        return self.client.infer(model, self.inputs(feeds), **options)

    def outputs(self, *names, **options):
        return [self.module.InferRequestedOutput(name, **options) for name in names]

    def ask(self, method, *arguments):
        """A method's answer as plain data, in which gRPC's 64-bit numbers are text."""
        return getattr(self.client, method)(
            *arguments, **({"as_json": True} if self.is_grpc else {})
        )

    def status(self, grpc_code, http_status):
        return f"StatusCode.{grpc_code}" if self.is_grpc else str(http_status)

    @contextlib.contextmanager
    def stream(self):
        """Gives a queue of each answer's result and error."""
        answers = queue.SimpleQueue()
        self.client.start_stream(lambda result, error: answers.put((result, error)))
        try:
            yield answers
        finally:
            self.client.stop_stream(cancel_requests=True)


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def rest(server, path, body=None, headers=None):
    """A POST if there is a body, with no content type unless one is given."""
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    with contextlib.closing(http.client.HTTPConnection(server.http_address, timeout=30)) as link:
        link.request("GET" if body is None else "POST", path, data, headers or {})
        response = link.getresponse()
        return Reply(response.status, response.headers, response.read())
