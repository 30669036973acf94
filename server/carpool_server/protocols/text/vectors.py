"""What the routes do to a model's numbers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from carpool_batching import Code, SessionError
from carpool_batching.core.dtypes import Array
from carpool_server.backends.text.maths import sigmoid
from carpool_server.protocols.text import fields
from carpool_server.protocols.text.catalog import TextModel
from carpool_server.protocols.text.errors import BadField


def dimensions(body: Mapping[str, Any], model: TextModel) -> int | None:
    """Ask before a run, to spare it, and again of the version that answered."""
    wanted, shape = fields.count(body, "dimensions"), model.spec.outputs["embedding"].shape
    if wanted and shape and shape[1] and wanted > shape[1]:
        raise BadField("dimensions", f"is {wanted}, but the model gives {shape[1]}")
    return wanted


def finite(values: Array) -> Array:
    """JSON has no NaN, and a ranking with one means nothing."""
    if not np.isfinite(values).all():
        raise SessionError(Code.INTERNAL, "the model gave NaN or infinity")
    return values


def ranked(logits: Array, raw: bool = False) -> list[tuple[int, float]]:
    """Places and scores, best first. It sorts the logits, since a sigmoid ties the highest."""
    scores = finite(logits) if raw else sigmoid(finite(logits).astype(np.float64))
    order = np.argsort(-logits, kind="stable")
    return list(zip(order.tolist(), scores[order].tolist(), strict=True))
