"""Turns a Triton `config.pbtxt` into a layer of settings. Each function gives one table."""

import logging
from collections import Counter
from pathlib import Path
from typing import Any

from carpool_server.dropin.triton.ensemble import as_pipeline
from carpool_server.dropin.triton.python import as_json, implies_python
from carpool_server.dropin.triton.sequences import with_sequences
from carpool_server.dropin.triton.support import BACKENDS, THREAD_PARAMETERS, ignored, refusals
from carpool_server.dropin.triton.text import NOT_GIVEN, parse_config
from carpool_server.settings import Layer, SettingsError
from carpool_server.settings.fields import MAX_COUNT
from carpool_server.settings.reading import read_text

logger = logging.getLogger(__name__)

_Table = dict[str, Any]


def translate_config(path: Path, model_name: str) -> Layer:
    """Logs a warning for each field that it ignores.

    Raises `SettingsError` for a file that is faulty, or that asks for what Carpool cannot do.
    """
    config = parse_config(path)
    if implies_python(config, path.parent):
        config.backend = "python"
    if refusal := next(refusals(config), None):
        raise SettingsError(f"{path}: model {model_name!r} cannot be served: {refusal}")
    try:
        values = _settings(config, path.parent)
        if config.backend.lower() == "python":
            values["triton"] = values.get("triton", {}) | {"config": as_json(config, model_name)}
    except ValueError as error:
        raise SettingsError(f"{path}: {error}") from None
    unused = dict(ignored(config))
    if config.name not in ("", model_name):
        unused["name"] = f"the model is served as {model_name!r}"
    if len(set(_instances_by_device(config).values())) > 1:
        unused["instance_group.count"] = "every device gets the largest count"
    for field, reason in unused.items():
        logger.warning("%s: %.200a is ignored: %s", path, field, reason)
    return Layer(path, values)


def _settings(config: Any, folder: Path) -> _Table:
    if NOT_GIVEN < config.max_batch_size < 0:
        raise ValueError(f"max_batch_size is {config.max_batch_size}; it must be at least 0")
    if _is_complete(config) and config.max_batch_size == NOT_GIVEN:
        config.max_batch_size = 0
    tables = {
        "batching": _batching(config),
        "execution": _execution(config),
        "inputs": _tensors(config, "input"),
        "outputs": _tensors(config, "output"),
        "class_names": _class_names(config, folder),
        "triton": _reported(config),
        "versions": _versions(config.version_policy),
        "warmup": _warmup(config),
    }
    if config.HasField("sequence_batching"):
        tables = with_sequences(config, tables, _dtype)
    if config.HasField("ensemble_scheduling"):
        tables = as_pipeline(config, tables)
    return {key: table for key, table in tables.items() if table}


def _is_complete(config: Any) -> bool:
    """If it is not, Triton works the rest out from the model, and merges requests if it can."""
    return bool(config.input and config.output)


def _batching(config: Any) -> _Table:
    most, dynamic = config.max_batch_size, config.dynamic_batching
    table: _Table = {"max_batch_size": most} if most > 0 else {}
    if most > 0 and config.HasField("dynamic_batching"):
        table["mode"] = "prefer_batch"
    elif most == 0 or _is_complete(config):
        table["mode"] = "off"
    if delay := dynamic.max_queue_delay_microseconds:
        table["batch_timeout_ms"] = delay / 1000
    policy = dynamic.default_queue_policy
    if policy.default_timeout_microseconds and policy.timeout_action == policy.REJECT:
        table["queue_timeout_ms"] = policy.default_timeout_microseconds / 1000
    if requests := policy.max_queue_size:
        # Triton counts requests, on each level. This refuses none that it would have taken.
        rows = requests * max(most, 1) * max(dynamic.priority_levels, 1)
        table["max_queued_rows"] = min(rows, MAX_COUNT)
    return table


def _tensors(config: Any, side: str) -> _Table:
    tables: _Table = {}
    for tensor in getattr(config, side):
        if not tensor.name or tensor.name in tables:
            raise ValueError(f"each {side} needs a name of its own, got {tensor.name!r}")
        table = tables[tensor.name] = {}
        if tensor.data_type:
            table["dtype"] = _dtype(tensor)
        if tensor.HasField("reshape"):
            table["reshape"] = _with_rows(config, tensor.reshape.shape)
        # Without a max_batch_size, only the model can say whether `dims` leave out the rows.
        if "reshape" in table or (tensor.dims and config.max_batch_size != NOT_GIVEN):
            table["shape"] = _with_rows(config, tensor.dims)
        if side == "input" and tensor.optional:
            table["optional"] = True
    return tables


