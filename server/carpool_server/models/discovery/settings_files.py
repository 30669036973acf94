"""Finds settings files by name, also under the names that editors give them."""

from collections import defaultdict
from functools import lru_cache

from carpool_server.common.names import name_from
from carpool_server.models.discovery.tree import Listing, Tree, is_file

SETTINGS_FILE = "carpool.toml"
TRITON_CONFIG = "config.pbtxt"


def meant_name(name: str) -> str:
    """A settings file's name, less the capitals and the `.txt` that editors add."""
    name = name[:-4] if name.lower().endswith(".txt") else name
    # Any other capital counts, since `Net.toml` may be another model's than `net.toml`.
    return name.lower() if name.lower() in (SETTINGS_FILE, TRITON_CONFIG) else name


def toml_names(title: str) -> tuple[str, str]:
    return f"{name_from(title) or title}.toml", f"{title}.toml"


def among(listing: Listing, *names: str) -> list[str]:
    """The files with these names, and then those that were meant to have them."""
    meant = _by_meant_name(listing)
    spellings = dict.fromkeys(file for name in names for file in meant.get(name, ()))
    return sorted(spellings, key=lambda file: file not in names)


def files_in(tree: Tree, folder: str, *names: str) -> list[str]:
    """Paths. It asks for each by name, since a web server's folders cannot be listed."""
    others = (other for name in names for other in (name.capitalize(), f"{name}.txt"))
    for spellings in (names, [other for other in others if meant_name(other) in names]):
        paths = (f"{folder}/{name}" for name in dict.fromkeys(spellings))
        if found := [path for path in paths if is_file(tree, path)]:
            return found
    return []


def misplaced(version_folder: str, listing: Listing) -> list[str]:
    """A note on each settings file in a version's folder."""
    return [
        f"{f'{version_folder}/{file}'!r} is ignored: settings are for every version, so move it "
        "up beside the version folders"
        for file in among(listing, SETTINGS_FILE, TRITON_CONFIG)
    ]


@lru_cache(maxsize=64)
def _by_meant_name(listing: Listing) -> dict[str, list[str]]:
    files = defaultdict(list)
    for name in listing.files:
        files[meant_name(name)].append(name)
    return dict(files)
