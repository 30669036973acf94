"""What a model may be called. Names become metric labels and URL segments."""

import re
import unicodedata
from collections.abc import Iterable

MAX_NAME_LENGTH = 128
_NAME = re.compile(rf"[A-Za-z0-9_][A-Za-z0-9_.-]{{0,{MAX_NAME_LENGTH - 1}}}")
NAME_RULE = (
    f"a name is up to {MAX_NAME_LENGTH} ASCII letters, digits, '_', '-' and '.', "
    "and starts with neither '-' nor '.'"
)


def is_name(text: str) -> bool:
    return _NAME.fullmatch(text) is not None


def name_from(text: str) -> str | None:
    """Turns a file's or folder's name into a model's: `my modèl (1)` gives `my_model_1`."""
    if is_name(text):
        return text
    letters = unicodedata.normalize("NFKD", text)
    unaccented = "".join(letter for letter in letters if not unicodedata.combining(letter))
    words = re.findall(r"[A-Za-z0-9_.-]+", unaccented)
    return "_".join(words).strip("_.-")[:MAX_NAME_LENGTH] or None


def listed(names: Iterable[str], most: int = 10) -> str:
    quoted = [f"{name!r:.80}" for name in names]
    return ", ".join(quoted[:most] + ["..."] * (len(quoted) > most)) or "none"
