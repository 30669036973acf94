"""What the messages say.

The child speaks first, with its signatures or an error. Then each call gets outputs or an error.
Everything from the child is JSON or a tensor's bytes.
"""

import dataclasses
import functools
import json
import traceback
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from carpool_batching.core.errors import Code, InvalidInput, SessionError
from carpool_batching.core.layout import Buffer
from carpool_batching.core.session import RunOptions, Tensors
from carpool_batching.core.spec import SessionSpec, TensorSpec
from carpool_batching.process.channel import Message, encode

Specs: TypeAlias = dict[str, SessionSpec | None]


class ChildTraceback(Exception):
    """The `__cause__` of an error from a child, so that logging the error shows where it arose."""


class ProcessRuined(SessionError):
    """A session raises this when nothing more can be run in its process. A worker is replaced."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.INTERNAL, message)
        self.args = (message,)


class Call(NamedTuple):
    signature: str
    feeds: Tensors
    fetches: Sequence[str] | None
    targets: Sequence[str]
    options: RunOptions


def encode_call(call: Call) -> list[Buffer]:
    options = call.options
    head = _encode_call_head(
        call.signature,
        None if call.fetches is None else tuple(call.fetches),
        tuple(call.targets),
        options.priority,
        options.intra_op_threads,
        # As text, because the cache would take True, 1 and 1.0 for the same value.
        _to_json(dict(options.parameters)) if options.parameters else "",
    )
    return encode(head, call.feeds, options.deadline)


def decode_call(message: Message) -> Call:
    signature, fetches, targets, priority, threads, parameters = _decode_call_head(message.head)
    options = RunOptions(
        deadline=message.deadline,
        priority=priority,
        intra_op_threads=threads,
        parameters=json.loads(parameters) if parameters else {},
    )
    return Call(signature, message.tensors, fetches, targets, options)


@functools.lru_cache(maxsize=256)
def _encode_call_head(*fields: object) -> bytes:
    return _to_json(fields).encode()


@functools.lru_cache(maxsize=256)
def _decode_call_head(head: bytes) -> tuple[Any, ...]:
    return tuple(tuple(field) if isinstance(field, list) else field for field in json.loads(head))


def encode_outputs(outputs: Tensors) -> list[Buffer]:
    try:
        return encode(b"", outputs)
    except InvalidInput as error:
        raise SessionError(Code.INTERNAL, f"the model gave a bad output: {error}") from None


def decode_outputs(message: Message) -> Tensors:
    """Returns the outputs, or raises the error that came in their place."""
    if message.head:
        raise _decode_error(json.loads(message.head))
    return message.tensors


def encode_error(code: Code, message: str, raised: BaseException) -> list[Buffer]:
    trace = "".join(traceback.format_exception(raised))
    fields = {"code": code.name, "message": message, "trace": trace}
    return encode(_to_json(fields | {"ruined": isinstance(raised, ProcessRuined)}).encode(), {})


def _decode_error(fields: Mapping[str, str]) -> SessionError:
    code, message = Code[fields["code"]], fields["message"]
    error = InvalidInput(message) if code is Code.INVALID_ARGUMENT else SessionError(code, message)
    if fields["ruined"]:
        error = ProcessRuined(message)
    error.__cause__ = ChildTraceback("\n" + fields["trace"].rstrip())
    return error


def encode_specs(specs: Specs) -> list[Buffer]:
    return encode(_to_json({"specs": specs}).encode(), {})


def decode_specs(message: Message) -> Specs:
    """Returns each signature's spec, or raises the error that came in their place."""
    fields = json.loads(message.head)
    if "specs" not in fields:
        raise _decode_error(fields)
    return {name: spec and _decode_spec(**spec) for name, spec in fields["specs"].items()}


def _decode_spec(inputs: dict[str, Any], outputs: dict[str, Any], **rest: Any) -> SessionSpec:
    return SessionSpec(
        {name: TensorSpec(**fields) for name, fields in inputs.items()},
        {name: TensorSpec(**fields) for name, fields in outputs.items()},
        **rest,
    )


def _to_json(value: object) -> str:
    return json.dumps(value, default=_plain)


def _plain(value: Any) -> object:
    if isinstance(value, TensorSpec):
        fields = {"dtype": value.dtype, "shape": value.dims}
        return fields | {"max_shape": value.max_shape, "optional": value.optional}
    if isinstance(value, SessionSpec):
        names = [field.name for field in dataclasses.fields(SessionSpec) if field.name != "measure"]
        return {name: getattr(value, name) for name in names}
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "item"):  # A numpy scalar.
        return value.item()
    raise InvalidInput(f"a value of type {type(value).__name__} cannot go to a worker process")
