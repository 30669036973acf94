"""Reads a `config.pbtxt` into Triton's message, and lists what it sets."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from carpool_protos.foreign import message_class
from carpool_server.dropin.text_proto import read_text_proto

NOT_GIVEN = -(2**31)
"""Stands for a `max_batch_size` that the file leaves out, which protobuf would read as 0."""


def parse_config(path: Path) -> Any:
    """Returns an `inference.ModelConfig`. Raises `SettingsError`."""
    config = message_class("kserve", "inference.ModelConfig")
    complaint = "is not a valid Triton configuration"
    return read_text_proto(path, config, complaint, max_batch_size=NOT_GIVEN)


def set_fields(message: Any, prefix: str = "") -> Iterator[str]:
    """Yields the dotted path of each field that has a value, and of each entry of `parameters`."""
    for field, value in message.ListFields():
        path = prefix + field.name
        if path == "parameters":
            yield from (f"{path}.{key}" for key in sorted(value))
        elif field.message_type is None or field.message_type.GetOptions().map_entry:
            yield path
        else:
            for inner in value if field.is_repeated else [value]:
                yield from set_fields(inner, f"{path}.")
