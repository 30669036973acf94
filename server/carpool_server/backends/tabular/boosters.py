"""XGBoost's and LightGBM's own files. They are data, and predicting releases the GIL."""

import codecs
import json
import re
from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd

from carpool_batching.core.dtypes import Array
from carpool_server.backends.options import LoadError, LoadOptions
from carpool_server.backends.tabular.columns import CODES, Column, CutShort
from carpool_server.backends.tabular.predictor import (
    PREDICTION,
    PROBABILITIES,
    Predictor,
    classified,
    numbered,
)

_SPAN = re.compile(r"\[(.+):(.+)\]")


class _Booster(Predictor):
    """It takes one matrix, in which a category is its place among those of training."""

    scores_as_prediction = False
    """Whether `prediction` is what `Booster.predict` gives, even for a classifier."""

    def __init__(self, columns: Sequence[Column], has_names: bool) -> None:
        self.columns, self.has_names = columns, has_names
        self._coded = {column.name for column in columns if column.pandas_dtype is not None}

    def predict(
        self, feeds: Mapping[str, Array], rows: int, wanted: Collection[str]
    ) -> Mapping[str, Any]:
        matrix = np.empty((rows, len(self.columns)))
        for index, column in enumerate(self.columns):
            values = feeds[column.name]
            matrix[:, index] = column.codes(values) if column.name in self._coded else values
        return self._outputs(matrix)

    def predict_matrix(self, matrix: Array, wanted: Collection[str]) -> Mapping[str, Any]:
        return super().predict_matrix(matrix, wanted) if self._coded else self._outputs(matrix)

    @abstractmethod
    def _scores(self, matrix: Array) -> Array: ...

    def _classified(self, scores: Array) -> dict[str, Array]:
        return classified(scores)

    def _outputs(self, matrix: Array) -> Mapping[str, Array]:
        scores = self._scores(matrix)
        outputs = self._classified(scores) if self.has_probabilities else {PREDICTION: scores}
        return {**outputs, PREDICTION: scores} if self.scores_as_prediction else outputs


class XGBoostModel(_Booster):
    def __init__(self, saved: bytes, filename: str, options: LoadOptions) -> None:
        import xgboost

        self._booster = booster = xgboost.Booster({"nthread": options.intra_op_threads})
        try:
            booster.load_model(bytearray(saved.removeprefix(codecs.BOM_UTF8)))
        except xgboost.core.XGBoostError as error:
            raise LoadError(
                f"{filename} is not a model that XGBoost's save_model wrote: {in_a_line(error)}"
            ) from None
        booster.set_param({"nthread": options.intra_op_threads})
        super().__init__(xgboost_columns(booster), bool(booster.feature_names))
        learner = json.loads(booster.save_config())["learner"]
        self._is_linear = learner["gradient_booster"]["name"] == "gblinear"
        objective, sizes = learner["objective"]["name"], learner["learner_model_param"]
        # Its scikit-learn classes stop at the best round, and say what they are.
        wrapper, best = booster.attr("scikit_learn"), booster.attr("best_iteration")
        self._rounds = (0, int(best) + 1 if wrapper and best and not self._is_linear else 0)
        self._gives_margins = objective == "multi:softmax"
        self._has_many_labels = int(sizes.get("num_target", 1)) > 1
        classifies = objective == "binary:logistic" or objective.startswith("multi:")
        self.has_probabilities = "classifier" in wrapper.lower() if wrapper else classifies
        if self.has_probabilities and not self._has_many_labels:
            self.classes = range(max(2, int(sizes["num_class"])))
        self._as_dmatrix: Callable[[Array], Any] = xgboost.DMatrix

    def _scores(self, matrix: Array) -> Array:
        how: dict[str, Any] = {"validate_features": False, "iteration_range": self._rounds}
        scores: Array
        if self._is_linear:
            data = self._as_dmatrix(matrix)
            scores = self._booster.predict(data, output_margin=self._gives_margins, **how)
        else:
            kind = "margin" if self._gives_margins else "value"
            scores = self._booster.inplace_predict(matrix, predict_type=kind, **how)
        return scores

    def _outputs(self, matrix: Array) -> Mapping[str, Array]:
        if not self._gives_margins:
            return super()._outputs(matrix)
        margins = self._scores(matrix)
        powers = np.exp(margins - margins.max(axis=1, keepdims=True))
        return classified(powers / powers.sum(axis=1, keepdims=True))

    def _classified(self, scores: Array) -> dict[str, Array]:
        if self._has_many_labels:
            return {PREDICTION: (scores > 0.5).astype(np.int64), PROBABILITIES: scores}
        return classified(scores)


class LightGbmModel(_Booster):
    def __init__(self, saved: bytes, filename: str, options: LoadOptions) -> None:
        import lightgbm

        text = saved.decode("utf-8-sig", "replace").replace("\r\n", "\n")
        if not text.startswith("tree\n") or "\nend of trees" not in text:
            raise LoadError(f"{filename} is not a whole model that LightGBM's save_model wrote")
        # With the sizes it parses on several threads, where an error ends the process.
        self._booster = booster = lightgbm.Booster(model_str=re.sub("\ntree_sizes=.*", "", text))
        self._threads = options.intra_op_threads
        has_names = booster.feature_name() != [f"Column_{n}" for n in range(booster.num_feature())]
        super().__init__(lightgbm_columns(booster, has_names, options), has_names)
        objective = _header(text, "objective").partition(" ")[0]
        self.has_probabilities = objective in ("binary", "multiclass", "multiclassova")
        if self.has_probabilities:
            self.classes = range(max(2, booster.num_model_per_iteration()))

    def _scores(self, matrix: Array) -> Array:
        return np.asarray(self._booster.predict(matrix, num_threads=self._threads))


