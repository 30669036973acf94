"""What every backend is told when it loads a model, and how it says that it cannot."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from carpool_batching import TensorSpec
from carpool_server.settings import TextSettings

DEFAULT_SIGNATURE = "serving_default"


class LoadError(Exception):
    """A model cannot be loaded. The message is one line that names the cause and the fix."""

    def __init__(self, message: str) -> None:
        super().__init__(" ".join(message.split()))


@dataclass(frozen=True)
class Frozen:
    """A model's files as they were at one moment."""

    root: str
    """A copy's path is this, followed by the original's. It is empty if there are no copies."""
    at_ns: int

    def as_original(self, text: str) -> str:
        """A path, or a message with paths in it, as the user knows them."""
        return text.replace(self.root, "")

    def is_newer(self, file: str) -> bool:
        """Whether `file` is no copy, and has been written or moved since."""
        real = Path(file).resolve()
        is_copy = self.root and real.is_relative_to(self.root)
        return not is_copy and real.stat().st_ctime_ns > self.at_ns


@dataclass(frozen=True, kw_only=True)
class LoadOptions:
    name: str = ""
    """The model's, for the log."""
    device: str = "cpu"
    """`cpu`, `cuda` or `cuda:N`."""
    intra_op_threads: int = 1
    """The most threads that one run may use."""
    runs_at_once: int = 1
    """The most threads that will be inside this copy together."""
    memory_arena: bool = True
    """Whether ONNX Runtime keeps the CPU memory of one run for the next."""
    providers: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """ONNX Runtime's execution providers that come before the device's own, with their options."""
    attrs: Mapping[str, Any] = field(default_factory=dict)
    """The arguments of a Python model's constructor."""
    imports: tuple[str, ...] = ()
    """Modules to import first, for the custom operators that they register."""
    tags: tuple[str, ...] = ("serve",)
    """Which graph of a SavedModel to load."""
    inputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    """The inputs of a TorchScript model, and those that a tabular one leaves open."""
    sample: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For a tabular model, some real values of each column."""
    outputs: Mapping[str, TensorSpec] = field(default_factory=dict)
    """The outputs of a TorchScript model."""
    stateful: bool = False
    """Whether the settings say that the model keeps state, so that nothing need find out."""
    triton_config: str = ""
    """As JSON, for a model of Triton's Python backend."""
    instance: int = 0
    """Which of the version's copies this is."""
    text: TextSettings | None = None
    cache_dir: Path | None = None
    """Where to keep what is slow to make."""
    frozen: Frozen | None = None
    """How the files that are being loaded relate to the user's own."""

    def is_text(self, column: str) -> bool:
        """Whether the settings or the sample say so."""
        if column in self.inputs:
            return self.inputs[column].accepts_dtype("string")
        return any(isinstance(value, str) for value in self.sample.get(column, ()))

    def cuda_index(self) -> int | None:
        """Which GPU `device` names; `None` for the CPU."""
        if self.device == "cpu":
            return None
        if match := re.fullmatch(r"cuda(?::([0-9]+))?", self.device):
            return int(match[1] or 0)
        raise LoadError(f"unknown device {self.device!r}; use 'cpu', 'cuda' or 'cuda:N'")

    def missing_device(self, reason: str) -> LoadError:
        return LoadError(f"device {self.device!r} is not available: {reason}")
