"""Which of ONNX Runtime's execution providers run a model, and with what options."""

from typing import Any

import onnxruntime

from carpool_server.backends.options import LoadError, LoadOptions

CPU, CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_ON_A_CUDA_DEVICE = (CUDA, "TensorrtExecutionProvider", "NvTensorRTRTXExecutionProvider")
# The default, EXHAUSTIVE, plans each convolution anew at every change of shape, and so of batch
# size: https://github.com/microsoft/onnxruntime/issues/709. HEURISTIC is cuDNN's quick mode:
# https://github.com/microsoft/onnxruntime/issues/22705.
_CUDA_DEFAULTS = {"cudnn_conv_algo_search": "HEURISTIC"}


def chosen_providers(options: LoadOptions) -> dict[str, dict[str, Any]]:
    """In order of preference: those that the settings name, then the device's, then the CPU's."""
    available, index = onnxruntime.get_available_providers(), options.cuda_index()
    if index is not None and CUDA not in available:
        raise options.missing_device(
            "this ONNX Runtime has no CUDA provider; install onnxruntime-gpu in its place"
        )
    chosen = {_full_name(name, available): dict(given) for name, given in options.providers.items()}
    if index is not None:
        onnxruntime.preload_dlls()
        chosen[CUDA] = _CUDA_DEFAULTS | chosen.get(CUDA, {})
    for name in chosen.keys() & _ON_A_CUDA_DEVICE:
        if index is None:
            raise LoadError(f'the provider {_short(name)} needs device = "cuda" under [execution]')
        chosen[name]["device_id"] = index
    chosen[CPU] = chosen.pop(CPU, {})  # It takes every node, so none after it would get one.
    return chosen


def check_started(runtime: Any, chosen: dict[str, Any], options: LoadOptions) -> None:
    """ONNX Runtime goes on without a provider whose libraries it cannot load."""
    for name in chosen:
        if name not in runtime.get_providers():
            reason = f"ONNX Runtime could not start {_short(name)}; its log says why"
            raise options.missing_device(reason) if name == CUDA else LoadError(reason)


def _full_name(name: str, available: list[str]) -> str:
    for full in available:
        if name.lower() in (full.lower(), _short(full).lower()):
            return full
    raise LoadError(
        f"execution.providers: this ONNX Runtime has no provider {name!r}, only "
        f"{', '.join(map(_short, available))}; install a build that has it in its place, such as "
        "onnxruntime-gpu for TensorRT or onnxruntime-openvino"
    )


def _short(name: str) -> str:
    return name.removesuffix("ExecutionProvider")
