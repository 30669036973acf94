"""What every backend is told when it loads a model, and how it says that it cannot."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_SIGNATURE = "serving_default"


class LoadError(Exception):
    """A model cannot be loaded. The message is one line that names the cause and the fix."""


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    device: str = "cpu"
    """`cpu`, `cuda` or `cuda:N`."""
    intra_op_threads: int = 1
    """The most threads that one run may use."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of a Python model's constructor."""
    imports: tuple[str, ...] = ()
    """Modules to import first, for the custom operators that they register."""
    tags: tuple[str, ...] = ("serve",)
    """Which graph of a SavedModel to load."""
