"""Each protocol's request as bytes, and one call of it through grpcio or urllib."""

import json
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import grpc
import numpy as np
from tritonclient.grpc import InferResult, service_pb2
from tritonclient.utils import np_to_triton_dtype

from benchmarks.harness import BenchmarkError
from benchmarks.harness.workloads import ROUNDING, Tensors, check
from carpool_protos import foreign
from carpool_protos.tensors import from_tensor, to_tensor
from carpool_protos.v1.inference_pb2 import RunRequest, RunResponse

_TIMEOUT_SECONDS = 120
_CHECKED_CALLS = 4
_DT_FLOAT = 1
_PredictRequest = foreign.message_class("tf_serving", "tensorflow.serving.PredictRequest")
_PredictResponse = foreign.message_class("tf_serving", "tensorflow.serving.PredictResponse")


class Protocol(NamedTuple):
    path: str
    encode: Callable[..., bytes]
    """Takes a model's name and the feeds, and an id where the protocol has one."""
    decode: Callable[[bytes], Tensors]
    is_grpc: bool = True
    authority: Path | None = None
    """For TLS, the certificate that has signed the server's."""

    def body(self, message: bytes) -> bytes:
        return b"\0" + len(message).to_bytes(4, "big") + message if self.is_grpc else message

    def checked_call(
        self, address: str, message: bytes, expected: Tensors, tolerance: float = ROUNDING
    ) -> int:
        """Returns the length of the reply's body."""
        try:
            # Carpool may answer the first few by another path, whose digits can differ.
            for _ in range(_CHECKED_CALLS):
                reply = self._call(address, message)
                check(self.decode(reply), expected, tolerance)
        except (grpc.RpcError, OSError) as error:
            raise BenchmarkError(f"{self.path} failed: {error}") from None
        return len(self.body(reply))

    def _call(self, address: str, message: bytes) -> bytes:
        if self.is_grpc:
            with self._channel(address) as to:
                return to.unary_unary(self.path)(message, timeout=_TIMEOUT_SECONDS)
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{address}{self.path}", message, _TIMEOUT_SECONDS) as response:
            return response.read()

    def _channel(self, address: str) -> grpc.Channel:
        options = [("grpc.max_receive_message_length", -1)]
        if self.authority is None:
            return grpc.insecure_channel(address, options)
        trust = grpc.ssl_channel_credentials(self.authority.read_bytes())
        return grpc.secure_channel(address, trust, options)


def as_json(model: str) -> Protocol:
    """KServe's REST inference, over HTTP/1.1."""
    return Protocol(f"/v2/models/{model}/infer", _encode_json, _decode_json, is_grpc=False)


def _encode_json(model: str, feeds: Tensors) -> bytes:
    inputs = [
        {"name": name, "datatype": np_to_triton_dtype(x.dtype), "shape": x.shape}
        | {"data": x.ravel().tolist()}
        for name, x in feeds.items()
    ]
    return json.dumps({"inputs": inputs}).encode()


def _decode_json(reply: bytes) -> Tensors:
    outputs = json.loads(reply)["outputs"]
    return {y["name"]: np.float32(y["data"]).reshape(y["shape"]) for y in outputs}


def _encode_run(model: str, feeds: Tensors, request_id: str = "") -> bytes:
    tensors = [to_tensor(name, array) for name, array in feeds.items()]
    return RunRequest(model=model, feeds=tensors, id=request_id).SerializeToString()


def _decode_run(reply: bytes) -> Tensors:
    return {tensor.name: from_tensor(tensor) for tensor in RunResponse.FromString(reply).outputs}


def _encode_infer(model: str, feeds: Tensors, request_id: str = "") -> bytes:
    request = service_pb2.ModelInferRequest(model_name=model, id=request_id)
    for name, array in feeds.items():
        request.inputs.add(name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape)
        request.raw_input_contents.append(array.tobytes())
    return request.SerializeToString()


def _decode_infer(reply: bytes) -> Tensors:
    response = service_pb2.ModelInferResponse.FromString(reply)
    return {output.name: InferResult(response).as_numpy(output.name) for output in response.outputs}


def _encode_predict(model: str, feeds: Tensors) -> bytes:
    """For float32 feeds."""
    request = _PredictRequest(model_spec={"name": model})
    for name, array in feeds.items():
        tensor = request.inputs[name]
        tensor.dtype, tensor.tensor_content = _DT_FLOAT, array.tobytes()
        for size in array.shape:
            tensor.tensor_shape.dim.add(size=size)
    return request.SerializeToString()


def _decode_predict(reply: bytes) -> Tensors:
    return {
        name: np.reshape(
            tensor.float_val or np.frombuffer(tensor.tensor_content, np.float32),
            [dim.size for dim in tensor.tensor_shape.dim],
        )
        for name, tensor in _PredictResponse.FromString(reply).outputs.items()
    }


RUN = Protocol("/carpool.v1.Inference/Run", _encode_run, _decode_run)
MODEL_INFER = Protocol("/inference.GRPCInferenceService/ModelInfer", _encode_infer, _decode_infer)
PREDICT = Protocol(
    "/tensorflow.serving.PredictionService/Predict", _encode_predict, _decode_predict
)
