"""Reads what a fitted estimator does with each column, and so what kind of value it takes.

A column's type comes from the first step that tells. Steps that take any type hand the question on.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

import numpy as np
from sklearn import compose, feature_extraction, feature_selection, impute, pipeline, preprocessing

from carpool_server.backends.options import LoadOptions
from carpool_server.backends.tabular.boosters import lightgbm_columns, xgboost_columns
from carpool_server.backends.tabular.columns import Column, dtype_of

_Columns = list[Column]
_ENCODERS = (preprocessing.OneHotEncoder, preprocessing.OrdinalEncoder, preprocessing.TargetEncoder)
_VECTORIZERS = (feature_extraction.text.CountVectorizer, feature_extraction.text.HashingVectorizer)
# The fitted estimators inside searches, calibrations, ensembles and the like, which get the input.
_INNER = ("best_estimator_", "regressor_", "estimator_", "calibrated_classifiers_", "estimators_")
_WORDS = 64
_TREES = 8


def unwrapped(model: Any) -> Any:
    """The estimator that a search or a frozen wrapper hands everything to."""
    if type(model).__name__ == "FrozenEstimator":
        return unwrapped(model.estimator)
    return unwrapped(model.best_estimator_) if hasattr(model, "best_estimator_") else model


def first_step(model: Any) -> Any:
    model = unwrapped(model)
    if isinstance(model, pipeline.Pipeline):
        return first_step(next((s for _, s in model.steps if not _passes(s)), None))
    return model


def takes_documents(model: Any) -> bool:
    """Whether its input is a list of texts, and no table."""
    step = first_step(model)
    if isinstance(step, pipeline.FeatureUnion):
        return any(takes_documents(part) for _, part in step.transformer_list)
    return isinstance(step, _VECTORIZERS)


class Reader:
    def __init__(self, options: LoadOptions) -> None:
        self._options = options

    def columns(self, steps: Sequence[Any], names: Sequence[str]) -> _Columns:
        """One for each of `names`, which go through `steps` in turn."""
        steps = [step for step in steps if not _passes(step)]
        if not steps:
            return [Column(name) for name in names]
        step, rest = unwrapped(steps[0]), steps[1:]
        if isinstance(step, pipeline.Pipeline):
            return self.columns([*(each for _, each in step.steps), *rest], names)
        if isinstance(step, compose.ColumnTransformer):
            return self._by_parts(step, rest, names)
        if isinstance(step, pipeline.FeatureUnion):
            parts = [part for _, part in step.transformer_list if not _drops(part)]
            return _combined([self.columns([part], names) for part in parts], names)
        if isinstance(step, _ENCODERS):
            return list(map(Column.of_categories, names, step.categories_))
        if isinstance(step, _VECTORIZERS):
            return [Column(name, "string", values=_documents(step), gap="") for name in names]
        if isinstance(step, feature_extraction.DictVectorizer):
            keys = keys_of(step)
            return [
                Column.of_categories(n, keys[n]) if keys.get(n) else Column(n, "float64")
                for n in names
            ]
        if isinstance(step, impute.SimpleImputer):
            return self._imputed(step, rest, names)
        library = type(step).__module__.partition(".")[0]
        if library in ("xgboost", "lightgbm"):
            return _renamed(self._of_booster(step, library), names)
        if _is_own_code(step):
            return self._past_own_code(step, rest, names)
        return self._of_numeric(step, rest, names)

    def _of_booster(self, step: Any, library: str) -> _Columns:
        if library == "xgboost":
            return xgboost_columns(step.get_booster())
        return lightgbm_columns(step.booster_, True, self._options)

    def _of_numeric(self, step: Any, rest: Sequence[Any], names: Sequence[str]) -> _Columns:
        # Histogram gradient boosting encodes its categories itself.
        if (encoder := getattr(step, "_preprocessor", None)) is not None:
            found = self._by_parts(encoder, [], names)
            return [c if c.values else Column(c.name, "float64") for c in found]
        everyone = _inner_estimators(step)
        inner = [e for e in everyone if _width(e) == len(names)]
        if inner and not isinstance(step, feature_selection.SelectorMixin):
            # A forest's trees are all alike.
            read = [e for n, e in enumerate(inner) if n < _TREES or not hasattr(e, "tree_")]
            uses = [self.columns([each], names) for each in read]
            if len(inner) < len(everyone) or getattr(step, "passthrough", False):
                uses.append([Column(name) for name in names])
            return _combined(uses, names)
        spans: Sequence[Any] = _spans(step) or [None] * len(names)
        return [Column(name, "float64", span=span) for name, span in zip(names, spans, strict=True)]

    def _imputed(self, step: Any, rest: Sequence[Any], names: Sequence[str]) -> _Columns:
        later = self._later(rest, names, _names_out(step, names))
        columns = []
        for column, fill in zip(later, step.statistics_.tolist(), strict=True):
            if column.dtype is None or column.is_guess:
                # A constant says nothing, as text is often filled into a column of numbers.
                is_telling = step.strategy != "constant" or step.statistics_.dtype.kind != "O"
                dtype = dtype_of([fill]) if is_telling else column.dtype
                column = replace(column, dtype=dtype, is_guess=not is_telling)
            if column.dtype == "string":
                column = replace(column, values=column.values or (fill,), gap=step.missing_values)
            elif not (column.values or column.span) and isinstance(fill, float) and fill:
                column = replace(column, span=(fill / 2, fill * 3 / 2))
            columns.append(replace(column, is_dropped=False))
        return columns

    def _by_parts(self, step: Any, rest: Sequence[Any], names: Sequence[str]) -> _Columns:
        found = []
        for part_name, part, _ in step.transformers_:
            own = [names[index] for index in step._transformer_to_input_indices[part_name]]
            if _drops(part) or not own:
                continue
            columns = self.columns([part], own)
            if rest and any(column.dtype is None for column in columns):
                columns = _combined([columns, self._handed_on(step, part_name, rest, own)], own)
            found.append(columns)
        return _combined(found, names)

    def _handed_on(self, step: Any, part: str, rest: Sequence[Any], own: list[str]) -> _Columns:
        """What the later steps make of a part's columns, if it gives one for each that it takes."""
        places = step.output_indices_[part]
        width = max(each.stop for each in step.output_indices_.values())
        if places.stop - places.start != len(own):
            return []
        later = self.columns(rest, _names_in(rest[0]) or [str(n) for n in range(width)])
        is_plain = _passes(step.named_transformers_[part])
        return [
            replace(c, name=name, is_dropped=False, is_guess=c.is_guess or not is_plain)
            for name, c in zip(own, later[places], strict=False)
        ]

    def _past_own_code(self, step: Any, rest: Sequence[Any], names: Sequence[str]) -> _Columns:
        """Such code usually keeps a column's name and type, which a run then has to bear out."""
        later = self._later(rest, names, _names_out(step, names))
        return [replace(c, is_guess=True, is_dropped=False, pandas_dtype=None) for c in later]

    def _later(self, rest: Sequence[Any], names: Sequence[str], passed: Sequence[str]) -> _Columns:
        if given := next(filter(None, map(_names_in, _up_to_known(rest))), None):
            passed = given
        elif not rest or _width(rest[0]) not in (None, len(passed)):
            return [Column(name) for name in names]
        found = {column.name: column for column in self.columns(rest, passed)}
        return [found.get(name, Column(name)) for name in names]


