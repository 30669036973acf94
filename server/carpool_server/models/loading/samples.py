"""Reads the requests that a model's settings give for warming it up."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from carpool_batching import InvalidInput, SessionSpec, Tensors, TensorSpec
from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array
from carpool_batching.core.layout import flatten
from carpool_batching.safety.made_up import made_up_array
from carpool_server.backends import DEFAULT_SIGNATURE
from carpool_server.common.raw_strings import unpack_strings
from carpool_server.feeds.form import RowForm
from carpool_server.feeds.reading import blaming, check_sample_size, read_requests
from carpool_server.feeds.untyped import sample_columns
from carpool_server.settings import ModelSettings, SettingsError, WarmupInput, WarmupRequest


class Sample(NamedTuple):
    feeds: Tensors
    origin: str
    times: int = 1


def samples_by_signature(
    sources: Sequence[Path | WarmupRequest], specs: Mapping[str, SessionSpec]
) -> dict[str, list[Sample]]:
    """Each source goes to the default signature, or else to the first that it fits."""
    samples: dict[str, list[Sample]] = {key: [] for key in specs}
    for index, source in enumerate(sources):
        misfits = []
        for key in sorted(specs, key=lambda key: key != DEFAULT_SIGNATURE):
            try:
                samples[key] += _samples_of(source, index, specs[key])
                break
            except SettingsError as error:
                misfits.append(str(error))
        else:
            raise SettingsError(misfits[0])
    return samples


def sample_by_column(settings: ModelSettings) -> dict[str, list[Any]]:
    for path in settings.warmup.samples:
        with blaming(path, SettingsError):
            check_sample_size(path.stat().st_size)
            if columns := sample_columns(path):
                return columns
    return {}


def _samples_of(source: Path | WarmupRequest, index: int, spec: SessionSpec) -> list[Sample]:
    if isinstance(source, Path):
        with blaming(source, SettingsError):
            return [_checked(feeds, spec, source.name) for feeds in read_requests(source, spec)]
    origin = f"warmup.requests[{index}]"
    try:
        names = RowForm(spec, only_inputs=True).inputs_among(source.inputs)
        feeds = {n: _feed(n, spec.inputs[n], source.inputs[n], source.rows) for n in names}
        return [_checked(feeds, spec, origin, source.count)]
    except (InvalidInput, OSError) as error:
        raise SettingsError(f"{origin}: {error}") from None


def _checked(feeds: Tensors, spec: SessionSpec, origin: str, times: int = 1) -> Sample:
    spec.check_feeds(flatten(feeds)[0])
    return Sample(feeds, origin, times)


def _feed(name: str, spec: TensorSpec, given: WarmupInput, rows: int | None) -> Array:
    array = cast(name, _fill(spec.dtype, given), spec.dtype)
    rank = None if spec.shape is None else len(spec.shape)
    if rank in (0, 1) and array.shape == (1,) and (rows or not rank):
        array = array.reshape(())  # Triton has no scalars, and writes one as [1].
    if rows is None or rank == array.ndim:
        return array
    rows = (spec.shape and spec.shape[0]) or rows
    check_sample_size(rows * array.nbytes)
    return np.repeat(array[np.newaxis], rows, 0)


def _fill(dtype: str, given: WarmupInput) -> Array:
    size = math.prod(given.shape)
    check_sample_size(size * NUMPY_DTYPES[dtype].itemsize)
    if given.file:
        values = _read_raw(given.file, dtype, size)
        if not values.size or size % values.size:
            raise InvalidInput(
                f"{given.file} has {values.size} values, which do not fill {list(given.shape)}"
            )
        return np.resize(values, given.shape)
    if given.data == "random":
        return made_up_array(dtype, given.shape, np.random.default_rng(0))
    return np.full(given.shape, "" if dtype in STRING_DTYPES else 0, NUMPY_DTYPES[dtype])


def _read_raw(path: Path, dtype: str, most: int) -> Array:
    check_sample_size(path.stat().st_size)
    data = path.read_bytes()
    if dtype in STRING_DTYPES:
        strings, end = unpack_strings(data, most)
        if end <= len(data):
            return np.array(strings, object)
    else:
        item_bytes = NUMPY_DTYPES[dtype].itemsize
        if len(data := data[: most * item_bytes]) % item_bytes == 0:
            return np.frombuffer(data, NUMPY_DTYPES[dtype])
    raise InvalidInput(f"{path} ends in the middle of a {dtype} value")
