"""How much a model's files can do once loaded, and how much a downloaded model may."""

import enum
from dataclasses import dataclass
from pathlib import Path

from carpool_server.backends import (
    BOOSTER_SUFFIXES,
    MLMODEL,
    MODEL_SUFFIXES,
    PICKLE_SUFFIXES,
    SAVED_MODEL_FILES,
)
from carpool_server.backends.text.files import MAIN_FILES
from carpool_server.models.discovery.tree import split_suffix
from carpool_server.settings.errors import key_text

KEYS_THAT_LOAD_CODE = ("imports", "providers")
"""Of `[execution]`. A provider's options can name libraries to load, and files to write."""


class Power(enum.IntEnum):
    """Leave for one includes those below it. The cache records them by name."""

    DATA = enum.auto()
    GRAPH = enum.auto()
    """A SavedModel's operators can read and write files."""
    IMPORTS = enum.auto()
    """`KEYS_THAT_LOAD_CODE` run any module or library that is installed."""
    PICKLE = enum.auto()
    PYTHON = enum.auto()


# A format is taken to run code as it loads unless it is known not to.
_BY_SUFFIX = dict.fromkeys(MODEL_SUFFIXES + PICKLE_SUFFIXES, Power.PICKLE) | {
    ".onnx": Power.DATA,
    ".py": Power.PYTHON,
}


def power_of(filename: str) -> Power:
    if filename in (*SAVED_MODEL_FILES, "model.savedmodel"):
        return Power.GRAPH
    if filename == MLMODEL:
        return Power.PICKLE
    return _BY_SUFFIX.get(split_suffix(filename)[1], Power.DATA)


def power_of_model(path: Path) -> Power:
    """Of what a backend is handed, which is a file or a SavedModel's folder."""
    if path.name in MAIN_FILES:
        return Power.DATA
    is_data = path.suffix.lower() in (".onnx", *BOOSTER_SUFFIXES) and not path.is_dir()
    return max(power_of(path.name), Power.DATA if is_data else Power.GRAPH)


@dataclass(frozen=True)
class Permit:
    """The default is that of a local model, whose files are the operator's own."""

    most: Power = Power.PYTHON
    hub_copy: Path | None = None
    """For a hub's model, the folder that the files which its settings name must be in."""

    def allows(self, filename: str) -> bool:
        return power_of(filename) <= self.most

    def refusal(self, what: str, model: str) -> str:
        cause = (
            "comes from a hub" if self.hub_copy else "its source had no such code when first served"
        )
        return (
            f"{what} can run code, and {cause}; if you trust it, set `trust_remote_code = true` "
            f"under [{key_text(['models', model])}] in the --config file, or give the URL of the "
            "code's own file"
        )
