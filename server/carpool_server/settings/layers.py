"""Combines a model's settings from several places, key by key.

Each layer must be valid alone, so a fault is always in one file. Where keys that depend on each
other come from different layers, the less specific gives way, so valid layers always combine.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from carpool_server.settings.errors import SettingsError, explain
from carpool_server.settings.fields import Table
from carpool_server.settings.model import VERSION_POLICIES, ModelSettings
from carpool_server.settings.tensors import bounds_fit, reshape_fits

TableT = TypeVar("TableT", bound=Table)
Values = dict[str, Any]


@dataclass(frozen=True)
class Layer:
    """Settings from one place, as nested dicts shaped like the TOML file."""

    origin: Path | str
    """The file, which relative paths start from, or words such as "the command line"."""
    values: Mapping[str, Any]

    def check(self, table: type[TableT]) -> TableT:
        folder = self.origin.parent if isinstance(self.origin, Path) else None
        try:
            return table.model_validate(self.values, context=folder)
        except ValidationError as error:
            raise SettingsError(f"{self.origin}: {explain(error.errors()[0], table)}") from None


def combine(layers: Iterable[ModelSettings]) -> ModelSettings:
    """Merges the keys that each layer sets. The least specific layer comes first."""
    merged: Values = {}
    for layer in layers:
        given = layer.model_dump(exclude_unset=True, include=set(ModelSettings.model_fields))
        _yield_batch_sizes(merged.get("batching", {}), given.get("batching", {}))
        _yield_version_policy(merged.get("versions", {}), given.get("versions", {}))
        for side in ("inputs", "outputs"):
            for name, tensor in given.get(side, {}).items():
                _yield_shapes(merged.get(side, {}).get(name, {}), tensor)
        merged = _merge(merged, given)
    return ModelSettings.model_validate(merged)


def _merge(base: Values, over: Values) -> Values:
    merged = dict(base)
    for key, value in over.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


def _yield_batch_sizes(base: Values, over: Values) -> None:
    if over.get("allowed_batch_sizes"):
        base.pop("max_batch_size", None)
    elif (most := over.get("max_batch_size")) and (allowed := base.get("allowed_batch_sizes")):
        base["allowed_batch_sizes"] = (*(size for size in allowed if size < most), most)


def _yield_version_policy(base: Values, over: Values) -> None:
    if any(over.get(key) for key in VERSION_POLICIES):
        for key in VERSION_POLICIES:
            base.pop(key, None)
    if "traffic" in over:  # Weights mean something only beside each other.
        base.pop("traffic", None)


def _yield_shapes(base: Values, over: Values) -> None:
    if not bounds_fit(over.get("shape"), base.get("max_shape")):
        del base["max_shape"]
    if not bounds_fit(base.get("shape"), over.get("max_shape")):
        del base["shape"]
    if not reshape_fits(over.get("shape", base.get("shape")), base.get("reshape")):
        del base["reshape"]
