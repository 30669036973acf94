"""Which of a folder's files is the model. Pure functions of names."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import NamedTuple

from carpool_server.backends import MLMODEL, MODEL_SUFFIXES, PICKLE_SUFFIXES, SAVED_MODEL_FILES
from carpool_server.backends.text.files import MAIN_FILES
from carpool_server.common.names import listed
from carpool_server.models.discovery.found import Fault
from carpool_server.models.discovery.tree import Listing, split_suffix

# Triton keeps a SavedModel, or an ONNX model with its weights, in a folder with one of these names.
_MODEL_FOLDERS = ("model.savedmodel", "model.onnx")
_UNSUPPORTED = {
    suffix: description
    for description, suffixes in {
        "a TensorRT engine": ".plan .engine .trt",
        "a frozen TensorFlow graph": ".graphdef .pb",
        "a TensorFlow Lite model": ".tflite",
        "a Keras model": ".h5 .keras",
        "a checkpoint of weights": ".pth .ckpt .safetensors pytorch_model.bin",
        "a GGUF model": ".gguf",
        "an OpenVINO model": "model.xml",
        "an XGBoost model in the old format": ".bst xgboost.model",
        "a Core ML model": ".mlmodel",
        "a PaddlePaddle model": ".pdmodel",
        "a DALI pipeline": ".dali",
    }.items()
    for suffix in suffixes.split()
}
_BACKENDS = {".onnx": "onnx", ".pt": "pytorch", ".pt2": "pytorch", ".py": "python"}


class Choice(NamedTuple):
    """The chosen entry of a folder, which is `""` for the folder itself; or why there is none."""

    entry: str = ""
    fault: Fault | None = None
    reason: str = ""


def is_generic(filename: str) -> bool:
    """Whether the name says only that this is the model of its folder."""
    return split_suffix(filename)[0].lower() == "model" or filename in (*SAVED_MODEL_FILES, MLMODEL)


def is_weights(filename: str) -> bool:
    """Whether it is a model file that is not code."""
    suffix = split_suffix(filename)[1]
    return suffix in MODEL_SUFFIXES and suffix != ".py"


def is_tabular(filename: str) -> bool:
    """Other models keep such files beside them, so one counts only where there is no other."""
    is_named = filename == MLMODEL or filename.lower() in (
        "model.json",
        "model.txt",
        "xgboost.json",
    )
    return is_named or split_suffix(filename)[1] in (*PICKLE_SUFFIXES, ".ubj")


def loose_models(files: Sequence[str]) -> list[str]:
    """The files at the top of a repository that are each a model."""
    weights = list(filter(is_weights, files))
    exported = {split_suffix(name)[0] for name in weights}
    tables = [
        name
        for name in files
        if is_tabular(name) and not is_generic(name) and split_suffix(name)[0] not in exported
    ]
    return weights + tables


def backend_of(name: str) -> str | None:
    """The backend for a file of this name, if it is a model's."""
    if name in (*SAVED_MODEL_FILES, "model.savedmodel"):
        return "tensorflow"
    if name in MAIN_FILES:
        return "text"
    return "tabular" if is_tabular(name) else _BACKENDS.get(split_suffix(name)[1])


def narrowed(listing: Listing, counts: Callable[[str], bool] | None) -> Listing:
    """Without the files, and the folders that stand for one, that do not pass `counts`."""
    if counts is None:
        return listing
    folders = (name for name in listing.folders if name not in _MODEL_FOLDERS or counts(name))
    return Listing(tuple(filter(counts, listing.files)), tuple(folders))


def why_unsupported(filename: str) -> str | None:
    description = _UNSUPPORTED.get(filename.lower()) or _UNSUPPORTED.get(split_suffix(filename)[1])
    return description and (
        f"{filename!r} is {description}, which Carpool does not load; export it to ONNX, or load "
        "it from a model.py"
    )


def choose_generic(listing: Listing) -> Choice | None:
    """Looks for a model by its usual name. `model.py` wins, since it may load any of the others."""
    if "model.py" in listing.files:
        return Choice("model.py")
    entries = [name for name in listing.files if is_generic(name) and is_weights(name)]
    entries += [name for name in _MODEL_FOLDERS if name in listing.folders]
    saved_model = [name for name in SAVED_MODEL_FILES if name in listing.files][:1]
    if saved_model and not entries:
        return Choice()
    return _only(entries + saved_model)


@lru_cache(maxsize=64)
def choose(listing: Listing, any_script: bool) -> Choice:
    """Picks the model in a folder.

    Loading a script runs it, so one that is not called `model.py` counts only where
    `any_script` says that the folder is known to be a model's.
    """
    weights = [name for name in listing.files if is_weights(name)]
    if choice := choose_generic(listing) or _only(weights):
        return choice
    unsupported = sorted(filter(why_unsupported, listing.files), key=is_generic, reverse=True)
    scripts = [name for name in listing.files if name.endswith(".py") and name != "__init__.py"]
    # A script beside model.plan is taken for what built it, and beside other data for its loader.
    tables = list(filter(is_tabular, listing.files))
    # model.json, model.txt and MLmodel may as well be what a script reads.
    notes = (".json", ".txt", MLMODEL.lower())
    built = unsupported + [name for name in tables if not name.lower().endswith(notes)]
    if any_script and not any(map(is_generic, built)) and (choice := _only(scripts)):
        return choice
    if MLMODEL in tables:
        return Choice(MLMODEL)
    if not any(map(is_generic, unsupported)) and (choice := _likeliest(tables, built)):
        return choice
    if unsupported:
        return Choice(fault=Fault.UNSUPPORTED, reason=why_unsupported(unsupported[0]) or "")
    return Choice(fault=Fault.EMPTY, reason="there is no model file yet")


def _likeliest(tables: Sequence[str], built: Sequence[str]) -> Choice | None:
    generic = list(filter(is_generic, tables))
    return _only([name for name in generic if name in built]) or _only(generic) or _only(tables)


def _only(names: Sequence[str]) -> Choice | None:
    if len(names) <= 1:
        return Choice(names[0]) if names else None
    return Choice(
        fault=Fault.AMBIGUOUS,
        reason=f"any of {listed(names, 5)} could be the model; keep one, or serve one by its own "
        "path",
    )
