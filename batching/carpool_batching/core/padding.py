"""Pads requests of different lengths to one, and cuts outputs back to each caller's own."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import NUMPY_DTYPES, Array
from carpool_batching.core.errors import Code, InvalidInput, SessionError
from carpool_batching.core.layout import Buffer, Layout, TensorInfo
from carpool_batching.core.options import BatchingOptions
from carpool_batching.core.spec import SessionSpec, TensorSpec


class _Cut(NamedTuple):
    """An output's `axis` is as long as `input_axis` of the input called `source`."""

    axis: int
    source: str
    input_axis: int


class Padding:
    """The `pad` and `trim` tables, checked against a spec. Raises `ValueError` if they misfit.

    An output dimension with the name of a padded one is trimmed without being listed.
    """

    def __init__(self, options: BatchingOptions, spec: SessionSpec | None) -> None:
        self._values = options.pad
        self._trim = options.trim
        self._inputs: Mapping[str, TensorSpec] = spec.inputs if spec else {}
        self._outputs: Mapping[str, TensorSpec] = spec.outputs if spec else {}
        for output, source in self._trim.items():
            if source not in self._values:
                raise ValueError(f"{output!r} is trimmed to {source!r}, which is not padded")
        if spec is not None:
            self._check_inputs()
            self._check_outputs()

    def batch_shapes(self, layout: Layout) -> list[tuple[int | None, ...]] | None:
        """Each input's shape past the rows, with `None` where it may be padded.

        Returns `None` if dimensions of one name disagree, a mistake that padding would hide.
        """
        shapes = []
        named: dict[str, int] = {}
        for name, _, shape in layout:
            axes = self._padded_axes(name, len(shape))
            for axis, dim_name in axes.items():
                if dim_name and named.setdefault(dim_name, shape[axis]) != shape[axis]:
                    return None
            shapes.append(tuple(None if i in axes else n for i, n in enumerate(shape))[1:])
        return shapes

    def merge(self, tensors: Sequence[tuple[TensorInfo, Buffer]], rows: int) -> Array:
        """One input of several requests as one array, of `rows` with those to spare."""
        name, dtype, _ = tensors[0][0]
        shape = longest({tensor for tensor, _ in tensors})
        merged = np.empty((rows, *shape), NUMPY_DTYPES[dtype])
        if name in self._values:
            merged[...] = cast(name, self._values[name], dtype)
        start = 0
        for tensor, buffer in tensors:
            own_rows, *lengths = tensor.shape
            merged[slice(start, start + own_rows), *map(slice, lengths)] = tensor.view(buffer)
            start += own_rows
        merged[start:] = merged[:1]
        return merged

    def split(
        self, name: str, output: Array, feeds: Mapping[str, Array], layouts: Sequence[Layout]
    ) -> list[Array]:
        """Each request's own part of one output of a padded batch."""
        cuts = self._cuts(name, {source: feed.ndim for source, feed in feeds.items()})
        places = {tensor.name: index for index, tensor in enumerate(layouts[0])}
        parts, start = [], 0
        for layout in layouts:
            rows = layout[0].shape[0]
            place = [slice(start, start + rows)] + [slice(None)] * (output.ndim - 1)
            for axis, source, input_axis in cuts:
                padded = feeds[source].shape[input_axis]
                own = layout[places[source]].shape[input_axis]
                if own == padded:
                    continue
                if output.shape[axis : axis + 1] != (padded,):
                    raise SessionError(
                        Code.FAILED_PRECONDITION,
                        f"output {name!r} has shape {list(output.shape)}, so dimension {axis} "
                        f"cannot be trimmed as that of {source!r}, of length {padded}",
                    )
                place[axis] = slice(own)
            parts.append(output[tuple(place)])
            start += rows
        return parts

    def _padded_axes(self, name: str, rank: int) -> dict[int, str | None]:
        if name not in self._values:
            return {}
        spec = self._inputs.get(name)
        if spec is None or spec.shape is None or len(spec.shape) != rank:
            return dict.fromkeys(range(1, rank))
        return _free_axes(spec)

    def _cuts(self, output: str, ranks: Mapping[str, int]) -> list[_Cut]:
        free = _free_axes(self._outputs[output]) if output in self._outputs else {}
        cuts = [
            _Cut(axis, source, input_axis)
            for source, rank in ranks.items()
            for input_axis, dim_name in self._padded_axes(source, rank).items()
            for axis in free
            if dim_name and free[axis] == dim_name
        ]
        listed = self._trim.get(output)
        if listed is None or listed not in ranks or any(cut.source == listed for cut in cuts):
            return cuts
        # With no names to go by, free dimensions pair up in order, or else by position.
        input_axes = list(self._padded_axes(listed, ranks[listed]))
        uncut = [axis for axis in free if all(cut.axis != axis for cut in cuts)]
        axes = uncut if len(uncut) == len(input_axes) else input_axes
        return cuts + [_Cut(a, listed, other) for a, other in zip(axes, input_axes, strict=True)]

    def _check_inputs(self) -> None:
        for name, value in self._values.items():
            spec = self._inputs.get(name)
            if spec is None:
                raise ValueError(f"cannot pad {name!r}; the inputs are {', '.join(self._inputs)}")
            if spec.shape is not None and not _free_axes(spec):
                raise ValueError(f"cannot pad {name!r} ({spec}): only its rows can vary")
            try:
                cast(name, value, spec.dtype)
            except InvalidInput:
                raise ValueError(f"cannot pad {name!r} ({spec}) with {value!r}") from None
            for other, other_spec in self._inputs.items():
                if other not in self._values and _share_a_dimension(spec, other_spec):
                    raise ValueError(
                        f"{name!r} is padded but {other!r} is not, and they share a dimension; "
                        f"give {other!r} a value to pad with too"
                    )

    def _check_outputs(self) -> None:
        for name in self._trim:
            spec = self._outputs.get(name)
            if spec is None:
                raise ValueError(
                    f"cannot trim {name!r}; the outputs are {', '.join(self._outputs)}"
                )
            if spec.shape is not None and not _free_axes(spec):
                raise ValueError(f"cannot trim {name!r} ({spec}): only its rows can vary")


def longest(tensors: set[TensorInfo]) -> tuple[int, ...]:
    return tuple(map(max, zip(*(tensor.shape[1:] for tensor in tensors), strict=True)))


def _free_axes(spec: TensorSpec) -> dict[int, str | None]:
    """The free dimensions past the rows, with their names."""
    sizes = enumerate(spec.shape or ())
    return {axis: spec.dim_names[axis] for axis, size in sizes if axis and size is None}


def _share_a_dimension(one: TensorSpec, other: TensorSpec) -> bool:
    """Dimensions without a name are taken to be shared if they are in the same place."""
    return any(
        name == other_name if name and other_name else axis == other_axis
        for axis, name in _free_axes(one).items()
        for other_axis, other_name in _free_axes(other).items()
    )
