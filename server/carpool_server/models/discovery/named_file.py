"""Applies `execution.file`, which overrules the file that a scan chose by names alone."""

import os
from dataclasses import replace

from carpool_server.models.discovery.found import Fault, FoundModel, FoundVersion, Problem
from carpool_server.models.discovery.scanner import look_again


def with_named_file(model: FoundModel, name: str | None) -> FoundModel:
    if name is None:
        return model
    return replace(model, versions={n: _named(v, name) for n, v in model.versions.items()})


def _named(version: FoundVersion, name: str) -> FoundVersion:
    path = version.folder / name
    is_unreadable = version.problem and version.problem.fault is Fault.UNREADABLE
    if is_unreadable or not version.owns_folder or version.path == path:
        return version
    # Triton keeps an ONNX model that has external data in a folder.
    found = next(filter(os.path.exists, (path / "model.onnx", path)), None)
    if found is None:
        problem = Problem(Fault.EMPTY, f"in {str(version.folder)!r}, there is no {name!r} yet")
        return FoundVersion(version.folder, problem=problem)
    return version if version.path == found else look_again(FoundVersion(version.folder, found))
