"""The fields of a request's JSON. A null is the same as no field."""

from collections.abc import Mapping
from typing import Any, TypeVar

from carpool_server.common.json_arrays import kind_of
from carpool_server.protocols.text.errors import BadField, EmptyField

T = TypeVar("T")

_EXPECTED = {bool: "true or false", int: "a whole number", str: "text", dict: "an object"}
_NO_TOKEN_IDS = (
    "holds token ids, which this model's vocabulary would read as other words; send text. With "
    "LangChain's OpenAIEmbeddings, set check_embedding_ctx_length=False"
)


def optional(body: Mapping[str, Any], key: str, kind: type[T], default: T) -> T:
    value = body.get(key)
    if value is None:
        return default
    if kind is int and isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not kind:
        raise BadField(key, f"is {kind_of(value)}, expected {_EXPECTED[kind]}")
    return value


def count(body: Mapping[str, Any], key: str) -> int | None:
    if body.get(key) is None:
        return None
    if not 1 <= (value := optional(body, key, int, 0)) < 2**31:
        raise BadField(key, f"must be from 1 to {2**31 - 1}")
    return value


def choice(body: Mapping[str, Any], key: str, *choices: str) -> str:
    """The first is the default."""
    value = optional(body, key, str, choices[0]).lower()
    if value not in choices:
        raise BadField(key, f"is {value[:40]!r}, expected {' or '.join(map(repr, choices))}")
    return value


def text(value: Any, key: str, place: int | None = None) -> str:
    where = "" if place is None else f" at index {place}"
    if value is None and place is None:
        raise BadField(key, "is missing")
    if not isinstance(value, str):
        raise BadField(key, f"has {kind_of(value)}{where}, expected text")
    if not value:
        raise EmptyField(key, f"has an empty text{where}")
    return value


def items(value: Any, key: str) -> list[Any]:
    if value is None:
        raise BadField(key, "is missing")
    if not isinstance(value, list):
        raise BadField(key, f"is {kind_of(value)}, expected a list")
    if not value:
        raise EmptyField(key, "is an empty list")
    return value


def texts(value: Any, key: str) -> list[str]:
    """One text, or a list of them."""
    if not isinstance(value, list):
        return [text(value, key)]
    first = items(value, key)[0]
    if type(first[0] if isinstance(first, list) and first else first) is int:
        raise BadField(key, _NO_TOKEN_IDS)
    return [text(item, key, place) for place, item in enumerate(value)]
