"""A result's outputs as the caller asked for them: in its order, and some as their top classes."""

import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from carpool_batching import InvalidInput, Result
from carpool_batching.core.dtypes import STRING_DTYPES, Array
from carpool_batching.core.layout import Buffer, Layout, TensorInfo
from carpool_server.protocols.common.buffers import strings_buffer
from carpool_server.protocols.kserve.describe import has_batch_dimension
from carpool_server.protocols.kserve.inference import Inference
from carpool_server.serving.gateway import Header
from carpool_server.serving.served import ServedVersion
from carpool_server.serving.spare_ones import without_spare_ones

# Each class is a Python string, made on a thread that others are waiting for.
_MAX_CLASSES = 2**20


def reply_layout(header: Header, layout: Layout, version: ServedVersion) -> Layout:
    """A caller that sends [N, 1] for [N] expects its answers so too, as Triton gives them."""
    if header.spare_ones and _sends_columns(header, version):
        return tuple(t._replace(shape=(*t.shape, 1)) if len(t.shape) == 1 else t for t in layout)
    return layout


def _sends_columns(header: Header, version: ServedVersion) -> bool:
    fed = without_spare_ones(header.layout, version, header.signature)
    return any(own.shape and own != sent for own, sent in zip(fed, header.layout, strict=True))


def requested_outputs(
    inference: Inference, result: Result, version: ServedVersion
) -> list[tuple[TensorInfo, Buffer]]:
    layout = reply_layout(inference.header, result.layout, version)
    outputs = {t.name: (t, buffer) for t, buffer in zip(layout, result.buffers, strict=True)}
    for name, count in inference.classes.items():
        if name not in outputs:  # One of many replies need not have every output.
            continue
        tensor, buffer = outputs[name]
        if tensor.dtype in (*STRING_DTYPES, "bool", "complex64", "complex128"):
            raise InvalidInput(f"output {name!r} is {tensor.dtype}; classification needs scores")
        by_row = has_batch_dimension(version, inference.header.signature)
        rows = tensor.shape[:1] if by_row and len(tensor.shape) > 1 else ()
        width = math.prod(tensor.shape[len(rows) :])
        top = TensorInfo(name, "string", (*rows, min(count, width)))
        if top.size > _MAX_CLASSES:
            raise InvalidInput(
                f"output {name!r} would have {top.size} classes in all; the most is {_MAX_CLASSES}"
            )
        scores = tensor.view(buffer).reshape(math.prod(rows), width)
        names = version.settings.class_names.get(name, ())
        outputs[name] = top, _top_classes(scores, top.shape[-1], names)
    return [outputs[name] for name in result.names]


def reply_parameters(result: Result) -> dict[str, Any]:
    return dict(json.loads(result.parameters)) if result.parameters else {}


def _top_classes(scores: Array, count: int, names: Sequence[str]) -> Buffer:
    """`score:index[:name]` for each row's best. Of equal scores the first wins; NaN is last."""
    if not scores.size:  # Nothing bounds its rows, and numpy would number them all.
        return strings_buffer(())
    whole = scores.dtype.kind in "iu"
    if not whole:
        scores = scores.astype(np.float64)
    indices = np.argsort(~scores if whole else -scores, kind="stable")[:, :count]
    best = np.take_along_axis(scores, indices, 1)
    return strings_buffer(
        f"{score:{'d' if whole else 'f'}}:{i}"
        + (f":{names[i]}" if i < len(names) and names[i] else "")
        for score, i in zip(best.ravel().tolist(), indices.ravel().tolist(), strict=True)
    )