def leading_code(model: Any) -> tuple[list[Any], list[Any]]:
    """A pipeline's first steps, if they are code of the user's own, and the steps after them."""
    model = unwrapped(model)
    steps = [s for _, s in model.steps if not _passes(s)] if hasattr(model, "steps") else [model]
    if isinstance(steps[0], pipeline.Pipeline):
        own, later = leading_code(steps[0])
        return own, later + steps[1:]
    count = len(list(takewhile(_is_own_code, steps[:-1])))
    return steps[:count], steps[count:]


def keys_of(vectorizer: Any) -> dict[str, list[str]]:
    """A `DictVectorizer`'s, each with its categories."""
    keys: dict[str, list[str]] = {}
    for feature in vectorizer.feature_names_:
        key, is_text, category = str(feature).partition(vectorizer.separator)
        keys.setdefault(key, []).extend([category] if is_text else [])
    return keys


def names_and_width(model: Any) -> tuple[list[str], int | None]:
    step = first_step(model)
    names = _names_in(model)
    if type(step).__module__.startswith("lightgbm") and names[:1] == ["Column_0"]:
        names = []
    if isinstance(step, feature_extraction.DictVectorizer):
        names = list(keys_of(step))
    return names, _width(model)


def _is_own_code(step: Any) -> bool:
    library = type(step).__module__.partition(".")[0]
    is_known = library in ("sklearn", "xgboost", "lightgbm")
    return not is_known or isinstance(step, preprocessing.FunctionTransformer)


