"""Holds an output's class names against its width, since one line too many shifts them all."""

import logging
import math
from collections.abc import Sequence

from carpool_batching import SessionSpec
from carpool_server.settings import ModelSettings

logger = logging.getLogger(__name__)


def with_fitting_names(
    settings: ModelSettings, specs: Sequence[SessionSpec], model: str
) -> ModelSettings:
    """Where the settings give none, they are the model's own."""
    shapes = {name: tensor.shape for spec in specs for name, tensor in spec.outputs.items()}
    fitted = {name: tuple(own) for spec in specs for name, own in spec.class_names.items()}
    for output, names in settings.class_names.items():
        fitted[output], problem = _fit(names, _widths(shapes.get(output)))
        if problem:
            logger.warning("Model %s: output %r %s", model, output, problem)
    return settings.model_copy(update={"class_names": fitted})


def _widths(shape: tuple[int | None, ...] | None) -> list[int]:
    """The numbers of classes that it can have: a leading size may or may not be its rows."""
    if shape is None:
        return []
    parts = [shape, shape[1:]] if len(shape) > 1 else [shape]
    return [math.prod(size or 0 for size in part) for part in parts if None not in part]


def _fit(names: tuple[str, ...], widths: list[int]) -> tuple[tuple[str, ...], str]:
    """A blank line is a class without a name only where the count calls for it."""
    filled = tuple(filter(None, names))
    trimmed = names[: max((n for n, name in enumerate(names, 1) if name), default=0)]
    for reading in (trimmed, filled, names):
        if len(reading) in widths:
            return reading, ""
    if not widths:
        return names, "has blank class names, which count as classes" if filled != trimmed else ""
    counts = f"has {widths[-1]} classes and {len(trimmed)} class names"
    if len(trimmed) < widths[-1]:
        return names, f"{counts}, so the last classes have none"
    return (), f"{counts}, so none is used; remove any title or other extra line"