def _dtype(tensor: Any) -> str:
    name = _enum_name(tensor, "data_type").removeprefix("TYPE_").lower()
    return name.replace("fp", "float").replace("bf", "bfloat")


def _enum_name(message: Any, field: str) -> str:
    number = getattr(message, field)
    value = message.DESCRIPTOR.fields_by_name[field].enum_type.values_by_number.get(number)
    if value is None:
        raise ValueError(f"there is no {field} {number}")
    return str(value.name)


def _with_rows(config: Any, dims: Any) -> list[int]:
    return [-1, *dims] if config.max_batch_size > 0 else list(dims)


def _reported(config: Any) -> _Table:
    """What changes nothing here, but is read back by clients."""
    table: _Table = {
        "formats": {
            tensor.name: _enum_name(tensor, "format").removeprefix("FORMAT_")
            for tensor in config.input
            if tensor.format
        },
        "label_filenames": {t.name: t.label_filename for t in config.output if t.label_filename},
        "parameters": {key: value.string_value for key, value in sorted(config.parameters.items())},
    }
    table = {key: value for key, value in table.items() if value}
    return table | ({"batch_dimension": False} if config.max_batch_size == 0 else {})


def _class_names(config: Any, folder: Path) -> _Table:
    return {
        output.name: _lines(read_text(folder / output.label_filename))
        for output in config.output
        if output.label_filename
    }


def _lines(text: str) -> list[str]:
    """Unlike `splitlines`, it leaves a name with U+2028 or a form feed in one piece."""
    return [line.strip() for line in text.removesuffix("\n").split("\n")]


def _execution(config: Any) -> _Table:
    parameters = {key: value.string_value for key, value in config.parameters.items()}
    by_device = _instances_by_device(config)
    table = {
        "device": [device for device in by_device if device],
        "instances": max(by_device.values(), default=0),
        "intra_op_threads": max(_thread_count(parameters, key) for key in THREAD_PARAMETERS),
        "tags": parameters.get("TF_GRAPH_TAG"),
        "signature": parameters.get("TF_SIGNATURE_DEF"),
        "file": config.default_model_filename,
        "backend": BACKENDS[config.backend.lower()] or BACKENDS[config.platform.lower()],
        "declared_outputs_only": _is_complete(config),
    }
    return {key: value for key, value in table.items() if value}


def _instances_by_device(config: Any) -> Counter[str]:
    """A group that leaves the device to the server is under `""`, and one with no count has 0."""
    counts: Counter[str] = Counter()
    for group in config.instance_group:
        if group.passive:  # Triton sends it no requests.
            continue
        kind = _enum_name(group, "kind")
        gpus = [f"cuda:{index}" for index in group.gpus]
        if kind == "KIND_CPU":
            devices = ["cpu"]
        else:
            devices = gpus or ["cuda:0" if kind == "KIND_GPU" else ""]
        for device in devices:
            counts[device] += group.count
    return counts


def _thread_count(parameters: dict[str, str], key: str) -> int:
    """0 leaves it to the server."""
    text = parameters.get(key, "0").strip()
    if not (text.isascii() and text.isdigit() and len(text) < 10):
        raise ValueError(f"parameter {key} is {text!r:.80}, expected a number of threads")
    return int(text)


def _versions(policy: Any) -> _Table:
    match policy.WhichOneof("policy_choice"):
        case "latest":
            return {"latest": policy.latest.num_versions or 1}
        case "all":
            return {"all": True}
        case "specific":
            return {"specific": list(policy.specific.versions)}
    return {}


def _warmup(config: Any) -> _Table:
    requests = [
        {
            "count": sample.count or 1,
            **({"rows": sample.batch_size} if config.max_batch_size else {}),
            "inputs": {name: _warmup_input(given) for name, given in sorted(sample.inputs.items())},
        }
        for sample in config.model_warmup
        if sample.batch_size  # Triton skips a sample of no rows.
    ]
    return {"requests": requests} if requests else {}


def _warmup_input(given: Any) -> _Table:
    shape = list(given.dims)
    if given.input_data_file:
        return {"shape": shape, "file": f"warmup/{given.input_data_file}"}
    return {"shape": shape, "data": "random" if given.random_data else "zeros"}
