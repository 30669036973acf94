"""Metadata and Triton's model configuration, worked out from what is served.

Each answer is plain data, which is the REST reply as it is and the fields of the gRPC one.
"""

from collections.abc import Mapping
from importlib.metadata import version as version_of
from typing import Any

from carpool_batching import TensorSpec
from carpool_server.protocols.kserve.inference import Target
from carpool_server.protocols.kserve.tensors import datatype_of
from carpool_server.serving.registry import Registry
from carpool_server.serving.served import ServedVersion
from carpool_server.settings import ModelSettings, OutputSettings
from carpool_server.settings.sequence import SequenceSettings

_EXTENSIONS = (
    *("binary_tensor_data", "classification", "model_configuration", "model_repository"),
    *("generate", "schedule_policy", "sequence", "sequence(string_id)", "statistics"),
)
# Triton's platform and backend for ours. Any other goes by its own name.
_RUNTIMES = {
    "onnx": ("onnxruntime_onnx", "onnxruntime"),
    "tensorflow": ("tensorflow_savedmodel", "tensorflow"),
    "pytorch": ("pytorch_libtorch", "pytorch"),
}


def server_metadata() -> dict[str, Any]:
    return {"name": "carpool", "version": version_of("carpool-serving"), "extensions": _EXTENSIONS}


def model_metadata(registry: Registry, to: Target, signature: str = "") -> dict[str, Any]:
    version = registry.resolve(*to)
    spec = version.signature(signature).spec
    numbers = registry.entry(to.model).versions if to == Target(to.model) else [version.number]
    return {
        "name": version.name,
        "versions": [str(number) for number in sorted(numbers)],
        "platform": _runtime(version)[0],
        "inputs": _tensor_metadata(spec.inputs),
        "outputs": _tensor_metadata(spec.outputs),
    }


def model_config(registry: Registry, to: Target, signature: str = "") -> dict[str, Any]:
    version = registry.resolve(*to)
    served, settings = version.signature(signature), version.settings
    # Clients cannot make an input whose `dims` are empty, so one of rows alone is given whole.
    ranks = [len(_shape(spec)) for spec in served.spec.inputs.values()]
    batched = has_batch_dimension(version, signature) and min(ranks, default=0) > 1
    platform, backend = _runtime(version)
    most_rows = served.spec.listed_rows or settings.batching.max_batch_size
    config = {
        "name": version.name,
        "platform": platform,
        "backend": backend,
        "version_policy": _version_policy(settings),
        "max_batch_size": min(most_rows, 2**31 - 1) if batched else 0,
        "input": [
            {
                **_tensor_config(name, spec, settings.inputs.get(name), batched),
                "format": f"FORMAT_{settings.triton.formats.get(name, 'NONE')}",
                "optional": spec.optional,
            }
            for name, spec in served.spec.inputs.items()
        ],
        "output": [
            {
                **_tensor_config(name, spec, settings.outputs.get(name), batched),
                "label_filename": settings.triton.label_filenames.get(name, ""),
            }
            for name, spec in served.spec.outputs.items()
        ],
        "parameters": {k: {"string_value": v} for k, v in settings.triton.parameters.items()},
        "instance_group": _instance_groups(version),
        "model_transaction_policy": {"decoupled": served.spec.streams},
    }
    if served.has_sequences:
        idle = round((settings.sequence or SequenceSettings()).idle_timeout_s * 1e6)
        config["sequence_batching"] = {"max_sequence_idle_microseconds": idle}
    elif served.mode == "batch":
        config["dynamic_batching"] = {
            "preferred_batch_size": settings.batching.allowed_batch_sizes,
            "max_queue_delay_microseconds": round((settings.batching.batch_timeout_ms or 0) * 1000),
        }
    return config


def has_batch_dimension(version: ServedVersion, signature: str = "") -> bool:
    """Whether every tensor starts with rows, as in a Triton model with a `max_batch_size`."""
    spec = version.signature(signature).spec
    return version.settings.triton.batch_dimension and all(
        tensor.has_rows or tensor.shape is None
        for tensor in (*spec.inputs.values(), *spec.outputs.values())
    )


def _runtime(version: ServedVersion) -> tuple[str, str]:
    return _RUNTIMES.get(version.backend, (version.backend, version.backend))


def _shape(spec: TensorSpec) -> list[int]:
    """The protocol has no way to say that any rank will do."""
    return [-1] if spec.shape is None else [-1 if size is None else size for size in spec.shape]


def _tensor_metadata(specs: Mapping[str, TensorSpec]) -> list[dict[str, Any]]:
    return [
        {"name": name, "datatype": datatype_of(name, spec.dtype), "shape": _shape(spec)}
        for name, spec in specs.items()
    ]


def _tensor_config(
    name: str, spec: TensorSpec, given: OutputSettings | None, batched: bool
) -> dict[str, Any]:
    data_type = "TYPE_" + datatype_of(name, spec.dtype).replace("BYTES", "STRING")
    config = {"name": name, "data_type": data_type, "dims": _shape(spec)[batched:]}
    if given is None or given.reshape is None:
        return config
    return {**config, "reshape": {"shape": given.reshape[batched:]}}


def _version_policy(settings: ModelSettings) -> dict[str, Any]:
    if settings.versions.specific:
        return {"specific": {"versions": settings.versions.specific}}
    return (
        {"all": {}}
        if settings.versions.all
        else {"latest": {"num_versions": settings.versions.latest}}
    )


def _instance_groups(version: ServedVersion) -> list[dict[str, Any]]:
    devices = version.settings.execution.devices
    if version.instances < len(devices):
        devices = devices[:1]  # It has one copy, however many devices its settings name.
    return [_instance_group(device, version.instances // len(devices)) for device in devices]


def _instance_group(device: str, count: int) -> dict[str, Any]:
    gpus = [] if device == "cpu" else [int(device.partition(":")[2] or 0)]
    return {"kind": "KIND_GPU" if gpus else "KIND_CPU", "count": count, "gpus": gpus}
