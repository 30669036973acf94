"""What a scan finds, as plain data. Two scans of unchanged files compare equal."""

import enum
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from carpool_server.models.discovery.permit import Permit


class Fault(enum.Enum):
    UNREADABLE = enum.auto()
    """Nothing is known about what is there, so nothing that is loaded should be unloaded."""
    EMPTY = enum.auto()
    """There is no model file. It may be on its way, and a pipeline needs none."""
    AMBIGUOUS = enum.auto()
    UNSUPPORTED = enum.auto()
    BAD_NAME = enum.auto()
    UNTRUSTED = enum.auto()
    """The only model there is code that its permit does not cover."""


@dataclass(frozen=True)
class Problem:
    fault: Fault
    message: str
    """One line for the user, that names the cause."""


@dataclass(frozen=True)
class FoundVersion:
    """Exactly one of `path` and `problem` is set."""

    folder: Path
    path: Path | None = None
    """What to hand to a backend: a file, or a SavedModel's folder."""
    problem: Problem | None = None
    owns_folder: bool = True
    """False for a lone file, whose neighbours may have nothing to do with it."""
    fingerprint: int = 0
    """Changes when any file that the version needs does. Comparable within one process."""


@dataclass(frozen=True)
class FoundModel:
    """With a `problem`, there are no `versions`. The `name` is always a valid one."""

    name: str
    path: Path
    """The model's folder, or its lone file."""
    versions: Mapping[int, FoundVersion] = field(default_factory=dict)
    settings_file: Path | None = None
    """`carpool.toml` or `<name>.toml`."""
    triton_config: Path | None = None
    """`config.pbtxt`."""
    problem: Problem | None = None
    settings_fingerprint: int = 0
    """Changes when either settings file does, or a file of class names."""
    label_files: tuple[Path, ...] = ()
    permit: Permit = field(default_factory=Permit)
    remote_versions: frozenset[int] = frozenset()
    """Those at its URL that are not in the cache, or not yet."""
    notes: tuple[str, ...] = ()
    """About files that are passed over, each to be logged once."""

    @property
    def settings_files(self) -> list[Path]:
        return [file for file in (self.settings_file, self.triton_config) if file]

    @property
    def settings_inputs(self) -> list[Path]:
        """Every file that is read to work out its settings."""
        return [*self.settings_files, *self.label_files]

    @property
    def is_in_doubt(self) -> bool:
        """Whether its problem leaves it unclear what is there."""
        return self.problem is not None and self.problem.fault is not Fault.EMPTY


@dataclass(frozen=True)
class Scan:
    """One look at a source. With a `problem`, there are no `models`."""

    models: Mapping[str, FoundModel] = field(default_factory=dict)
    problem: Problem | None = None

    def read_errors(self) -> list[Problem]:
        """Those of its models and their versions."""
        problems: list[Problem | None] = []
        for model in self.models.values():
            problems += [model.problem, *(version.problem for version in model.versions.values())]
        return [problem for problem in problems if problem and problem.fault is Fault.UNREADABLE]


def by_name(models: Iterable[FoundModel]) -> dict[str, FoundModel]:
    """Indexes the models of one source or of several. A name that two claim is a problem."""
    claims: dict[str, list[FoundModel]] = defaultdict(list)
    for model in models:
        claims[model.name].append(model)
    return {name: _settle(claims[name]) for name in sorted(claims)}


def _settle(rivals: list[FoundModel]) -> FoundModel:
    if len(rivals) == 1:
        return rivals[0]
    # An empty `bert/` beside `bert.onnx` is no rival to it.
    serious = {
        model.path: model
        for model in rivals
        if model.settings_file or not model.problem or model.is_in_doubt
    }
    first = next(iter(serious.values()), rivals[0])
    if len(serious) <= 1:
        return first
    places = " and ".join(repr(str(path)) for path in serious)
    message = f"{places} would have the same name, {first.name!r}; rename all but one"
    return FoundModel(first.name, first.path, problem=Problem(Fault.AMBIGUOUS, message))


def unreadable(path: str, error: OSError) -> Problem:
    return Problem(Fault.UNREADABLE, f"cannot read {path!r}: {error.strerror or error}")
