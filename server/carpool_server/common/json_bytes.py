"""Bytes in JSON, as TF Serving writes them: `{"b64": "..."}`."""

import base64
from typing import Any

from carpool_batching import InvalidInput


def decode_b64(value: dict[str, Any]) -> Any:
    """An object hook. Any other object comes back as it is."""
    if len(value) != 1 or not isinstance(text := value.get("b64"), str):
        return value
    # Tools such as `base64` break lines, and some libraries leave the padding off.
    text = "".join(text.split())
    try:
        return base64.b64decode(text + "=" * (-len(text) % 4), validate=True)
    except ValueError as error:
        raise InvalidInput(f"Unable to base64 decode a 'b64' value: {error}") from None


def as_b64(data: bytes) -> object:
    return {"b64": base64.b64encode(data).decode()}


def as_text_or_b64(data: str | bytes) -> object:
    try:
        return data if isinstance(data, str) else data.decode()
    except UnicodeDecodeError as error:
        return as_b64(error.object)
