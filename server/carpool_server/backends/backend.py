"""Which backend loads a path, and the steps of loading that they all share."""

import codecs
import importlib
import importlib.util
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from carpool_batching import Session, SessionSpec
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.text import files as text_files
from carpool_server.settings import ModelSettings

# Frameworks read these as they are imported, which a Python model or `imports` may do first.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # Or every bad input is also logged.


@dataclass(frozen=True)
class Backend:
    name: str
    reentrant: bool
    """Whether one loaded session may be run from several threads at once."""
    module: str
    """The module of this package whose `load` does the work."""
    extra: str | None = None
    """The package that it needs beyond a plain install, and the extra that brings it."""
    package: str | None = None
    """That package, if the extra has another name."""
    knows_state: bool = False
    """Whether a model's `SessionSpec.stateful` is known, as from a graph, and is no guess."""
    in_worker: bool = False
    """Whether it runs in a child process unless the settings say otherwise."""

    def load(self, path: Path, options: LoadOptions) -> dict[str, Session]:
        """Returns a session for each signature. Every failure is a `LoadError`."""
        if (package := self.package or self.extra) and importlib.util.find_spec(package) is None:
            raise LoadError(
                f"{path.name} needs {package}, which is not installed: "
                f"pip install 'carpool-serving[{self.extra}]'"
            )
        try:
            _check_downloaded(path)
            loader = importlib.import_module(f"{__package__}.{self.module}")
            for name in options.imports:
                _import_for_operators(name)
            sessions: dict[str, Session] = loader.load(path, options)
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(f"cannot load {path.name}: {type(error).__name__}: {error}") from error
        return sessions

    def described(self, path: Path, options: LoadOptions, spec: SessionSpec) -> SessionSpec:
        """Gives a spec back what it lost on its way from a worker process."""
        if not (self.module.startswith("text.") and spec.examples):
            return spec
        module = importlib.import_module(f"{__package__}.{_TEXT.module}")
        whole: SessionSpec = module.describe(path, options, spec)
        return whole


_ONNX = Backend("onnx", reentrant=True, module="onnx.model", knows_state=True)
_ONNX_AND_TEXT = Backend("onnx", reentrant=True, module="text.beside", knows_state=True)
_TEXT = Backend(
    "text",
    reentrant=True,
    module="text.model",
    extra="text",
    package="tokenizers",
    knows_state=True,
)
_PYTHON = Backend("python", reentrant=False, module="python.model", in_worker=True)
_BY_SUFFIX = {
    ".onnx": _ONNX,
    ".py": _PYTHON,
    ".pt2": Backend(
        "pytorch", reentrant=True, module="torch.export", extra="torch", knows_state=True
    ),
    ".pt": Backend("pytorch", reentrant=True, module="torch.script", extra="torch"),
}
_TENSORFLOW = Backend(
    "tensorflow",
    reentrant=True,
    module="tensorflow.saved_model",
    extra="tensorflow",
    knows_state=True,
)
TRITON_PYTHON = replace(_PYTHON, module="python.triton.model")
# Like a graph, a fitted estimator is not changed by predicting: scikit-learn's rules say so.
_BOOSTER = Backend(
    "tabular", True, module="tabular.model", extra="tabular", knows_state=True, package="pandas"
)
_PICKLE = replace(_BOOSTER, reentrant=False, in_worker=True)

PICKLE_SUFFIXES = (".joblib", ".pkl", ".pickle", ".skops")
BOOSTER_SUFFIXES = (".ubj", ".json", ".txt")
_A_BOOSTER = re.compile(
    rb'\s*\{.*"learner"\s*:\s*\{|tree\r?\nversion=|version https://git', re.DOTALL
)
MLMODEL = "MLmodel"
MODEL_SUFFIXES = tuple(_BY_SUFFIX)
SAVED_MODEL_FILES = ("saved_model.pb", "saved_model.pbtxt")
FORMATS = (
    f"a file that ends in {', '.join(MODEL_SUFFIXES)}, .joblib, .pkl or .skops, one that XGBoost "
    "or LightGBM saved, or a folder with a saved_model.pb or an MLmodel"
)


def backend_for(path: Path, settings: ModelSettings | None = None) -> Backend:
    """Picks by the suffix of a file, or by the `saved_model.pb` in a folder."""
    settings, is_onnx = settings or ModelSettings(), path.suffix.lower() == ".onnx"
    if path.name in text_files.MAIN_FILES or (is_onnx and settings.text):
        return _TEXT
    if settings.text:
        raise LoadError(f"[text] is for an ONNX file or safetensors weights, and not {path.name}")
    if is_onnx and not settings.execution.backend and text_files.is_in_repository(path):
        return _ONNX_AND_TEXT
    if path.suffix.lower() == ".py" and is_for_triton(path):
        return TRITON_PYTHON
    if path.is_dir():
        if any((path / name).exists() for name in SAVED_MODEL_FILES):
            return _TENSORFLOW
    elif (backend := _BY_SUFFIX.get(path.suffix.lower())) or (backend := _tabular_backend(path)):
        return backend
    raise LoadError(f"{path} is not a model: expected {FORMATS}")


def may_be_text(path: Path, settings: ModelSettings) -> bool:
    is_onnx = path.suffix.lower() == ".onnx"
    return path.name in text_files.MAIN_FILES or (is_onnx and backend_for(path, settings) != _ONNX)


def is_for_triton(script: Path) -> bool:
    """A file that also has a `Model` is Carpool's, unless it imports Triton's module."""
    with suppress(OSError):
        source = script.read_bytes()
        is_ours = b"carpool" in source and re.search(rb"(?m)^class Model\b", source)
        needs_triton = b"triton_python_backend_utils" in source
        return b"TritonPythonModel" in source and (needs_triton or not is_ours)
    return False


def may_be_booster(path: Path) -> bool:
    """Of a .json or .txt file. One that cannot be read yet may be, and its load says why not."""
    start = b""
    with suppress(OSError), path.open("rb") as file:
        start = file.read(4096).removeprefix(codecs.BOM_UTF8)
    return not start or bool(_A_BOOSTER.match(start))


def _tabular_backend(path: Path) -> Backend | None:
    if path.name == MLMODEL:
        from carpool_server.backends.tabular.mlmodel import MlModel

        saved = MlModel.read(path)
        return _BOOSTER if saved.is_booster else replace(_PICKLE, knows_state=bool(saved.flavor))
    suffix = path.suffix.lower()
    if suffix in (".json", ".txt"):  # Most such files are something else.
        return _BOOSTER if may_be_booster(path) else None
    return _PICKLE if suffix in PICKLE_SUFFIXES else _BOOSTER if suffix == ".ubj" else None


def _check_downloaded(path: Path) -> None:
    if path.is_dir():
        return
    with path.open("rb") as file:
        start = file.read(64)
    if not start:
        raise LoadError(f"{path.name} is empty")
    if start.startswith(b"version https://git-lfs."):
        raise LoadError(f"{path.name} is a Git LFS pointer, not the model: run `git lfs pull`")


def _import_for_operators(name: str) -> None:
    try:
        importlib.import_module(name)
    except Exception as error:
        raise LoadError(f"cannot import {name!r}, which `imports` lists: {error}") from error
