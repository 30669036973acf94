"""Which of a folder's files make a text model."""

import json
import posixpath
from pathlib import Path

from carpool_server.backends.text import files
from carpool_server.models.discovery.tree import Listing


def has_tokenizer(listing: Listing) -> bool:
    names = listing.files
    return files.CONFIG in names and any(name in names for name in files.VOCABULARIES)


def main_file(listing: Listing) -> str | None:
    """The file that stands for the model, if the folder is a text repository with weights."""
    weights = [name for name in (files.WEIGHTS, files.WEIGHTS_INDEX) if name in listing.files]
    if weights and has_tokenizer(listing):
        return weights[0]
    # The oldest repositories keep the transformer in a folder, such as 0_Transformer.
    is_nested = not has_tokenizer(listing)
    has_first_step = any(name.startswith("0_") for name in listing.folders)
    return (
        files.MODULES if files.MODULES in listing.files and is_nested and has_first_step else None
    )


def needed(listing: Listing, with_weights: bool) -> list[str]:
    return [
        name
        for name in listing.files
        if name in files.DESCRIPTIONS or (with_weights and files.is_weights(name))
    ]


def step_folders(modules: Path) -> list[str]:
    """Those that a `modules.json` names. Whatever is wrong with it is for the backend to say."""
    steps = json.loads(modules.read_bytes())
    paths = [s.get("path") for s in steps if isinstance(s, dict)] if isinstance(steps, list) else []
    folders = [posixpath.normpath(path) for path in paths if isinstance(path, str)]
    return [each for each in folders if not each.startswith(("/", ".")) and "\0" not in each]
