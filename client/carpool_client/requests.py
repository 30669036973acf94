"""Builds requests."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import grpc

from carpool_batching import InvalidInput
from carpool_batching.core.dtypes import Array
from carpool_batching.core.tables import MATRIX_SIGNATURE
from carpool_client.errors import InvalidArgument
from carpool_client.forms import UNKNOWN, as_arrays, is_frame
from carpool_client.results import ModelInfo
from carpool_protos.tensors import encode_tensor
from carpool_protos.v1 import inference_pb2 as pb


class Frame(Protocol):
    """A pandas `DataFrame`."""

    @property
    def iloc(self) -> Any: ...


Feeds: TypeAlias = Mapping[str, Any] | Frame | Sequence[Any] | Array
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
    request_id: str | None = None


class RequestEncoder:
    """`info` gives the dtypes to cast to. What it does not cover is sent as it is."""

    def __init__(self, header: Header, info: ModelInfo | None) -> None:
        described = info and info.signatures.get(header.signature or info.default_signature)
        self._spec = described.spec if described else UNKNOWN
        matrix = info.signatures.get(MATRIX_SIGNATURE) if info and self._spec.is_table else None
        self._matrix = matrix.spec if matrix else None
        text = info.text_signature if info and not header.signature else None
        self._text = info.signatures[text].spec if info and text else None
        self.has_effects = bool(header.targets or (described and described.stateful))
        """Whether it is known that a request must not run twice."""
        self._start = pb.RunRequest(
            model=header.model,
            signature=header.signature or "",
            fetches=as_names(header.fetches),
            targets=as_names(header.targets),
            priority=header.priority,
            id=_checked_id(header.request_id),
            **version_fields(header.version),
        ).SerializeToString()

    def encode(self, feeds: Feeds) -> bytes:
        """Returns a `RunRequest`, which shares no memory with the feeds."""
        pieces: list[Any] = [self._start]
        spec = self._text if self._text and _are_texts(feeds) else self._spec
        try:
            for name, array in as_arrays(feeds, spec, self._matrix).items():
                pieces += encode_tensor(pb.RunRequest.FEEDS_FIELD_NUMBER, name, array)
        except (InvalidInput, ValueError) as error:
            raise invalid(str(error)) from None
        return b"".join(pieces)


def _are_texts(feeds: object) -> bool:
    return isinstance(feeds[0] if isinstance(feeds, list | tuple) and feeds else feeds, str)


def _checked_id(request_id: str | None) -> str:
    if request_id is None or isinstance(request_id, str):
        return request_id or ""
    raise invalid(f"request_id is of type {type(request_id).__name__}, expected text")


def check_many(inputs: object) -> None:
    """A dict can be iterated too, and each of its keys would be taken for an element."""
    if isinstance(inputs, Mapping):
        raise invalid("the inputs of a map are one dict, expected an iterable of dicts")
    if isinstance(inputs, str | bytes) or is_frame(inputs):
        kind = type(inputs).__name__
        raise invalid(f"the inputs of a map are one {kind}; give it to `run`, or give a list")


def version_fields(version: Version) -> dict[str, Any]:
    """A label is never all digits, so "3" is version 3."""
    if isinstance(version, str):
        return {"version": int(version)} if version.isdecimal() else {"label": version}
    return {"version": version}


def as_names(names: Sequence[str] | None) -> Sequence[str]:
    return [names] if isinstance(names, str) else names or ()


def invalid(message: str) -> InvalidArgument:
    return InvalidArgument(grpc.StatusCode.INVALID_ARGUMENT, message, may_have_run=False)
