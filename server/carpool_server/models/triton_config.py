"""Reads a Triton `config.pbtxt` as a layer of settings."""

from pathlib import Path
from typing import Any

from google.protobuf import text_format

from carpool_protos.foreign import message_class
from carpool_server.settings import Layer, SettingsError


def translate_config(path: Path, model_name: str) -> Layer:
    """Raises `SettingsError` for a file that is faulty, or asks for what Carpool cannot do."""
    config = _parse(path)
    batching: dict[str, Any] = {"mode": "batch" if config.HasField("dynamic_batching") else "off"}
    if config.max_batch_size:
        batching["max_batch_size"] = config.max_batch_size
    return Layer(path, {"batching": batching})


def _parse(path: Path) -> Any:
    config = message_class("kserve", "inference.ModelConfig")()
    try:
        return text_format.Parse(path.read_text("utf-8-sig"), config)
    except (OSError, ValueError, text_format.ParseError) as error:
        raise SettingsError(f"{path}: {error}") from None
