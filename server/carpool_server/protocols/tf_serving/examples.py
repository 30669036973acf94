"""Classify and Regress: `tf.Example` records go in as one tensor of strings, called `inputs`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from carpool_batching import InvalidInput, Result, SessionSpec
from carpool_batching.core.dtypes import STRING_DTYPES, Array
from carpool_batching.core.layout import Buffer, Layout, TensorInfo
from carpool_server.protocols.common.buffers import encoded_strings, strings_buffer
from carpool_server.protocols.common.limits import check_decoded_size
from carpool_server.protocols.tf_serving import messages
from carpool_server.protocols.tf_serving.apis import (
    CLASSIFY,
    CLASSIFY_METHOD,
    REGRESS,
    REGRESS_METHOD,
)


class Examples(NamedTuple):
    layout: Layout
    buffers: list[Buffer]

    @property
    def rows(self) -> int:
        return self.layout[0].size


class Method(NamedTuple):
    api: str
    name: str
    """As a signature or a task of `MultiInference` gives it."""
    outputs: tuple[str, ...]
    """A signature needs at least one of these."""
    request: Any
    response: Any
    result_field: str
    """Where the result goes in an `InferenceResult`."""
    result: Callable[[Result, int], dict[str, Any]]

    def fetches(self, spec: SessionSpec) -> tuple[str, ...]:
        """Raises `InvalidInput` for a signature that is not made for this method."""
        fetches = tuple(name for name in self.outputs if name in spec.outputs)
        if "inputs" not in spec.inputs or not fetches:
            raise InvalidInput(
                f"{self.api} needs a signature with the input 'inputs' and the output "
                f"{' or '.join(map(repr, self.outputs))}; this one takes {list(spec.inputs)} "
                f"and gives {list(spec.outputs)}"
            )
        return fetches


def read_examples(given: Any, max_bytes: int) -> Examples:
    """Serializes each example of an `Input` after the context, so that a parser merges the two."""
    kind = given.WhichOneof("kind")
    examples = getattr(given, kind).examples if kind else ()
    if not examples:
        raise InvalidInput("Input is empty")
    context = given.example_list_with_context.context.SerializeToString()
    layout = (TensorInfo("inputs", "bytes", (len(examples),)),)
    check_decoded_size(layout, max_bytes, len(context) * len(examples))
    return Examples(layout, [strings_buffer(context + e.SerializeToString() for e in examples)])


def labels_and_scores(result: Result, rows: int) -> tuple[Array, Array]:
    """Both are [rows, classes]. The one that the model does not give is blank."""
    first = next(iter(result.values()))
    shape = (rows, first.shape[1] if first.ndim == 2 else "classes")
    for name, dtypes in (("classes", STRING_DTYPES), ("scores", {"float32"})):
        if name in result:
            _check_output(result, name, dtypes, shape)
    labels = np.full(first.shape, "", object)
    if "classes" in result:
        texts = [x.decode(errors="replace") for x in encoded_strings(result["classes"].ravel())]
        labels = strings_buffer(texts).reshape(first.shape)
    return labels, result.get("scores", np.zeros(first.shape, np.float32))


def regressed_values(result: Result, rows: int) -> Array:
    _check_output(result, "outputs", {"float32"}, (rows,), (rows, 1))
    return result["outputs"].ravel()


def _check_output(result: Result, name: str, dtypes: Any, *shapes: tuple[object, ...]) -> None:
    _, dtype, shape = next(tensor for tensor in result.layout if tensor.name == name)
    if dtype not in dtypes or shape not in shapes:
        wanted = " or ".join(f"{max(dtypes)}[{', '.join(map(str, each))}]" for each in shapes)
        raise InvalidInput(f"output {name!r} is {dtype}{list(shape)}, expected {wanted}")


def _classifications(result: Result, rows: int) -> dict[str, Any]:
    labels, scores = labels_and_scores(result, rows)
    return {
        "classifications": [
            {"classes": [{"label": k, "score": v} for k, v in zip(*row, strict=True)]}
            for row in zip(labels.tolist(), scores.tolist(), strict=True)
        ]
    }


def _regressions(result: Result, rows: int) -> dict[str, Any]:
    return {"regressions": [{"value": x} for x in regressed_values(result, rows).tolist()]}


CLASSIFICATION = Method(
    CLASSIFY,
    CLASSIFY_METHOD,
    ("classes", "scores"),
    messages.ClassificationRequest,
    messages.ClassificationResponse,
    "classification_result",
    _classifications,
)
REGRESSION = Method(
    REGRESS,
    REGRESS_METHOD,
    ("outputs",),
    messages.RegressionRequest,
    messages.RegressionResponse,
    "regression_result",
    _regressions,
)
