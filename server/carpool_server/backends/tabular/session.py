"""A predictor as sessions: one of columns by name, one of a matrix, or both."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from carpool_batching import (
    DEFAULT_OPTIONS,
    InvalidInput,
    RunOptions,
    Session,
    SessionSpec,
    Tensors,
    TensorSpec,
)
from carpool_batching.core.dtypes import NUMPY_DTYPES, Array, as_strings
from carpool_batching.core.session import refuse_targets
from carpool_batching.core.tables import MATRIX_INPUT, MATRIX_SIGNATURE, MISSING_TEXT
from carpool_server.backends.options import DEFAULT_SIGNATURE
from carpool_server.backends.outputs import conform_output, model_fault
from carpool_server.backends.tabular.boosters import in_a_line
from carpool_server.backends.tabular.predictor import PREDICTION, PROBABILITIES, Predictor
from carpool_server.common.names import listed

ROWS = "rows"


class TableSession(Session):
    spec: SessionSpec

    def __init__(self, predictor: Predictor, spec: SessionSpec, is_matrix: bool) -> None:
        self.spec = spec
        self._predictor = predictor
        self._is_matrix = is_matrix

    def run(
        self,
        feeds: Tensors,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        options: RunOptions = DEFAULT_OPTIONS,
    ) -> Tensors:
        refuse_targets(targets)
        declared = {name: self.spec.outputs[name] for name in fetches or self.spec.outputs}
        rows = _rows(feeds)
        if not rows:  # The libraries refuse an empty table.
            return {name: _empty(tensor) for name, tensor in declared.items()}
        # A step may work in place.
        feeds = {name: x if x.flags.behaved else x.copy() for name, x in feeds.items()}
        try:
            with np.errstate(all="ignore"):
                if self._is_matrix:
                    matrix = feeds[MATRIX_INPUT].reshape(rows, -1)
                    answers = self._predictor.predict_matrix(matrix, declared)
                else:
                    answers = self._predictor.predict(feeds, rows, declared)
        except ValueError as error:  # How all these libraries refuse a value.
            raise InvalidInput(_refusal(error, feeds)) from None
        outputs = {name: conform_output(name, answers[name], x) for name, x in declared.items()}
        for name, array in outputs.items():
            if array.shape[:1] != (rows,):
                raise model_fault(f"the model gave {name!r} of {list(array.shape)} for {rows} rows")
        return outputs


def sessions_of(
    predictor: Predictor, examples: Mapping[str, Array], trial: Mapping[str, Array]
) -> dict[str, Session]:
    """Callers are shown `examples`. `trial` is rows that the model takes, if any are known."""
    outputs = _outputs(predictor, trial)
    has_classes = PROBABILITIES in outputs and len(predictor.classes)
    names = {PROBABILITIES: list(map(str, predictor.classes))} if has_classes else {}
    used = [column for column in predictor.columns if not column.is_dropped]
    by_name = SessionSpec(
        {column.name: TensorSpec(column.dtype or "float64", [ROWS]) for column in used},
        outputs,
        is_table=True,
        examples={name: values.tolist() for name, values in examples.items()},
        class_names=names,
    )
    is_text = any(column.is_text for column in used)
    width = len(predictor.columns)
    filler = np.full(_rows(examples), "" if is_text else 0.0, object if is_text else float)
    matrix = np.stack([examples.get(c.name, filler) for c in predictor.columns], axis=1)
    shape: list[str | int] = [ROWS] if is_text and width == 1 else [ROWS, width]
    whole = replace(
        by_name,
        inputs={MATRIX_INPUT: TensorSpec("string" if is_text else "float64", shape)},
        examples={MATRIX_INPUT: matrix.tolist()} if examples else {},
    )
    if not predictor.has_names:
        return {DEFAULT_SIGNATURE: TableSession(predictor, whole, True)}
    sessions: dict[str, Session] = {DEFAULT_SIGNATURE: TableSession(predictor, by_name, False)}
    if not is_text:
        sessions[MATRIX_SIGNATURE] = TableSession(predictor, whole, True)
    return sessions


def _outputs(predictor: Predictor, trial: Mapping[str, Array]) -> dict[str, TensorSpec]:
    wanted = [PREDICTION, PROBABILITIES] if predictor.has_probabilities else [PREDICTION]
    if trial:
        with np.errstate(all="ignore"):
            answers = predictor.predict(trial, _rows(trial), wanted)
        # A model with several targets has a list of probabilities, which no tensor can hold.
        return {
            name: _spec_of(name, np.asarray(values))
            for name, values in answers.items()
            if not (name == PROBABILITIES and isinstance(values, list))
        }
    if not len(predictor.classes):
        return {PREDICTION: TensorSpec("float64", None)}
    both = {
        PREDICTION: _spec_of(PREDICTION, np.asarray(predictor.classes)),
        PROBABILITIES: TensorSpec("float64", [ROWS, len(predictor.classes)]),
    }
    return {name: both[name] for name in wanted}


def _spec_of(name: str, array: Array) -> TensorSpec:
    if array.dtype.kind == "O" and not isinstance(array.flat[0], str):
        array = np.array(array.tolist())
    if array.dtype.kind in "OUT":
        as_strings(name, array, "string")
        return TensorSpec("string", [ROWS, *array.shape[1:]])
    return TensorSpec(array.dtype, [ROWS, *array.shape[1:]])


def _rows(feeds: Mapping[str, Array]) -> int:
    lengths = {name: len(values) for name, values in feeds.items()}
    if len(set(lengths.values())) > 1:
        most, least = max(lengths, key=lengths.__getitem__), min(lengths, key=lengths.__getitem__)
        raise InvalidInput(
            f"input {least!r} has {lengths[least]} rows, expected {lengths[most]} as in {most!r}"
        )
    return max(lengths.values(), default=0)


def _empty(tensor: TensorSpec) -> Array:
    return np.empty([size or 0 for size in tensor.shape or [0]], NUMPY_DTYPES[tensor.dtype])


def _refusal(error: ValueError, feeds: Tensors) -> str:
    def has_gaps(values: Any) -> bool:
        is_text = values.dtype.kind == "O"
        return (
            MISSING_TEXT in values.ravel().tolist() if is_text else bool((values != values).any())
        )

    cause = in_a_line(error).rstrip(".")
    gaps = [name for name, values in feeds.items() if "nan" in cause.lower() and has_gaps(values)]
    where = f" (a value is missing in {listed(gaps)})" if gaps else ""
    return f"the model refused the input: {cause}{where}"
