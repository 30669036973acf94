"""Reads the requests that a model's settings give for warming it up."""

import json
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from carpool_batching import InvalidInput, SessionSpec
from carpool_batching.casting import cast
from carpool_batching.dtypes import Array
from carpool_batching.layout import flatten
from carpool_server.settings import SettingsError

MAX_SAMPLE_BYTES = 128 * 2**20

# What numpy, zipfile and json raise for a damaged file. A header may claim any size.
_DAMAGE = (
    *(ValueError, EOFError, MemoryError, RecursionError, TokenError),
    *(zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError),
)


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
    if unknown := sorted(request.keys() - spec.inputs.keys()):
        raise InvalidInput(f"unknown input {unknown[0]!r}; expected {sorted(spec.inputs)}")
    feeds = {name: cast(name, value, spec.inputs[name].dtype) for name, value in request.items()}
    spec.check_feeds(flatten(feeds)[0])
    return feeds


def _check_size(size: int) -> None:
    if size > MAX_SAMPLE_BYTES:
        raise InvalidInput(f"a sample file holds at most {MAX_SAMPLE_BYTES // 2**20} MiB")
