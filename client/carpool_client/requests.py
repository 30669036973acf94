"""Builds requests from what people have in hand: arrays, lists and numbers."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import grpc
import numpy as np

from carpool_batching import InvalidInput, TensorSpec
from carpool_batching.core.casting import cast, means_the_same
from carpool_batching.core.dtypes import NUMPY_DTYPES, Array, as_array
from carpool_client.errors import InvalidArgument
from carpool_client.results import ModelInfo
from carpool_protos.tensors import encode_tensor
from carpool_protos.v1 import inference_pb2 as pb

Feeds: TypeAlias = Mapping[str, Any]
# A number, a label, or None for the newest.
Version: TypeAlias = int | str | None


class Header(NamedTuple):
    """All of a request but its feeds."""

    model: str
    version: Version = None
    signature: str | None = None
    fetches: Sequence[str] | None = None
    targets: Sequence[str] = ()
    priority: int = 0


class RequestEncoder:
    """`info` gives the dtypes to cast to. What it does not cover is sent as it is."""

    def __init__(self, header: Header, info: ModelInfo | None) -> None:
        described = info and info.signatures.get(header.signature or info.default_signature)
        self._specs = described.inputs if described else {}
        self.has_effects = bool(header.targets or (described and described.stateful))
        """Whether it is known that a request must not run twice."""
        self._start = pb.RunRequest(
            model=header.model,
            signature=header.signature or "",
            fetches=as_names(header.fetches),
            targets=as_names(header.targets),
            priority=header.priority,
            **version_fields(header.version),
        ).SerializeToString()

    def encode(self, feeds: Feeds) -> bytes:
        """Returns a `RunRequest`, which shares no memory with the feeds."""
        if not isinstance(feeds, dict | Mapping):
            raise invalid(f"feeds is a {type(feeds).__name__}, expected a dict of inputs by name")
        pieces: list[Any] = [self._start]
        try:
            for name, value in feeds.items():
                array = _array(name, value, self._specs.get(name))
                pieces += encode_tensor(pb.RunRequest.FEEDS_FIELD_NUMBER, name, array)
        except (InvalidInput, ValueError) as error:
            raise invalid(str(error)) from None
        return b"".join(pieces)


def check_many(inputs: object) -> None:
    """A dict can be iterated too, and each of its keys would fail as an element."""
    if isinstance(inputs, Mapping):
        raise invalid("the inputs of a map are one dict, expected an iterable of dicts")


def version_fields(version: Version) -> dict[str, Any]:
    """A label is never all digits, so "3" is version 3."""
    if isinstance(version, str):
        return {"version": int(version)} if version.isdecimal() else {"label": version}
    return {"version": version}


def as_names(names: Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def invalid(message: str) -> InvalidArgument:
    return InvalidArgument(grpc.StatusCode.INVALID_ARGUMENT, message, may_have_run=False)


def _array(name: str, value: Any, spec: TensorSpec | None) -> Array:
    if spec is None:
        return _undeclared(name, value)
    if not hasattr(value, "dtype"):
        return cast(name, value, spec.dtype)
    array, wanted = np.asarray(value), NUMPY_DTYPES[spec.dtype]
    if array.dtype == wanted and wanted.kind != "O":
        return array
    # The server is left to refuse the rest.
    return cast(name, array, spec.dtype) if means_the_same(array.dtype, spec.dtype) else array


def _undeclared(name: object, value: Any) -> Array:
    if not isinstance(name, str):
        raise InvalidInput(f"feeds has the key {name!r}, expected the name of an input")
    try:
        return as_array(value)
    except ValueError as error:
        raise InvalidInput(f"input {name!r} is not a usable array: {error}") from None