def xgboost_columns(booster: Any) -> list[Column]:
    names = booster.feature_names or numbered(booster.num_features())
    saved = json.loads(booster.save_raw("json"))
    trees = saved["learner"]["gradient_booster"]
    model = trees.get("gbtree", trees)["model"]
    splits: dict[int, list[float]] = {}
    for tree in model.get("trees", ())[:200]:
        nodes = zip(
            tree["split_indices"], tree["split_conditions"], tree["left_children"], strict=True
        )
        for index, threshold, child in nodes:
            if child >= 0:
                splits.setdefault(index, []).append(threshold)
    encodings = model.get("cats", {}).get("enc") or [{"values": []}] * len(names)
    kinds = booster.feature_types or [""] * len(names)
    columns = []
    for index, (name, kind, encoding) in enumerate(zip(names, kinds, encodings, strict=True)):
        if encoding["values"]:
            categories = _xgboost_categories(encoding, saved["version"])
            is_cut = any(isinstance(category, CutShort) for category in categories)
            trained = CODES if is_cut else pd.CategoricalDtype(categories)
            columns.append(
                Column.of_categories(name, categories, pandas_dtype=trained, refuses_new=True)
            )
        elif kind in ("c", "i"):
            columns.append(Column(name, "float64", values=(0, 1)))
        else:
            cuts = splits.get(index)
            columns.append(Column(name, "float64", span=(min(cuts), max(cuts)) if cuts else None))
    return columns


def lightgbm_columns(booster: Any, has_names: bool, options: LoadOptions) -> list[Column]:
    names = booster.feature_name() if has_names else numbered(booster.num_feature())
    text = booster.model_to_string(num_iteration=1)
    infos = _header(text, "feature_infos").split()
    lists = booster.pandas_categorical or []
    places = _places_of_categories(names, infos, lists, text, options) if lists else []
    categories = dict(zip(places, lists, strict=True))
    columns = []
    for index, (name, info) in enumerate(zip(names, infos, strict=True)):
        if index in categories:
            trained = pd.CategoricalDtype(categories[index])
            columns.append(Column.of_categories(name, categories[index], pandas_dtype=trained))
        elif span := _SPAN.fullmatch(info):
            columns.append(Column(name, "float64", span=(float(span[1]), float(span[2]))))
        else:
            codes = [int(code) for code in info.split(":") if code.isdecimal()]
            columns.append(Column(name, "float64", values=tuple(codes)))
    return columns


def in_a_line(error: BaseException) -> str:
    """Without XGBoost's time, source file and stack, or scikit-learn's paragraph of advice."""
    line = str(error).strip().partition("\n")[0]
    return re.sub(r"^\[[0-9:]+\] \S+ ", "", line)[:300]


def _header(text: str, key: str) -> str:
    found = re.search(rf"^{key}=(.*)$", text, re.MULTILINE)
    return found[1] if found else ""


def _places_of_categories(
    names: Sequence[str],
    infos: Sequence[str],
    lists: Sequence[Sequence[Any]],
    text: str,
    options: LoadOptions,
) -> Sequence[int]:
    """The file lists the categories of pandas' categorical columns, but not whose they are.

    Those are usually the categorical features, but an ordered one is trained on as a number.
    """
    listed = re.search(r"^\[categorical_feature: ([0-9,]+)\]", text, re.MULTILINE)
    features = {int(n) for n in listed[1].split(",")} if listed else set()
    features |= {n for n, info in enumerate(infos) if info != "none" and not _SPAN.fullmatch(info)}
    told = {n for n, name in enumerate(names) if options.is_text(name)}
    like_codes = {f"[0:{len(categories) - 1}]" for categories in lists}
    possible = features | {n for n, info in enumerate(infos) if info in like_codes}
    for places in (features | told, told, possible):
        if len(places) == len(lists):
            return sorted(places)
    raise LoadError(
        f"the model has categories for {len(lists)} columns, and does not say which; under "
        '[inputs.NAME] set dtype = "string" for each, or give a file of rows as warmup.samples'
    )


def _xgboost_categories(encoding: Mapping[str, Any], version: Sequence[int]) -> list[Any]:
    """Up to 3.2 XGBoost counts pandas' names in characters, and keeps only that many bytes."""
    if "offsets" not in encoding:
        return list(encoding["values"])
    data, bounds = bytes(n % 256 for n in encoding["values"]), list(pairwise(encoding["offsets"]))
    if data.isascii() or tuple(version[:2]) > (3, 2):
        return [data[start:end].decode() for start, end in bounds]
    text = data.decode(errors="ignore")
    return [
        text[start:end] if end <= len(text) else CutShort(text[start:].ljust(end - start, "\0"))
        for start, end in bounds
    ]
