"""Turns a failed validation into one line that names the file, the key and the fix."""

import json
import re
import reprlib
from collections.abc import Sequence
from difflib import SequenceMatcher

from pydantic_core import ErrorDetails

from carpool_server.settings.fields import ANY_NAME, Table, all_keys
from carpool_server.settings.model import ModelSettings
from carpool_server.settings.server import ServerSettings

Key = Sequence[str | int]

# What pydantic's messages, which speak of Python's types, are in TOML's words.
_EXPECTED = {
    "bool_type": "true or false",
    "dict_type": "a table",
    "float_type": "a number",
    "int_type": "a whole number",
    "model_type": "a table",
    "string_too_short": "a string that is not empty",
    "string_type": "a string",
    "too_short": "a list that is not empty",
    "tuple_type": "a list",
}
_CLOSE_ENOUGH = 0.7
# A key elsewhere must be clearly more alike than one in the table where the user wrote it.
_SAME_TABLE_BONUS = 0.1


class SettingsError(Exception):
    """Settings cannot be used. The message is one line that names the file and the key."""


def key_text(key: Key) -> str:
    """Spells a key's path as TOML does."""
    text = ""
    for part in key:
        if isinstance(part, int):
            text += f"[{part}]"
        elif part != "[key]":  # How pydantic marks a fault in a name and not in its value.
            text += "." + (part if re.fullmatch(r"[\w-]+", part, re.ASCII) else json.dumps(part))
    return text.removeprefix(".")


def explain(error: ErrorDetails, table: type[Table]) -> str:
    """Describes one fault that pydantic found in a file of `table`'s keys."""
    key = key_text(error["loc"])
    if error["type"] == "extra_forbidden":
        return f"unknown key {key}; {_advice(error, table)}"
    if error["type"] == "value_error":
        return f"{key}: {error['ctx']['error']}"
    wanted = _EXPECTED.get(error["type"]) or error["msg"].removeprefix("Input should be ")
    return f"{key}: expected {wanted}, got {reprlib.repr(error['input'])}"


def _advice(error: ErrorDetails, table: type[Table]) -> str:
    *parents, unknown = map(str, error["loc"])
    keys = [_with_names(key, parents) for key in all_keys(table)]

    def likeness(key: list[str]) -> float:
        ratio = SequenceMatcher(None, unknown.lower(), key[-1]).ratio()
        return ratio + _SAME_TABLE_BONUS * (key[:-1] == parents)

    if likeness(nearest := max(keys, key=likeness)) < 1:
        server_keys = ServerSettings.model_fields
        if table is ModelSettings and unknown in server_keys:
            return "it is a setting of the server, and belongs in the --config file"
    if likeness(nearest) >= _CLOSE_ENOUGH:
        return f"did you mean {key_text(nearest)}?"
    nearest = max((key for key in keys if key[:-1] == parents), key=likeness)
    advice = f"the nearest is {key_text(nearest)}"
    if isinstance(error["input"], dict) and parents and parents not in keys:
        dotted = [*parents[:-1], f"{parents[-1]}.{unknown}"]
        advice += f", and a name with dots needs quotes: {key_text(dotted)}"
    return advice


def _with_names(key: Sequence[str], parents: Sequence[str]) -> list[str]:
    """Fills the user's own names into `key`, as far as it runs along `parents`."""
    named = list(key)
    for depth, parent in enumerate(parents[: len(key)]):
        if key[depth] not in (parent, ANY_NAME):
            break
        named[depth] = parent
    return named
