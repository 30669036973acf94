"""Anything with scikit-learn's `predict`, from a .joblib, .pkl or .skops file."""

import warnings
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import sklearn
from sklearn.exceptions import InconsistentVersionWarning, NotFittedError
from sklearn.feature_extraction import DictVectorizer
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from carpool_batching.core.dtypes import Array
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.python.imports import active_package, working_for
from carpool_server.backends.tabular.boosters import in_a_line
from carpool_server.backends.tabular.columns import CODES, Column, as_frame
from carpool_server.backends.tabular.estimator_columns import (
    Reader,
    first_step,
    leading_code,
    names_and_width,
    takes_documents,
    unwrapped,
)
from carpool_server.backends.tabular.own_code import OwnCode
from carpool_server.backends.tabular.predictor import PREDICTION, PROBABILITIES, Predictor, numbered
from carpool_server.backends.tabular.probing import as_told


class Estimator(Predictor):
    def __init__(
        self, model: Any, options: LoadOptions, names: Sequence[str] = (), method: str = "predict"
    ) -> None:
        """`names` are those of its columns, in case it does not have them itself."""
        own, width = names_and_width(model)
        code, later = leading_code(model)
        # Such code may not record them.
        passed = names_and_width(later[0])[0] if code else []
        first = next(filter(None, (names_and_width(step)[0] for step in code)), passed)
        is_guess = not own and not names
        own = own or (list(names or first) if first else [])
        self.takes_documents = takes_documents(model)
        self._takes_records = isinstance(first_step(model), DictVectorizer)
        # It warns of names that it was not fitted with.
        self._takes_frame = not self.takes_documents and bool(own or (names and width is None))
        if not own and width is None and not self.takes_documents:
            names = names or list(options.inputs) or list(options.sample)
            self._takes_frame = bool(names)
            if not names:
                raise LoadError(
                    "the model does not say what its columns are; list them in order as "
                    "[inputs.NAME] with a dtype, or give a file of rows as warmup.samples"
                )
        names = own or (names if len(names) == (width or len(names)) else ())
        self.has_names = bool(names)
        self.columns = Reader(options).columns([model], names or numbered(width or 1))
        if passed:
            self._look_past(code, Reader(options).columns(later, passed), options, is_guess)
        # XGBoost takes codes only in a plain matrix.
        self._takes_frame &= not any(column.pandas_dtype is CODES for column in self.columns)
        self.has_probabilities = hasattr(model, "predict_proba")
        classes = getattr(model, "classes_", None)
        self.classes = classes.tolist() if isinstance(classes, np.ndarray) else ()
        self._method, self._package = method, active_package.get()
        # Both outputs then share one pass through the transformers.
        model = unwrapped(model)
        steps = [step for _, step in model.steps] if type(model) is Pipeline else [model]
        *self._transformers, self._last = (
            step for step in steps if step not in (None, "passthrough")
        )

    def _look_past(
        self, code: Sequence[Any], later: Sequence[Column], options: LoadOptions, is_guess: bool
    ) -> None:
        used = [column.name for column in later if not column.is_dropped]
        likely = {column.name: column for column in self.columns}
        if is_guess:
            told = [*options.sample, *options.inputs]
            likely |= {name: Column(name) for name in told if name not in likely}
            if options.sample:  # Real rows have every column that it takes.
                likely = {name: column for name, column in likely.items() if name in told}
        own_code = OwnCode(code, used, partial(as_told, options=options))
        self.columns = own_code.inputs(list(likely.values()))

    def predict(
        self, feeds: Mapping[str, Array], rows: int, wanted: Collection[str]
    ) -> Mapping[str, Any]:
        frame = as_frame(self.columns, feeds, rows)
        if self._takes_frame:
            return self._outputs(frame.to_dict("records") if self._takes_records else frame, wanted)
        return self._outputs(frame.iloc[:, 0] if self.takes_documents else frame.to_numpy(), wanted)

    def predict_matrix(self, matrix: Array, wanted: Collection[str]) -> Mapping[str, Any]:
        if self._takes_frame or self.takes_documents or matrix.dtype.kind == "O":
            return super().predict_matrix(matrix, wanted)
        return self._outputs(matrix, wanted)

    def _outputs(self, data: Any, wanted: Collection[str]) -> Mapping[str, Any]:
        methods = {PREDICTION: self._method, PROBABILITIES: "predict_proba"}
        # An `n_jobs` from training would start threads or processes for every batch.
        with joblib.parallel_config("sequential"), working_for(self._package):
            for step in self._transformers:
                data = step.transform(data)
            if type(self._last).__name__.endswith("KMeans"):  # It takes only training's dtype.
                data = data.astype(self._last.cluster_centers_.dtype)
            return {name: getattr(self._last, methods[name])(data) for name in wanted}


def unpickle(path: Path) -> tuple[Any, str]:
    """The object, and a remark if another release of scikit-learn saved it."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InconsistentVersionWarning)
        try:
            model = _read(path)
        except ModuleNotFoundError as error:
            if not (error.name or "").startswith("sklearn."):
                raise
            raise LoadError(f"cannot load {path.name}: {error}{_release(caught, True)}") from None
        except Exception as error:
            if "__main__" in str(error):
                raise LoadError(
                    f"{path.name} needs code from the script that saved it ({in_a_line(error)}); "
                    "move that to a module beside it and save it again, or save it with cloudpickle"
                ) from None
            remark = _release(caught, "sklearn" in str(error))
            cause = f"{type(error).__name__}: {in_a_line(error)}"
            raise LoadError(f"cannot load {path.name}: {cause}{remark}") from None
    return model, _release(caught, False)


def check_is_model(model: Any, filename: str) -> None:
    if not callable(getattr(model, "predict", None)):
        raise LoadError(
            f"{filename} holds a {type(model).__name__}, which has no `predict`; save the fitted "
            "model or pipeline alone, or load it from a model.py"
        )
    if type(model).__module__.startswith("sklearn."):
        try:
            check_is_fitted(model)
        except NotFittedError:
            raise LoadError(
                f"the {type(model).__name__} in {filename} has not been fitted"
            ) from None


def _read(path: Path) -> Any:
    if path.suffix.lower() != ".skops":
        return joblib.load(path)
    from skops import io

    # It is trusted as a pickle is, and by the same rules.
    return io.load(path, trusted=io.get_untrusted_types(file=path))


def _release(caught: Sequence[warnings.WarningMessage], is_suspect: bool) -> str:
    here = f"and this is {sklearn.__version__}"
    for warning in caught:
        if isinstance(warning.message, InconsistentVersionWarning):
            saved = warning.message.original_sklearn_version
            return f"; scikit-learn {saved} saved it, {here}: pip install scikit-learn=={saved}"
    return f"; another release of scikit-learn may have saved it, {here}" if is_suspect else ""
