"""Picks text over token ids, for a model that takes either."""

from contextlib import suppress
from pathlib import Path

from carpool_client import ModelInfo

_TEXT_SIGNATURES = ("embed", "rerank", "classify")
_START_BYTES = 2**16


def text_signature(info: ModelInfo, source: Path | None) -> str | None:
    """Unless the file of inputs is for token ids, as it is if it names one of their inputs."""
    name = next((name for name in _TEXT_SIGNATURES if name in info.signatures), None)
    default = info.signatures.get(info.default_signature)
    if not (
        name and default and "input_ids" in default.inputs and info.signatures[name].spec.examples
    ):
        return None
    if source is None:
        return name
    with suppress(OSError):
        if source.is_file():  # What is read from a pipe is gone.
            with source.open("rb") as stream:
                start = stream.read(_START_BYTES)
            return None if any(each.encode() in start for each in default.inputs) else name
    return None
