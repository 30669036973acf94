"""ONNX models, on ONNX Runtime."""

import ctypes
import re
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument

from carpool_batching import (
    DEFAULT_OPTIONS,
    InvalidInput,
    RunOptions,
    Session,
    SessionClosed,
    SessionSpec,
    Tensors,
    TensorSpec,
)
from carpool_batching.core.dtypes import NUMPY_DTYPES, Array
from carpool_batching.core.session import refuse_targets
from carpool_server.backends.onnx.file import OnnxFile, read_onnx_file
from carpool_server.backends.onnx.indices import check_indices
from carpool_server.backends.onnx.providers import check_started, chosen_providers
from carpool_server.backends.options import DEFAULT_SIGNATURE, LoadError, LoadOptions

# ONNX Runtime starts a pool for each session that may use more than one thread.
CHEAP_MODEL_BYTES = 1 << 20

# ONNX Runtime copies a tensor through a protobuf message, which can be no larger.
_MOST_COPIED_BYTES = 2**31 - 2**20
_DTYPE_NAMES = {"float": "float32", "double": "float64"}
_BFLOAT16, _ONNX_BFLOAT16 = NUMPY_DTYPES["bfloat16"], 16
_LOG_FATAL_ONLY = 4


class OnnxSession(Session):
    shares_memory = False

    def __init__(self, runtime: Any, spec: SessionSpec, table_sizes: Mapping[str, int]) -> None:
        self.spec = spec
        self._table_sizes = table_sizes
        self._runtime = runtime
        self._all_outputs = tuple(spec.outputs)
        # ONNX Runtime converts only numpy's own dtypes, so bfloat16 travels as raw memory.
        self._takes_bfloat16 = _has_dtype(spec.inputs, "bfloat16")
        self._gives_bfloat16 = _has_dtype(spec.outputs, "bfloat16")

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        refuse_targets(targets)
        if (runtime := self._runtime) is None:
            raise SessionClosed
        names = fetches or self._all_outputs
        # Kernels read feeds where they lie, and may assume that elements are aligned.
        aligned = {name: x if x.flags.aligned else x.copy() for name, x in feeds.items()}
        if self._table_sizes:
            check_indices(aligned, self._table_sizes)
        try:
            if self._gives_bfloat16:
                values = {name: _to_value(x) for name, x in aligned.items()}
                outputs = list(map(_from_value, runtime.run_with_ort_values(names, values)))
            elif self._takes_bfloat16:
                values = {
                    n: _to_value(x) if x.dtype == _BFLOAT16 else x for n, x in aligned.items()
                }
                outputs = runtime.run(names, values)
            else:
                outputs = runtime.run(names, aligned)
        except InvalidArgument as error:
            raise InvalidInput(_without_prefix(error)) from None
        return dict(zip(names, outputs, strict=True))

    def close(self) -> None:
        self._runtime = None


def load(
    path: Path, options: LoadOptions, unfused: Sequence[str] = (), is_ours: bool = False
) -> dict[str, Session]:
    """A file that `is_ours` is never written again, so its weights may be mapped."""
    providers = chosen_providers(options)
    file = read_onnx_file(path, with_table_sizes=len(providers) > 1)
    # The options only point at these, so they must stay alive until the session has copied them.
    weights = {
        name: _read_weights(path.parent, name) for name in file.external_files if not is_ours
    }
    settings = _session_options(path, weights, options, is_ours)
    # Only where it must, since borrowed weights stay beside the copies that kernels repack.
    if borrows := file.largest_tensor_bytes > _MOST_COPIED_BYTES:
        settings.add_session_config_entry(
            "session.use_external_initializer_file_buffers_directly", "1"
        )
    runtime = onnxruntime.InferenceSession(
        file.rewritten or path,
        settings,
        list(providers.items()),
        enable_fallback=0,
        disabled_optimizers=list(unfused),
    )
    if borrows:
        runtime.borrowed_weights = weights  # A run may hold the runtime after `close`.
    check_started(runtime, providers, options)
    spec = SessionSpec(
        {arg.name: _tensor_spec(arg, file) for arg in runtime.get_inputs()}
        | {
            arg.name: _tensor_spec(arg, file, optional=True)
            for arg in runtime.get_overridable_initializers()
        },
        {arg.name: _tensor_spec(arg, file) for arg in runtime.get_outputs()},
    )
    if _has_dtype(spec.inputs, "string") and _has_dtype(spec.outputs, "bfloat16"):
        raise LoadError(
            "ONNX Runtime cannot take strings and give bfloat16 in one call; "
            "cast the outputs to float32"
        )
    return {DEFAULT_SIGNATURE: OnnxSession(runtime, spec, file.table_sizes)}


