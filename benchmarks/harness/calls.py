"""One call of a model from float32 `x` to `y`, by any way in. It can be awaited or cancelled."""

import contextlib
import http.client
import json
from typing import NamedTuple

import grpc
import numpy as np

from benchmarks.harness.protocols import MODEL_INFER, PREDICT, RUN, Protocol
from carpool_protos.v1 import inference_pb2 as pb
from carpool_server.protocols.kserve.messages import StreamResponse

_UNARY = {"Run": RUN, "ModelInfer": MODEL_INFER, "Predict": PREDICT}
_STREAMED = {"RunStream": RUN, "ModelStreamInfer": MODEL_INFER}
GRPC_WAYS = (*_UNARY, *_STREAMED)
WAYS_IN = (*GRPC_WAYS, "v2/infer", "v1/predict")
# `ModelStreamInfer` tells of a failed request in words alone.
STREAM_ERROR = "error_message"


class Refusal(NamedTuple):
    status: str
    """Such as `NOT_FOUND` or `HTTP 404`."""
    text: str


def start(
    way: str, channel: grpc.Channel, http_address: str, model: str, x: np.ndarray, timeout: float
) -> "_Unary | _Streamed | _Rest":
    if way in _UNARY:
        return _Unary(channel, _UNARY[way], model, x, timeout)
    if way in _STREAMED:
        return _Streamed(channel, way, model, x, timeout)
    return _Rest(http_address, way, model, x, timeout)


class _Unary:
    def __init__(
        self, channel: grpc.Channel, protocol: Protocol, model: str, x: np.ndarray, timeout: float
    ) -> None:
        method = channel.unary_unary(protocol.path, None, protocol.decode)
        self._call = method.future(protocol.encode(model, {"x": x}), timeout)
        self.cancel = self._call.cancel

    def answer(self) -> np.ndarray | Refusal:
        if self._call.exception():
            return Refusal(self._call.code().name, self._call.details())
        return self._call.result()["y"]


class _Streamed:
    def __init__(
        self, channel: grpc.Channel, way: str, model: str, x: np.ndarray, timeout: float
    ) -> None:
        self._protocol = protocol = _STREAMED[way]
        message = protocol.encode(model, {"x": x})
        if protocol is RUN:
            requests = [pb.RunRequest.FromString(message)]
            message = pb.RunStreamRequest(requests=requests).SerializeToString()
        method = channel.stream_stream(f"{protocol.path.rpartition('/')[0]}/{way}")
        self._call = method(iter([message]), timeout)
        self.cancel = self._call.cancel

    def answer(self) -> np.ndarray | Refusal:
        try:
            reply = next(self._call)
        except grpc.RpcError as error:
            return Refusal(error.code().name, error.details())
        if self._protocol is RUN:
            [outcome] = pb.RunStreamResponse.FromString(reply).outcomes
            if outcome.HasField("error"):
                code = next(c for c in grpc.StatusCode if c.value[0] == outcome.error.code)
                return Refusal(code.name, outcome.error.message)
            response = outcome.response
        else:
            outcome = StreamResponse.FromString(reply)
            if outcome.error_message:
                return Refusal(STREAM_ERROR, outcome.error_message)
            response = outcome.infer_response
        return self._protocol.decode(response.SerializeToString())["y"]


class _Rest:
    def __init__(self, address: str, way: str, model: str, x: np.ndarray, timeout: float) -> None:
        self._connection = http.client.HTTPConnection(address, timeout=timeout)
        self.cancel = self._connection.close
        if way == "v1/predict":
            path, body = f"/v1/models/{model}:predict", {"instances": x.tolist()}
        else:
            given = {"name": "x", "datatype": "FP32", "shape": x.shape, "data": x.tolist()}
            path, body = f"/v2/models/{model}/infer", {"inputs": [given]}
        self._connection.request("POST", path, json.dumps(body).encode())

    def answer(self) -> np.ndarray | Refusal:
        with contextlib.closing(self._connection):
            response = self._connection.getresponse()
            body = json.load(response)
        if response.status != 200:
            return Refusal(f"HTTP {response.status}", body["error"])
        if "predictions" in body:
            return np.float32(body["predictions"])
        [output] = body["outputs"]
        return np.float32(output["data"]).reshape(output["shape"])
