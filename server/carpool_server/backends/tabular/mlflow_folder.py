"""An MLflow folder's model, with the columns of its signature. Nothing is ever installed."""

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib import metadata
from typing import Any

import pandas as pd

from carpool_batching.core.dtypes import Array
from carpool_batching.core.tables import match_columns
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.tabular.columns import DATES, Column, as_frame
from carpool_server.backends.tabular.mlmodel import MlModel
from carpool_server.backends.tabular.predictor import PREDICTION, Predictor, numbered

_DTYPES = {
    "boolean": "bool",
    "integer": "int32",
    "long": "int64",
    "float": "float32",
    "double": "float64",
    "string": "string",
    "datetime": "string",
    "binary": "bytes",
}


class PythonFunction(Predictor):
    """Any other flavor, through MLflow itself."""

    def __init__(self, saved: MlModel, options: LoadOptions) -> None:
        os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
        from mlflow import pyfunc

        self._model = pyfunc.load_model(str(saved.folder), suppress_warnings=True)
        names = signature_names(saved) or list(options.inputs) or list(options.sample)
        self._tensor = saved.inputs[0].get("tensor-spec") if len(saved.inputs) == 1 else None
        self.has_names = not self._tensor
        if self._tensor and len(self._tensor["shape"]) == 2:
            self.columns = [Column(name, "float64") for name in numbered(self._tensor["shape"][1])]
        elif names and not any("tensor-spec" in each for each in saved.inputs):
            self.columns = [Column(name, is_guess=True) for name in names]
        else:
            raise LoadError(
                "its MLmodel has no signature of columns or of one matrix; list the columns as "
                "[inputs.NAME] with a dtype, or give a file of rows as warmup.samples"
            )

    def predict(
        self, feeds: Mapping[str, Array], rows: int, wanted: Collection[str]
    ) -> Mapping[str, Any]:
        frame = as_frame(self.columns, feeds, rows)
        answer = self._model.predict(
            frame.to_numpy(self._tensor["dtype"]) if self._tensor else frame
        )
        if isinstance(answer, list) and answer and isinstance(answer[0], dict):
            answer = pd.DataFrame(answer)
        if isinstance(answer, pd.DataFrame | dict):
            return {str(name): values for name, values in answer.items()}
        return {PREDICTION: answer}


def signature_names(saved: MlModel) -> list[str]:
    return [str(each["name"]) for each in saved.inputs if "name" in each]


def with_signature(predictor: Predictor, saved: MlModel) -> None:
    """Gives the columns the types of the signature, and the values of the input example."""
    declared = {str(each["name"]): each for each in saved.inputs if "name" in each}
    names = match_columns(declared, [column.name for column in predictor.columns])
    example, columns = saved.example, []
    for column in predictor.columns:
        if (given := declared.get(names.get(column.name, ""))) and not column.is_dropped:
            column = _typed(column, given, isinstance(predictor, PythonFunction))
        shown = [x for x in example.get(names.get(column.name, column.name), ()) if not pd.isna(x)]
        columns.append(replace(column, values=column.values or tuple(shown)))
    predictor.columns = columns


def missing_requirements(saved: MlModel) -> list[str]:
    file = saved.folder / "requirements.txt"
    missing = []
    for line in file.read_text("utf-8-sig", "replace").splitlines() if file.is_file() else ():
        if name := re.match(r"[A-Za-z0-9][A-Za-z0-9._-]*", line):
            is_needless = saved.flavor and name[0].lower().startswith("mlflow")
            if not is_needless and not any(metadata.distributions(name=name[0])):
                missing.append(line.partition("#")[0].strip())
    return missing


def _typed(column: Column, given: Mapping[str, Any], is_enforced: bool) -> Column:
    kind = given.get("type")
    if kind not in _DTYPES:
        if column.dtype:
            return column
        raise LoadError(f"column {column.name!r} is of the type {kind!r}, which is not a table's")
    dtype, stored = _DTYPES[kind], column.pandas_dtype
    if kind == "datetime":
        return replace(column, dtype=dtype, pandas_dtype=DATES, values=(), span=None)
    # MLflow calls a column with gaps optional, and only a float can hold one.
    if dtype not in ("string", "bytes", "float32") and not given.get("required", True):
        dtype = column.dtype if is_enforced and column.dtype else "float64"
    if column.dtype and column.is_text != (dtype in ("string", "bytes")):
        column = replace(column, values=(), span=None)
    if column.is_guess and dtype == "string" and stored is None:
        stored = object if is_enforced else pd.StringDtype("python", na_value=float("nan"))
    return replace(column, dtype=dtype, is_guess=False, pandas_dtype=stored)
