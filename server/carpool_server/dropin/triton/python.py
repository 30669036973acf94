"""What a model of Triton's Python backend is told of its `config.pbtxt`."""

import json
from pathlib import Path
from typing import Any

from google.protobuf.descriptor import FieldDescriptor

from carpool_server.backends.backend import is_for_triton


def implies_python(config: Any, folder: Path) -> bool:
    """Triton finds the backend from the file's name, where none is named."""
    is_named = config.backend or config.platform or config.HasField("ensemble_scheduling")
    return not is_named and any(map(is_for_triton, folder.glob("*/model.py")))


def as_json(config: Any, model_name: str) -> str:
    """With the defaults that Triton fills in. Unlike protobuf's JSON, int64 stays a number."""
    plain: dict[str, Any] = _plain(config) | {
        "name": model_name,
        "max_batch_size": max(0, config.max_batch_size),
    }
    plain["default_model_filename"] = config.default_model_filename or "model.py"
    plain.setdefault("version_policy", {"latest": {"num_versions": 1}})
    for number, group in enumerate(plain["instance_group"]):
        group |= {"name": group["name"] or f"{model_name}_{number}", "count": group["count"] or 1}
        if group["kind"] == "KIND_AUTO":
            group["kind"] = "KIND_GPU" if group["gpus"] else "KIND_CPU"
    default = {"name": model_name, "kind": "KIND_CPU", "count": 1, "gpus": []}
    plain["instance_group"] = plain["instance_group"] or [default]
    return json.dumps(plain)


def _plain(message: Any) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type and field.message_type.GetOptions().map_entry:
            inner = field.message_type.fields_by_name["value"]
            fields[field.name] = {str(key): _value(inner, value[key]) for key in sorted(value)}
        elif field.is_repeated:
            fields[field.name] = [_value(field, each) for each in value]
        elif not (field.message_type or field.containing_oneof) or message.HasField(field.name):
            fields[field.name] = _value(field, value)
    return fields


def _value(field: FieldDescriptor, value: Any) -> Any:
    if field.message_type:
        return _plain(value)
    if field.enum_type and (named := field.enum_type.values_by_number.get(value)):
        return named.name
    return value