def load_transformer(path: Path, options: LoadOptions, is_ours: bool = False) -> Session:
    """On a CPU, the fused SkipLayerNormalization takes three times as long as its parts."""
    unfused = ["SkipLayerNormFusion"] if options.device == "cpu" else []
    return load(path, options, unfused, is_ours)[DEFAULT_SIGNATURE]


def _read_weights(folder: Path, name: str) -> Array:
    """Left to itself, ONNX Runtime maps the file, so a copy over it would change a live model."""
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise LoadError(f"the model's external data {name!r} is outside its folder")
    try:
        return np.fromfile(folder / name, np.uint8)
    except FileNotFoundError:
        raise LoadError(f"the model's external data {name!r} is missing from {folder}") from None


def _session_options(
    path: Path, weights: Mapping[str, Array], options: LoadOptions, is_ours: bool
) -> Any:
    sizes = [len(data) for data in weights.values()]
    cheap = not is_ours and path.stat().st_size + sum(sizes) < CHEAP_MODEL_BYTES
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1 if cheap else options.intra_op_threads
    settings.add_session_config_entry("session.intra_op.allow_spinning", "0")
    settings.enable_cpu_mem_arena = options.memory_arena
    # Errors are raised as well as logged, and a caller's bad input should not fill the log.
    settings.log_severity_level = _LOG_FATAL_ONLY
    if weights:
        # A model that is given as bytes has no folder of its own, for the data of its constants.
        settings.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", str(path.parent)
        )
        settings.add_external_initializers_from_files_in_memory(
            list(weights), list(weights.values()), sizes
        )
    for name in options.imports:
        if library_path := getattr(sys.modules[name], "get_library_path", None):
            settings.register_custom_ops_library(str(library_path()))
    return settings


def _tensor_spec(arg: Any, file: OnnxFile, *, optional: bool = False) -> TensorSpec:
    if arg.name in file.class_counts:
        return TensorSpec("float32", (None, file.class_counts[arg.name]))
    match = re.fullmatch(r"(optional\()?tensor\((\w+)\)\)?", arg.type)
    dtype = match and _DTYPE_NAMES.get(match[2], match[2])
    if not match or dtype not in NUMPY_DTYPES:
        raise LoadError(
            f"{arg.name!r} has type {arg.type}; inputs and outputs must be tensors of bool, "
            "strings, integers of 8 bits or more, or floats of 16 bits or more"
        )
    shape = arg.shape if arg.shape or arg.name in file.ranked else None
    return TensorSpec(dtype, shape, optional=optional or bool(match[1]))


def _has_dtype(tensors: Mapping[str, TensorSpec], dtype: str) -> bool:
    return any(tensor.dtype == dtype for tensor in tensors.values())


def _to_value(array: Array) -> Any:
    array = np.asarray(array, order="C")
    if array.dtype == _BFLOAT16:
        return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, _ONNX_BFLOAT16)
    return onnxruntime.OrtValue.ortvalue_from_numpy(array)


def _from_value(value: Any) -> Array:
    if value.element_type() != _ONNX_BFLOAT16:
        return np.array(value.numpy())
    array = np.empty(value.shape(), _BFLOAT16)
    ctypes.memmove(array.ctypes.data, value.data_ptr(), array.nbytes)
    return array


def _without_prefix(error: Exception) -> str:
    return str(error).split("INVALID_ARGUMENT : ", 1)[-1]
