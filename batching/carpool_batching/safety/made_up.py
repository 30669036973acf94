"""Inputs made up from a spec, for trying a model out when nobody has given a real request.

They are meant to be accepted by as many models as possible. Whole numbers are zeros and ones, which
pass as ids, masks and flags alike. Floats lie in (0, 1], where logarithms and roots are defined.
"""

import math
from collections.abc import Collection, Sequence

import numpy as np

from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array, as_strings
from carpool_batching.core.errors import InvalidInput
from carpool_batching.core.spec import SessionSpec, TensorSpec

MAX_ELEMENTS = 2**27

# A free dimension's size, by the tensor's rank: a sequence, then an image, then a volume.
_LENGTHS = {4: 224, 5: 32}
_SEQUENCE_LENGTH = 16
# As many as there are rows, which lets a wrong axis broadcast, and a long one.
_OTHER_SEQUENCE_LENGTHS = (3, 67)
_OTHER_IMAGE_LENGTHS = (64,)
_CHANNELS = 3
# Row after row takes the next of these as the scale of its values, or of its length.
_SCALES = (1.0, 0.3, 0.7, 0.5)
_WORDS = ("we", "share", "a", "ride", "to", "work", "on", "most", "rainy", "mornings")


def made_up_feeds(
    spec: SessionSpec, rows: int = 1, *, length: int | None = None, seed: int = 0
) -> dict[str, Array]:
    """One request with every required input. `length` is the size of the other free dimensions.

    Raises `InvalidInput` for an input of unknown rank, or one that would be too large.
    """
    if spec.examples:
        return {name: _example(spec, name, rows, seed) for name in spec.examples}
    random = np.random.default_rng(seed)
    return {
        name: made_up_array(tensor.dtype, _shape(spec, name, rows, length), random)
        for name, tensor in spec.inputs.items()
        if not tensor.optional
    }


def made_up_rows(
    spec: SessionSpec, count: int, *, uneven: Collection[str] = (), length: int | None = None
) -> list[dict[str, Array]]:
    """Requests of one row each. The free dimensions of `uneven` inputs differ from row to row."""
    feeds = made_up_feeds(spec, count, length=length)

    def row(index: int, name: str) -> Array:
        scale = _SCALES[index % len(_SCALES)] if name in uneven else 1
        sizes = zip(spec.inputs[name].shape or (), feeds[name].shape, strict=True)
        _, *rest = (slice(fixed or math.ceil(size * scale)) for fixed, size in sizes)
        return feeds[name][slice(index, index + 1), *rest]

    return [{name: row(index, name) for name in feeds} for index in range(count)]


def other_lengths(spec: SessionSpec) -> list[int]:
    """Sizes besides the usual one that are worth trying for the free dimensions, if it has any."""
    inputs = [x for x in spec.inputs.values() if not x.optional and None in (x.shape or ())[1:]]
    if not inputs:
        return []
    is_sequence = all(len(x.shape or ()) not in _LENGTHS for x in inputs)
    lengths = _OTHER_SEQUENCE_LENGTHS if is_sequence else _OTHER_IMAGE_LENGTHS
    bounds = [most for x in inputs for most in _bounds(x)]
    return sorted({min([length, *bounds]) for length in lengths})


def made_up_array(dtype: str, shape: Sequence[int], random: np.random.Generator) -> Array:
    """Rows differ in scale, so that any statistic of a batch differs from that of one row."""
    size = math.prod(shape)
    if size > MAX_ELEMENTS:
        raise InvalidInput(f"a tensor of shape {list(shape)} is too large to make up")
    if dtype in STRING_DTYPES:
        texts = [" ".join(random.choice(_WORDS, 2 + index % 5)) for index in range(size)]
        return as_strings("", np.array(texts, object).reshape(shape), dtype)
    kind = NUMPY_DTYPES[dtype].kind
    noise = 1 - random.random(shape or 1, np.float32)
    scales = np.resize(np.array(_SCALES, np.float32), (len(noise), *[1] * (noise.ndim - 1)))
    values: Array
    if kind not in "biu":
        values = noise * scales
    elif dtype == "uint8" and noise.ndim > 2:  # Pixels. Zeros and ones would all be black.
        values = noise * scales * 255
    elif size == len(noise):
        values = np.resize([1, 0], noise.shape)
    else:
        values = noise < 0.1 + 0.7 * scales
        # Attention with a mask of all zeros looks everywhere, even at padding.
        values[..., :1] |= noise.shape[-1] > 1
    return values.astype(NUMPY_DTYPES[dtype]).reshape(shape)


def _example(spec: SessionSpec, name: str, rows: int, first: int) -> Array:
    tensor = spec.inputs[name]
    values = np.array(spec.examples[name], NUMPY_DTYPES[tensor.dtype])
    chosen = values.take(range(first, first + rows), axis=0, mode="wrap")
    return chosen.reshape(_shape(spec, name, rows, None))


def _shape(spec: SessionSpec, name: str, rows: int, length: int | None) -> list[int]:
    tensor = spec.inputs[name]
    if tensor.shape is None:
        raise InvalidInput(f"input {name!r} has no declared shape to make values up for")
    usual = _LENGTHS.get(len(tensor.shape), _SEQUENCE_LENGTH)
    # One bound for all, since inputs that must be equally long are not all bounded.
    longest = min([usual, *(most for each in spec.inputs.values() for most in _bounds(each))])

    def free_size(axis: int) -> int:
        if axis == 0:
            return rows
        is_channels = "channel" in (tensor.dim_names[axis] or "").lower()
        return _CHANNELS if is_channels else length or longest

    return [free_size(axis) if size is None else size for axis, size in enumerate(tensor.shape)]


def _bounds(tensor: TensorSpec) -> list[int]:
    """The bounds on its free dimensions past the rows."""
    dims = list(zip(tensor.shape or (), tensor.max_shape or (), strict=False))
    return [most for size, most in dims[1:] if size is None and most is not None]
