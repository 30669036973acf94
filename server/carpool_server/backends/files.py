"""Loads one copy of a model, in the server or in a worker, and only from the files meant."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

from carpool_batching import Session
from carpool_server.backends.backend import Backend
from carpool_server.backends.cuda_faults import CudaWatch
from carpool_server.backends.options import Frozen, LoadError, LoadOptions

Stamp: TypeAlias = tuple[int, int, int] | None


@dataclass(frozen=True)
class ModelFiles:
    path: Path
    frozen: Frozen | None = None
    needed: Mapping[Path, Stamp] = field(default_factory=dict)
    """Files of the model's that could not be copied. It is not loaded once one has changed."""
    nearby: Mapping[Path, Stamp] = field(default_factory=dict)
    """Links to files that may have nothing to do with it. One that has changed is taken away."""

    def check(self) -> None:
        for file, was in self.needed.items():
            if stamp(file) != was:
                raise LoadError(
                    f"{file} has changed since this version was loaded, "
                    "and there was no room to keep a copy of it"
                )
        for link, was in self.nearby.items():
            if stamp(link) != was:
                link.unlink(missing_ok=True)


def stamp(file: Path) -> Stamp:
    try:
        info = file.stat()
    except OSError:
        return None
    return info.st_size, info.st_mtime_ns, info.st_ino


def load_copy(backend: Backend, files: ModelFiles, options: LoadOptions) -> dict[str, Session]:
    sessions = {}
    try:
        files.check()
        sessions = backend.load(files.path, options)
        files.check()
    except LoadError as error:
        for session in sessions.values():
            session.close()
        if files.frozen:
            error.args = (files.frozen.as_original(str(error)),)
        raise
    # Python code can use a GPU whatever `device` says.
    if options.device == "cpu" and backend.name != "python":
        return sessions
    return {signature: CudaWatch(session) for signature, session in sessions.items()}
