"""Picks text over token ids, for a model that takes either."""

from contextlib import suppress
from pathlib import Path

from carpool_client import ModelInfo

_START_BYTES = 2**16


def text_signature(info: ModelInfo, source: Path | None) -> str | None:
    """Unless the file of inputs is for token ids, as it is if it names one of their inputs."""
    if not (name := info.text_signature):
        return None
    if source is None:
        return name
    with suppress(OSError):
        if source.is_file():  # What is read from a pipe is gone.
            with source.open("rb") as stream:
                start = stream.read(_START_BYTES)
            ids = info.signatures[info.default_signature].inputs
            return None if any(each.encode() in start for each in ids) else name
    return None