def _up_to_known(steps: Sequence[Any]) -> Sequence[Any]:
    return steps[: len(list(takewhile(_is_own_code, steps))) + 1]


def _names_in(step: Any) -> list[str]:
    names = getattr(first_step(step), "feature_names_in_", None)
    return [] if names is None else [str(name) for name in names]


def _width(step: Any) -> int | None:
    return getattr(first_step(step), "n_features_in_", None)


def _names_out(step: Any, names: Sequence[str]) -> Sequence[str]:
    if isinstance(step, impute.SimpleImputer):
        return [str(name) for name in step.get_feature_names_out(_names_in(step) or names)]
    return names


def _passes(step: Any) -> bool:
    is_identity = isinstance(step, preprocessing.FunctionTransformer) and step.func is None
    return is_identity or step is None or (isinstance(step, str) and step == "passthrough")


def _drops(step: Any) -> bool:
    return isinstance(step, str) and step == "drop"


def _inner_estimators(step: Any) -> list[Any]:
    for attribute in _INNER:
        inner = getattr(step, attribute, None)
        if attribute == "calibrated_classifiers_" and inner:
            inner = [each.estimator for each in inner]
        each = inner if isinstance(inner, list) else [inner]
        if any(map(_width, each)):
            return each
    return []


def _spans(step: Any) -> list[tuple[float, float]]:
    if isinstance(step, preprocessing.MinMaxScaler):
        low, high = step.data_min_, step.data_max_
    elif isinstance(step, preprocessing.StandardScaler | preprocessing.RobustScaler):
        middle = getattr(step, "mean_", getattr(step, "center_", None))
        if middle is None or step.scale_ is None:
            return []
        low, high = middle - step.scale_, middle + step.scale_
    elif hasattr(step, "tree_"):
        cuts = [step.tree_.threshold[step.tree_.feature == n] for n in range(step.n_features_in_)]
        return [(x.min(), x.max()) if x.size else (0.0, 1.0) for x in cuts]
    elif (points := getattr(step, "support_vectors_", getattr(step, "_fit_X", None))) is not None:
        if not isinstance(points, np.ndarray) or not points.size:
            return []
        low, high = points.min(axis=0), points.max(axis=0)
    else:
        return []
    return list(zip(low.tolist(), high.tolist(), strict=True))


def _documents(vectorizer: Any) -> tuple[str, ...]:
    words = list(getattr(vectorizer, "vocabulary_", ()))[:_WORDS]
    return tuple(" ".join(words[start : start + 4]) for start in range(0, len(words), 2))


def _renamed(columns: _Columns, names: Sequence[str]) -> _Columns:
    return [replace(column, name=name) for column, name in zip(columns, names, strict=True)]


def _combined(uses: Sequence[_Columns], names: Sequence[str]) -> _Columns:
    """Of the uses of a column, the one that says most. One that nothing uses is dropped."""
    best = {name: Column(name, is_dropped=True) for name in names}

    def worth(c: Column) -> tuple[bool, ...]:
        return not c.is_dropped, bool(c.dtype), not c.is_guess, bool(c.values), bool(c.span)

    for column in (column for use in uses for column in use):
        best[column.name] = max(best[column.name], column, key=worth)
    return list(best.values())
