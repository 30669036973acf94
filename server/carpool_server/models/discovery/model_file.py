"""Finds the model in one version's folder: by names alone, or as the settings say."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from carpool_server.models.discovery import formats, text_files
from carpool_server.models.discovery.found import (
    Fault,
    FoundModel,
    FoundVersion,
    Problem,
    unreadable,
)
from carpool_server.models.discovery.permit import power_of_model
from carpool_server.models.discovery.tree import Listing, Tree, is_file
from carpool_server.settings import ExecutionSettings

HUB_CONFIG = "config.json"
# The top of a Hugging Face repository, in that hub's cache or in Carpool's.
HUB_ROOT = re.compile(r".*/models--(?:[^/]+--)?([^/]+)(?:/snapshots/[^/]+)?", re.DOTALL)
_USUAL_FILES = {
    "onnx": "model.onnx",
    "pytorch": "model.pt",
    "tensorflow": "saved_model.pb",
    "python": "model.py",
    "tabular": "model.ubj",
}


def is_hub_repository(folder: str, listing: Listing) -> bool:
    """Whether it is a Hugging Face repository, or a copy of one, with its exports in `onnx/`."""
    return "onnx" in listing.folders and bool(
        HUB_CONFIG in listing.files or HUB_ROOT.fullmatch(folder)
    )


def locate(
    tree: Tree,
    folder: str,
    listing: Listing,
    any_script: bool,
    counts: Callable[[str], bool] | None = None,
) -> str | Problem:
    """The model's path. Files whose names do not pass `counts` are as if they were not there."""
    inside, listing = folder, formats.narrowed(listing, counts)
    choice = formats.choose(listing, any_script)
    nested = choice.entry if choice.entry in listing.folders else None
    if is_hub_repository(folder, listing) and not formats.choose_generic(listing):
        nested = "onnx"
    if nested:
        inside = f"{folder}/{nested}"
        try:
            choice = formats.choose(formats.narrowed(tree.list(inside), counts), False)
        except OSError as error:
            return unreadable(inside, error)
    if choice.fault and (main_file := text_files.main_file(listing)):
        return f"{folder}/{main_file}"
    if choice.fault:
        return Problem(choice.fault, f"in {inside!r}, {choice.reason}")
    return f"{inside}/{choice.entry}"


def with_chosen_files(model: FoundModel, execution: ExecutionSettings, tree: Tree) -> FoundModel:
    """Applies `execution.file` or `backend`. A version that this changes has no fingerprint."""
    if execution.file is None and execution.backend is None:
        return model
    asked_for = execution.file or _USUAL_FILES[execution.backend or ""]
    if not model.permit.allows(asked_for):
        refusal = model.permit.refusal(repr(asked_for), model.name)
        note = f"the file that its settings ask for is passed over, since {refusal}"
        return replace(model, notes=(*model.notes, note))
    versions = dict(model.versions)
    for number, version in model.versions.items():
        is_unreadable = version.problem and version.problem.fault is Fault.UNREADABLE
        if is_unreadable or not version.owns_folder:
            continue
        try:
            found = _chosen(version, model, execution, tree)
        except OSError as error:
            found = unreadable(str(version.folder), error)
        # A name does not show what a folder holds.
        if isinstance(found, Path) and power_of_model(found) > model.permit.most:
            found = Problem(Fault.UNTRUSTED, model.permit.refusal(repr(found.name), model.name))
        if isinstance(found, Problem):
            versions[number] = FoundVersion(version.folder, problem=found)
        elif found != version.path:
            versions[number] = FoundVersion(version.folder, found)
    return replace(model, versions=versions)


def _chosen(
    version: FoundVersion, model: FoundModel, execution: ExecutionSettings, tree: Tree
) -> Path | Problem:
    folder, backend = str(version.folder), execution.backend
    if name := execution.file:
        path = version.folder / name
        if path == version.path:
            return path
        listing = tree.list(folder)
        if name in listing.folders:
            # Triton keeps an ONNX model that has external data in a folder.
            return path / "model.onnx" if "model.onnx" in tree.list(str(path)).files else path
        if is_file(tree, str(path)):
            return path
        return Problem(Fault.EMPTY, f"in {folder!r}, there is no {name!r} yet")
    if version.path and formats.backend_of(version.path.name) == backend:
        return version.path

    def counts(name: str) -> bool:
        return formats.backend_of(name) in (None, backend)

    found = locate(tree, folder, tree.list(folder), True, counts)
    if isinstance(found, str):
        return Path(found)
    if found.fault is not Fault.EMPTY:
        return found
    source = "`backend` or `platform`" if model.triton_config else "`execution.backend`"
    return Problem(
        Fault.EMPTY, f"in {folder!r}, there is no {backend} model yet, which {source} asks for"
    )
