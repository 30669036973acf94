"""Builds requests from what people have in hand: arrays, lists and numbers."""

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import grpc
import numpy as np

from carpool_batching import InvalidInput, TensorSpec
from carpool_batching.casting import cast
from carpool_batching.dtypes import NUMPY_DTYPES, Array
from carpool_client.errors import InvalidArgument
from carpool_client.results import ModelInfo
from carpool_protos.tensors import to_tensor
from carpool_protos.v1 import inference_pb2 as pb

Feeds: TypeAlias = Mapping[str, Any]
# A number, a label, or None for the newest.
Version: TypeAlias = int | str | None


def version_fields(version: Version) -> dict[str, Any]:
    """A label is never all digits, so "3" is version 3."""
    if isinstance(version, str) and not version.isdecimal():
        return {"label": version}
    return {} if version is None else {"version": int(version)}


def run_request(
    model: str,
    feeds: Feeds,
    fetches: Sequence[str] | None,
    targets: Sequence[str],
    signature: str | None,
    version: Version,
    priority: int,
    info: ModelInfo | None,
) -> pb.RunRequest:
    """`info` gives the dtypes to cast to. What it does not cover is sent as it is."""
    if not isinstance(feeds, Mapping):
        raise _invalid(f"feeds is a {type(feeds).__name__}, expected a dict of inputs by name")
    described = info and info.signatures.get(signature or info.default_signature)
    specs = described.inputs if described else {}
    try:
        tensors = [to_tensor(name, _array(name, x, specs.get(name))) for name, x in feeds.items()]
    except (InvalidInput, ValueError) as error:
        raise _invalid(str(error)) from None
    return pb.RunRequest(
        model=model,
        signature=signature or "",
        feeds=tensors,
        fetches=_names(fetches),
        targets=_names(targets),
        priority=priority,
        **version_fields(version),
    )


def _array(name: str, value: Any, spec: TensorSpec | None) -> Array:
    if spec is None:
        return np.asarray(value)
    if not hasattr(value, "dtype"):
        return cast(name, value, spec.dtype)
    array = np.asarray(value)
    # Integer pixels for a float model usually mean a skipped step, so the server is left to refuse
    # them. float64 is only numpy's default, and says nothing of what was meant.
    kinds = {array.dtype.kind, NUMPY_DTYPES[spec.dtype].kind}
    same_meaning = array.dtype == np.float64 or kinds <= set("biu") or array.dtype.kind == "O"
    return cast(name, array, spec.dtype) if same_meaning or kinds <= set("fV") else array


def _names(names: Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def _invalid(message: str) -> InvalidArgument:
    return InvalidArgument(grpc.StatusCode.INVALID_ARGUMENT, message)
