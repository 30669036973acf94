"""Which fields of a `config.pbtxt` refuse the model, and which are ignored with a warning."""

from collections.abc import Iterator
from typing import Any

from carpool_server.dropin.triton.text import set_fields
from carpool_server.models.discovery.formats import backend_of

BACKENDS = {
    **dict.fromkeys(("onnxruntime", "onnxruntime_onnx"), "onnx"),
    **dict.fromkeys(("pytorch", "pytorch_libtorch"), "pytorch"),
    **dict.fromkeys(("tensorflow", "tensorflow_savedmodel"), "tensorflow"),
    "python": "python",
    **dict.fromkeys(("", "ensemble"), ""),
}
"""Carpool's backend for each `backend` or `platform`, in lower case."""
_EXPORT_IT = (
    "Carpool runs the backends onnxruntime, pytorch, tensorflow and python; export any other "
    "model to ONNX"
)
# A word in a name that Triton does not have, and the backend that its author had in mind.
_MEANT = {"onnx": "onnxruntime", "torch": "pytorch", "saved": "tensorflow"}
_RAGGED = "ragged batches are not supported; see [batching.pad]"
_TENSORRT = "it is for TensorRT, which is not supported"

# Each of these changes what the model is fed, or what it answers.
_REFUSED = {
    "model_transaction_policy.decoupled": "only a Python model can be decoupled",
    "parameters.EXECUTION_ENV_PATH": "install the model's packages beside Carpool instead",
    "sequence_batching.iterative_sequence": "iterative sequences are not supported",
    "input.allow_ragged_batch": _RAGGED,
    "batch_input": _RAGGED,
    "batch_output": _RAGGED,
    "input.is_shape_tensor": _TENSORRT,
    "output.is_shape_tensor": _TENSORRT,
    "input.is_non_linear_format_io": _TENSORRT,
    "output.is_non_linear_format_io": _TENSORRT,
    "model_operations": "list a module that registers the operators in execution.imports instead",
    "model_repository_agents": "repository agents, which check or change files, are not supported",
    "parameters.TF_INIT_OPS_FILE": "only the SavedModel's own init op is run",
}
# Such a model gets each request by itself, so the ragged ones only wait in other queues.
_FINE_IN_PYTHON = ("model_transaction_policy.decoupled", "input.allow_ragged_batch")

_QUEUE = "dynamic_batching.default_queue_policy"
_IGNORED = {
    "dynamic_batching.preferred_batch_size": "batches take any size up to max_batch_size",
    "sequence_batching.oldest.preferred_batch_size": "batches take any size up to max_batch_size",
    "sequence_batching.direct.minimum_slot_utilization": "a batch has only the steps that wait",
    "dynamic_batching.preserve_ordering": "a stream always replies in order",
    "dynamic_batching.default_priority_level": "a request without a priority has level 2",
    "dynamic_batching.priority_queue_policy": "all priorities share one queue",
    f"{_QUEUE}.timeout_action": "a request keeps its place, however long it has waited",
    "ensemble_scheduling.max_inflight_requests": "it limits decoupled steps, and there are none",
    "optimization.execution_accelerators": "name them under [execution.providers] in carpool.toml",
    "response_cache": "responses are not cached",
    **dict.fromkeys(
        (
            *("optimization.graph", "optimization.priority", "optimization.cuda"),
            "optimization.eager_batching",
            *("optimization.input_pinned_memory", "optimization.output_pinned_memory"),
            *("optimization.gather_kernel_buffer_threshold", "instance_group.rate_limiter"),
            *("instance_group.profile", "instance_group.secondary_devices"),
            *("instance_group.host_policy", "cc_model_filenames", "metric_tags", "model_metrics"),
        ),
        "Carpool has no such setting",
    ),
}

THREAD_PARAMETERS = ("intra_op_thread_count", "INTRA_OP_THREAD_COUNT", "TF_NUM_INTRA_THREADS")
_PARAMETERS = {*THREAD_PARAMETERS, "TF_GRAPH_TAG", "TF_SIGNATURE_DEF"}


def refusals(config: Any) -> Iterator[str]:
    """Yields each field that Carpool cannot honour and must not ignore, with the reason."""
    for field in ("backend", "platform"):
        if (name := getattr(config, field)).lower() not in BACKENDS:
            yield f"{field} {name!r:.80}: {_remedy(name.lower())}"
    backends = {BACKENDS.get(name.lower()) for name in (config.backend, config.platform)} - {""}
    if len(backends) > 1:
        yield f"backend {config.backend!r:.80} and platform {config.platform!r:.80} disagree"
    if backends and backend_of(config.default_model_filename) not in (None, *backends):
        yield f"default_model_filename {config.default_model_filename!r:.80} is not for its backend"
    if config.runtime.endswith(".py"):
        yield f"runtime {config.runtime!r:.80}: a backend written in Python is not supported"
    for field, reason in _among(config, _REFUSED):
        if not (backends == {"python"} and field in _FINE_IN_PYTHON):
            yield f"{field}: {reason}"


def _remedy(backend: str) -> str:
    for word, meant in _MEANT.items():
        if word in backend:
            return f'write backend: "{meant}"'
    return _EXPORT_IT


def ignored(config: Any) -> Iterator[tuple[str, str]]:
    """Yields each field that has no effect, once, with the reason."""
    unknown = {f"parameters.{key}" for key in config.parameters if key not in _PARAMETERS}
    if config.backend.lower() == "python":  # The model reads them.
        unknown.clear()
    return _among(config, _IGNORED | dict.fromkeys(sorted(unknown), "Carpool has no such setting"))


def _among(config: Any, reasons: dict[str, str]) -> Iterator[tuple[str, str]]:
    given: set[str] = set()
    for path in set_fields(config):
        parts = path.split(".")
        given.update((".".join(parts[:depth]) for depth in (1, 2, 3)), [path])
    return ((field, reason) for field, reason in reasons.items() if field in given)
