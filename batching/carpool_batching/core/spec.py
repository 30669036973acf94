"""What a session takes and gives, and the check of a request against it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES
from carpool_batching.core.errors import InvalidInput
from carpool_batching.core.layout import Layout, TensorInfo
from carpool_batching.core.measure import Measure


@dataclass(frozen=True, init=False)
class TensorSpec:
    """The dtype and shape of one input or output.

    In `shape`, `None` or -1 is a free dimension, and so is a string, which also names it:
    dimensions of one name are taken to be equal. A shape of `None` has any rank. `max_shape`
    bounds free dimensions. An `optional` input may be left out.
    """

    dtype: str
    shape: tuple[int | None, ...] | None
    dim_names: tuple[str | None, ...]
    max_shape: tuple[int | None, ...] | None
    optional: bool

    def __init__(
        self,
        dtype: npt.DTypeLike,
        shape: Sequence[int | str | None] | None,
        *,
        max_shape: Sequence[int | None] | None = None,
        optional: bool = False,
    ) -> None:
        if not isinstance(dtype, str):
            dtype = "string" if dtype is str else np.dtype(dtype).name
        if dtype not in NUMPY_DTYPES:
            raise ValueError(f"unknown dtype {dtype!r}; choose from {', '.join(NUMPY_DTYPES)}")
        dims = () if shape is None else _checked_dims(shape)
        if max_shape is not None and (shape is None or len(max_shape) != len(dims)):
            raise ValueError(f"max_shape {list(max_shape)} needs one entry for each dimension")
        sizes = tuple(None if isinstance(dim, str) else dim for dim in dims)
        vars(self).update(
            dtype=dtype,
            shape=None if shape is None else sizes,
            dim_names=tuple(dim if isinstance(dim, str) else None for dim in dims),
            max_shape=None if max_shape is None else _checked_dims(max_shape),
            optional=optional,
        )

    @property
    def dims(self) -> tuple[int | str | None, ...] | None:
        """The shape as it was given, with the names of its free dimensions."""
        if self.shape is None:
            return None
        return tuple(name or size for name, size in zip(self.dim_names, self.shape, strict=True))

    @property
    def has_rows(self) -> bool:
        """Whether the leading dimension is free."""
        return bool(self.shape) and self.shape is not None and self.shape[0] is None

    def accepts_dtype(self, dtype: str) -> bool:
        """Text and bytes stand in for each other, since most protocols have one type for both."""
        return dtype == self.dtype or {dtype, self.dtype} <= STRING_DTYPES

    def accepts_shape(self, shape: Sequence[int]) -> bool:
        return self.shape is None or (
            len(shape) == len(self.shape)
            and all(wanted in (None, size) for wanted, size in zip(self.shape, shape, strict=True))
        )

    def shape_text(self) -> str:
        if self.dims is None:
            return "[...]"
        return f"[{', '.join('?' if dim is None else str(dim) for dim in self.dims)}]"

    def __str__(self) -> str:
        return self.dtype + self.shape_text()


@dataclass(frozen=True)
class SessionSpec:
    """The inputs and outputs of a session.

    `strict_shapes` is off where the framework treats declared shapes as hints. `stateful` says
    that a run has side effects, so it is never repeated or made up, nor merged by default.
    `method` is the kind of call that the model's author declared, where the format has one.
    """

    inputs: Mapping[str, TensorSpec]
    outputs: Mapping[str, TensorSpec]
    strict_shapes: bool = field(default=True, kw_only=True)
    stateful: bool = field(default=False, kw_only=True)
    method: str = field(default="", kw_only=True)
    streams: bool = field(default=False, kw_only=True)
    """Whether a request gets any number of replies."""
    takes_sequence_id: bool = field(default=False, kw_only=True)
    """Whether it keeps the state of sequences itself, and is told of each step by parameters."""
    listed_rows: int = field(default=0, kw_only=True)
    """For a model that takes a list of requests, the most rows in them all; 0 if it has no rows."""
    lists_several: bool = field(default=False, kw_only=True)
    """Whether that list may have more than one."""
    is_table: bool = field(default=False, kw_only=True)
    """Whether the inputs are a table's columns: text may have gaps, and other columns may come."""
    examples: Mapping[str, Sequence[Any]] = field(default_factory=dict, kw_only=True, compare=False)
    """Rows that it is known to take, as lists by input. Made-up inputs come from them."""
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict, kw_only=True)
    """By output, where the model itself has them."""
    note: str = field(default="", kw_only=True)
    """What people should know of how it runs, in a sentence."""
    measure: Measure | None = field(default=None, kw_only=True, compare=False)
    """With one, rows of strings are queued by their lengths."""

    @property
    def required(self) -> dict[str, TensorSpec]:
        """The inputs that cannot be left out."""
        return {name: x for name, x in self.inputs.items() if not x.optional}

    @property
    def only_input(self) -> str | None:
        """The input that values without a name are for, if that is clear."""
        names = self.required or self.inputs
        return next(iter(names)) if len(names) == 1 else None

    def without(self, inputs: Collection[str]) -> Self:
        return replace(
            self,
            inputs={name: x for name, x in self.inputs.items() if name not in inputs},
            examples={name: x for name, x in self.examples.items() if name not in inputs},
        )

    def why_not_batchable(self) -> str | None:
        """Says what keeps requests from being merged; `None` if rows are declared independent."""
        if self.stateful:
            return "it is stateful"
        if not (required := self.required):
            return "it has no inputs"
        for name, spec in required.items():
            if not spec.has_rows:
                return f"input {name!r} ({spec}) has no free leading dimension"
        for name, spec in self.outputs.items():
            if spec.shape is not None and not spec.has_rows:
                return f"output {name!r} ({spec}) has no free leading dimension"
        return None

    def check_feeds(self, layout: Layout) -> None:
        """Raises `InvalidInput`, naming the tensor, what came and what was expected."""
        for tensor in layout:
            if tensor.name not in self.inputs:
                raise InvalidInput(
                    f"unknown input {tensor.name!r}; expected {_listed(self.inputs)}"
                )
            self._check_feed(tensor, self.inputs[tensor.name])
        given = {tensor.name for tensor in layout}
        for name, spec in self.required.items():
            if name not in given:
                raise InvalidInput(f"input {name!r} ({spec}) is missing; got {_listed(given)}")

    def resolve_fetches(self, fetches: Sequence[str] | None) -> tuple[str, ...]:
        """Checks the outputs that a caller asked for. Asking for none means all."""
        if not fetches:
            return tuple(self.outputs)
        for name in fetches:
            if name not in self.outputs:
                raise InvalidInput(f"unknown output {name!r}; expected {_listed(self.outputs)}")
        return tuple(fetches)

    def _check_feed(self, tensor: TensorInfo, spec: TensorSpec) -> None:
        name, dtype, shape = tensor
        if not spec.accepts_dtype(dtype):
            raise InvalidInput(f"input {name!r} has dtype {dtype}, expected {spec.dtype}")
        if self.strict_shapes and not spec.accepts_shape(shape):
            raise InvalidInput(
                f"input {name!r} has shape {list(shape)}, expected {spec.shape_text()}"
            )
        for axis, (size, most) in enumerate(zip(shape, spec.max_shape or (), strict=False)):
            if most is not None and size > most:
                raise InvalidInput(
                    f"input {name!r} has shape {list(shape)}, expected at most {most} "
                    f"in dimension {axis}"
                )


def _checked_dims(shape: Sequence[int | str | None]) -> tuple[int | str | None, ...]:
    if isinstance(shape, int | str):
        raise ValueError(f"the shape {shape!r} is not a tuple; write ({shape!r},)")
    for dim in shape:
        if not (isinstance(dim, str | None) or (isinstance(dim, int | np.integer) and dim >= -1)):
            raise ValueError(f"{dim!r} in the shape {list(shape)} is not a size, a name or None")
    return tuple(None if dim == -1 else dim for dim in shape)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, sorted(names))) or "none"
