"""What such a model gets for `import triton_python_backend_utils`."""

import logging
from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np

from carpool_batching.core.dtypes import NUMPY_DTYPES, Array
from carpool_server.backends.python.triton.config import DTYPES, ModelConfig, is_decoupled
from carpool_server.backends.python.triton.link import Link
from carpool_server.backends.python.triton.metrics import Metric, MetricFamily
from carpool_server.backends.python.triton.requests import InferenceRequest, PreferredMemory
from carpool_server.backends.python.triton.values import (
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
    arrays_of,
    unsupported,
)
from carpool_server.common.raw_strings import pack_strings, unpack_strings

__all__ = [
    "InferenceRequest",
    "InferenceResponse",
    "Metric",
    "MetricFamily",
    "ModelConfig",
    "PreferredMemory",
    "Tensor",
    "TritonError",
    "TritonModelException",
]

TRITONSERVER_REQUEST_FLAG_SEQUENCE_START, TRITONSERVER_REQUEST_FLAG_SEQUENCE_END = 1, 2
TRITONSERVER_RESPONSE_COMPLETE_FINAL = 1
TRITONSERVER_REQUEST_RELEASE_ALL, TRITONSERVER_REQUEST_RELEASE_RESCHEDULE = 1, 2
TRITONSERVER_MEMORY_GPU, TRITONSERVER_MEMORY_CPU = 0, 1
TRITON_STRING_TO_NUMPY = {name: NUMPY_DTYPES[dtype].type for name, dtype in DTYPES.items()}
_BY_NUMBER = dict(enumerate(TRITON_STRING_TO_NUMPY.values(), 1))

model_dir = ""
using_decoupled_model_transaction_policy = is_decoupled


class Logger:
    INFO, WARNING, ERROR, VERBOSE = logging.INFO, logging.WARNING, logging.ERROR, logging.DEBUG

    @staticmethod
    def log(message: str, level: int = INFO) -> None:
        Link.current.send(["log", level, str(message)])

    @staticmethod
    def log_info(message: str) -> None:
        Logger.log(message, Logger.INFO)

    @staticmethod
    def log_warn(message: str) -> None:
        Logger.log(message, Logger.WARNING)

    @staticmethod
    def log_error(message: str) -> None:
        Logger.log(message, Logger.ERROR)

    @staticmethod
    def log_verbose(message: str) -> None:
        Logger.log(message, Logger.VERBOSE)


def get_model_dir() -> str:
    return model_dir


def get_input_tensor_by_name(inference_request: InferenceRequest, name: str) -> Tensor | None:
    for tensor in inference_request.inputs():
        if tensor.name() == name:
            return tensor
    return None


def get_output_tensor_by_name(inference_response: InferenceResponse, name: str) -> Tensor | None:
    return next((x for x in inference_response.output_tensors() if x.name() == name), None)


def get_input_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((x for x in model_config.get("input", ()) if x["name"] == name), None)


def get_output_config_by_name(model_config: Mapping[str, Any], name: str) -> Any:
    return next((x for x in model_config.get("output", ()) if x["name"] == name), None)


def triton_string_to_numpy(triton_type_string: str) -> type:
    return TRITON_STRING_TO_NUMPY[triton_type_string]


def triton_to_numpy_type(data_type: int) -> type | None:
    return _BY_NUMBER.get(data_type)


def numpy_to_triton_type(data_type: Any) -> int | None:
    kind = np.object_ if np.dtype(data_type).kind == "S" else np.dtype(data_type).type
    return next((number for number, each in _BY_NUMBER.items() if each is kind), None)


def serialize_byte_tensor(input_tensor: Array) -> bytes:
    return pack_strings(arrays_of([Tensor("x", input_tensor)])["x"].ravel().tolist())


def deserialize_bytes_tensor(encoded_tensor: bytes) -> Array:
    return np.array(unpack_strings(bytes(encoded_tensor))[0], object)


def is_model_ready(model_name: str, model_version: str = "") -> bool:
    request = {"model": model_name, "version": int(model_version or -1), "entry": None}
    answer, _ = next(Link.current.call(request, {}))
    return answer is None


class _Missing(TritonModelException, AttributeError):
    """So that `hasattr` can be used to ask."""


def __getattr__(name: str) -> NoReturn:
    raise _Missing(str(unsupported(f"triton_python_backend_utils.{name}")))
