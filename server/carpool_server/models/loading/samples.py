"""Reads the requests that a model's settings give for warming it up."""

import json
import math
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any, NamedTuple

import numpy as np

from carpool_batching import InvalidInput, SessionSpec, Tensors
from carpool_batching.casting import cast
from carpool_batching.dtypes import NUMPY_DTYPES, STRING_DTYPES, Array
from carpool_batching.layout import flatten
from carpool_batching.made_up import made_up_array
from carpool_server.backends import DEFAULT_SIGNATURE
from carpool_server.settings import SettingsError
from carpool_server.settings.model import WarmupInput, WarmupRequest

MAX_SAMPLE_BYTES = 128 * 2**20

# What numpy, zipfile and json raise for a damaged file. A header may claim any size.
_DAMAGE = (
    *(ValueError, EOFError, MemoryError, RecursionError, TokenError),
    *(zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError),
)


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


def _samples_of(source: Path | WarmupRequest, index: int, spec: SessionSpec) -> list[Sample]:
    if isinstance(source, Path):
        return [Sample(feeds, source.name) for feeds in read_samples(source, spec)]
    origin = f"warmup.requests[{index}]"
    try:
        _check_names(source.inputs, spec)
        feeds = {name: _fill(spec.inputs[name].dtype, x) for name, x in source.inputs.items()}
        return [Sample(_fit(feeds, spec), origin, source.count)]
    except (InvalidInput, OSError) as error:
        raise SettingsError(f"{origin}: {error}") from None


def _fill(dtype: str, given: WarmupInput) -> Array:
    size = math.prod(given.shape)
    _check_size(size * NUMPY_DTYPES[dtype].itemsize)
    if given.file:
        values = _read_raw(given.file, dtype)
        if not values.size or size % values.size:
            raise InvalidInput(
                f"{given.file} has {values.size} values, which do not fill {list(given.shape)}"
            )
        return np.resize(values, given.shape)
    if given.data == "random":
        return made_up_array(dtype, given.shape, np.random.default_rng(0))
    return np.full(given.shape, "" if dtype in STRING_DTYPES else 0, NUMPY_DTYPES[dtype])


def _read_raw(path: Path, dtype: str) -> Array:
    _check_size(path.stat().st_size)
    data, end = path.read_bytes(), 0
    if dtype in STRING_DTYPES:
        strings = []
        while end < len(data):
            start = end + 4
            end = start + int.from_bytes(data[end:start], "little")
            strings.append(data[start:end])
        if end == len(data):
            return np.array(strings, object)
    elif len(data) % NUMPY_DTYPES[dtype].itemsize == 0:
        return np.frombuffer(data, NUMPY_DTYPES[dtype])
    raise InvalidInput(f"{path} ends in the middle of a {dtype} value")


def read_samples(path: Path, spec: SessionSpec) -> list[dict[str, Array]]:
    """Returns the file's requests, cast to `spec` and checked against it.

    An `.npz` file is one request, of arrays by input name. An `.npy` file is one request for a
    model with one input. A `.json` file is an object of nested lists by input name, or a list of
    such objects. Every failure is a `SettingsError`.
    """
    try:
        _check_size(path.stat().st_size)
        requests = _read_json(path) if path.suffix.lower() == ".json" else [_read_numpy(path, spec)]
        return [_fit(request, spec) for request in requests]
    except OSError as error:
        raise SettingsError(f"{path}: cannot be read: {error.strerror or error}") from None
    except InvalidInput as error:
        raise SettingsError(f"{path}: {error}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{path}: is not UTF-8 text; save it as UTF-8") from None
    except _DAMAGE as error:
        raise SettingsError(f"{path}: is not a usable {path.suffix} file: {error}") from None


def _read_json(path: Path) -> list[Mapping[str, Any]]:
    content = json.loads(path.read_text("utf-8-sig"), object_pairs_hook=_without_repeats)
    requests = content if isinstance(content, list) else [content]
    if not requests or not all(isinstance(request, dict) for request in requests):
        raise InvalidInput('expected inputs by name, as in {"x": [[1, 2]]}, or a list of those')
    return requests


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    inputs = dict(pairs)
    if len(inputs) < len(pairs):
        raise InvalidInput("an input is given twice in one request")
    return inputs


def _read_numpy(path: Path, spec: SessionSpec) -> Mapping[str, Any]:
    with path.open("rb") as stream:
        if not stream.peek(6).startswith((b"\x93NUMPY", b"PK")):
            raise ValueError("numpy.save and numpy.savez did not write it")
        content = np.load(stream, allow_pickle=False)
        if not isinstance(content, np.ndarray):
            _check_size(sum(member.file_size for member in content.zip.infolist()))
            return dict(content)
    required = [name for name, tensor in spec.inputs.items() if not tensor.optional]
    if len(required) != 1:
        raise InvalidInput(
            f"an .npy file holds one input, and the model takes {len(required)}; use .npz"
        )
    return {required[0]: content}


def _fit(request: Mapping[str, Any], spec: SessionSpec) -> dict[str, Array]:
    _check_names(request, spec)
    feeds = {name: cast(name, value, spec.inputs[name].dtype) for name, value in request.items()}
    spec.check_feeds(flatten(feeds)[0])
    return feeds


def _check_names(request: Mapping[str, Any], spec: SessionSpec) -> None:
    if unknown := sorted(request.keys() - spec.inputs.keys()):
        raise InvalidInput(f"unknown input {unknown[0]!r}; expected {sorted(spec.inputs)}")


def _check_size(size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise InvalidInput(f"a sample holds at most {MAX_SAMPLE_BYTES // 2**20} MiB")
