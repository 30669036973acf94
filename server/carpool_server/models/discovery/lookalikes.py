"""Tells a tabular model from a scaler, a vocabulary or labels with such a name. Nothing is run."""

import importlib.util
import re
import zlib
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from carpool_server.backends import MLMODEL, PICKLE_SUFFIXES
from carpool_server.backends.backend import may_be_booster
from carpool_server.models.discovery.tree import Listing, LocalTree, Tree, split_suffix

_NAMES = ("model.json", "model.txt")
_MOST_BYTES = 32 << 20
# A pickle's protocol and frame, and then the name of a class's module, which a dict or list lacks.
_AN_OBJECT = re.compile(rb"(?:\x80.)?(?:\x95.{8})?(?:c|\x8c.)[\w.]+[\n\x94\x8c]", re.DOTALL)
_MAY_DEFINE_A_MODEL = re.compile(rb"\b(TritonPython)?Model\b|\A\s*\Z|import \*")
_A_PREDICTOR = re.compile(
    rb"sklearn\.(?:cluster|discriminant_analysis|dummy|ensemble|gaussian_process|isotonic"
    rb"|kernel_ridge|linear_model|mixture|naive_bayes|neighbors|neural_network|svm|tree)"
    rb"|catboost\.|xgboost\.|lightgbm\."
)


def without_lookalikes(tree: Tree, folder: str, listing: Listing) -> Listing:
    """It also leaves out a pickle's own modules. A remote file is judged once it is fetched."""
    pickles = (Path(folder, n) for n in listing.files if split_suffix(n)[1] in PICKLE_SUFFIXES)
    has_scripts = "model.py" not in listing.files and any(n.endswith(".py") for n in listing.files)
    has_modules = has_scripts and (
        MLMODEL in listing.files or any(is_surely_a_model(tree, file) for file in pickles)
    )
    others = [
        name
        for name in listing.files
        if (name.lower() in _NAMES or (has_modules and name.endswith(".py")))
        and isinstance(tree, LocalTree)
        and not _holds_model(f"{folder}/{name}", tree.fingerprint([f"{folder}/{name}"]))
    ]
    if not others:
        return listing
    return listing._replace(files=tuple(name for name in listing.files if name not in others))


def is_surely_a_model(tree: Tree, file: Path) -> bool:
    """Whether it is known to hold one, and the libraries that could load it are installed."""
    if importlib.util.find_spec("sklearn") is None:
        return False
    if split_suffix(file.name)[1] in (".ubj", ".skops"):
        return True
    return isinstance(tree, LocalTree) and _holds_model(str(file), tree.fingerprint([file]))


@lru_cache(maxsize=4096)
def _holds_model(file: str, fingerprint: int) -> bool:
    if file.endswith(".py"):
        with suppress(OSError):
            return bool(_MAY_DEFINE_A_MODEL.search(Path(file).read_bytes()))
        return True
    if split_suffix(file)[1] not in PICKLE_SUFFIXES:
        return may_be_booster(Path(file))
    with suppress(OSError, zlib.error), Path(file).open("rb") as stream:
        start = stream.read(_MOST_BYTES)
        if start.startswith((b"x", b"\x1f\x8b")):  # With joblib's `compress`.
            start = zlib.decompressobj(zlib.MAX_WBITS + 32).decompress(start, _MOST_BYTES)
        return bool(_AN_OBJECT.match(start) and _A_PREDICTOR.search(start))
    return False
