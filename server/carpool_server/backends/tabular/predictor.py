"""What every library's model is to the rest of this backend."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from carpool_batching.core.dtypes import Array
from carpool_server.backends.tabular.columns import Column

PREDICTION = "prediction"
PROBABILITIES = "probabilities"


class Predictor(ABC):
    columns: Sequence[Column]
    """In the model's order. Without names of their own, they are named by number."""
    has_names: bool
    classes: Sequence[Any] = ()
    has_probabilities = False

    @abstractmethod
    def predict(
        self, feeds: Mapping[str, Array], rows: int, wanted: Collection[str]
    ) -> Mapping[str, Any]:
        """At least the `wanted` outputs. `feeds` has an array of `rows` values for each column."""

    def predict_matrix(self, matrix: Array, wanted: Collection[str]) -> Mapping[str, Any]:
        feeds = {column.name: matrix[:, index] for index, column in enumerate(self.columns)}
        return self.predict(feeds, len(matrix), wanted)


def numbered(count: int) -> list[str]:
    return [str(index) for index in range(count)]


def classified(scores: Array) -> dict[str, Array]:
    """From a booster's probabilities: one for each class, or that of the second of two."""
    if scores.ndim == 1:
        both = np.stack([1 - scores, scores], axis=1)
        return {PREDICTION: (scores > 0.5).astype(np.int64), PROBABILITIES: both}
    return {PREDICTION: scores.argmax(axis=1), PROBABILITIES: scores}
