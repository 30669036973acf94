"""`BatchingParameters` as Carpool's settings."""

from pathlib import Path
from typing import Any

from carpool_server.dropin.text_proto import File, read_text_proto
from carpool_server.protocols.tf_serving.messages import BatchingParameters
from carpool_server.settings import Layer, ModelSettings, SettingsError
from carpool_server.settings.layers import combine

PER_VERSION_FILE = "batching_params.pbtxt"
_MOST_ROWS = 2**31 - 1
# Without batching TF Serving has no queue that can fill, so only the limit on bytes is kept.
UNBATCHED = {"mode": "off", "max_queued_rows": _MOST_ROWS}

# For each parameter, TF Serving's default and the least that it takes.
_NUMBERS = {
    "max_batch_size": (1000, 1),
    "max_execution_batch_size": (0, 1),
    "batch_timeout_micros": (0, 0),
    "max_enqueued_batches": (10, 0),
    "num_batch_threads": (0, 1),
}


def read_batching(file: File | None) -> tuple[dict[str, Any], int]:
    """The `[batching]` table, and the number of threads, which is 0 if it is not given."""
    given = read_text_proto(file, BatchingParameters) if file else BatchingParameters()
    numbers = {name: _number(file, given, name) for name in _NUMBERS}
    largest = per_run = numbers["max_batch_size"]
    if given.enable_large_batch_splitting.value:
        per_run = numbers["max_execution_batch_size"] or largest
    if per_run > largest:
        raise SettingsError(f"{file}: max_execution_batch_size is larger than max_batch_size")
    sizes = list(given.allowed_batch_sizes)
    if sizes and sizes[-1] not in (largest, per_run):
        raise SettingsError(
            f"{file}: the last of allowed_batch_sizes must equal max_batch_size, {largest}"
        )
    if sizes and sizes[-1] > per_run:
        sizes = [*(size for size in sizes if size < per_run), per_run]
    table = {
        "mode": "prefer_batch",
        "max_batch_size": per_run,
        "allowed_batch_sizes": sizes,
        "batch_timeout_ms": numbers["batch_timeout_micros"] / 1000,
        "pad_all": given.pad_variable_length_inputs,
        "max_queued_rows": min(_MOST_ROWS, per_run * (numbers["max_enqueued_batches"] or 1)),
    }
    Layer(str(file), {"batching": table}).check(ModelSettings)
    return table, numbers["num_batch_threads"]


def with_version_file(settings: ModelSettings, folder: Path) -> ModelSettings:
    """Applies the parameters in a version's own folder, if it has any."""
    if not (file := folder / PER_VERSION_FILE).exists():
        return settings
    table, _ = read_batching(file)
    return combine([settings, ModelSettings.model_validate({"batching": table})])


def _number(file: File | None, given: Any, name: str) -> int:
    default, least = _NUMBERS[name]
    if not given.HasField(name):
        return default
    if (value := int(getattr(given, name).value)) < least:
        raise SettingsError(f"{file}: {name} must be at least {least}, and is {value}")
    return value
