"""A repository's JSON files, read so that every mistake names its file and key."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from carpool_server.backends.options import LoadError

T = TypeVar("T")

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    str: "text",
    list: "a list",
    dict: "an object",
}


def read_json(file: Path, name: str) -> Any:
    try:
        return json.loads(file.read_bytes())  # It finds the encoding, and skips a byte order mark.
    except FileNotFoundError:
        raise LoadError(f"{name} is missing") from None
    except (OSError, ValueError, RecursionError) as error:
        raise LoadError(f"cannot read {name} as JSON: {error}") from None


@dataclass(frozen=True)
class Config:
    name: str
    values: Mapping[str, Any]

    @classmethod
    def of(cls, name: str, values: object) -> Self:
        if not isinstance(values, dict):
            raise LoadError(f"{name} should be a JSON object")
        return cls(name, values)

    @classmethod
    def read(cls, root: Path, file: Path, *, optional: bool = False) -> Self:
        name = file.relative_to(root).as_posix()
        return cls.of(name, {} if optional and not file.exists() else read_json(file, name))

    def get(self, key: str, kind: type[T], default: T) -> T:
        """A null is the same as no key."""
        value = self.values.get(key)
        if value is None:
            return default
        if isinstance(value, float) and kind is int and value.is_integer():
            value = int(value)
        if type(value) is not kind:
            raise LoadError(f"{self.name}: {key} should be {_KINDS[kind]}, not {value!r:.60}")
        return value

    def table(self, key: str) -> "Config":
        return Config(f"{self.name}: {key}", self.get(key, dict, {}))
