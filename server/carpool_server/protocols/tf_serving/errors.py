"""Errors as TF Serving gives them: its code, its words and then ours, and its HTTP status.

Clients match on a few of its phrases, such as "Servable not found", so those come first.
"""

import contextlib

from carpool_batching import Code, InvalidInput, SessionError, SessionSpec
from carpool_server.backends import DEFAULT_SIGNATURE
from carpool_server.common.text import bounded_text
from carpool_server.protocols.common.http_statuses import HTTP_STATUSES
from carpool_server.protocols.tf_serving.apis import MULTI_INFERENCE, PREDICT
from carpool_server.protocols.tf_serving.tensors import dtype_word
from carpool_server.serving.gateway import Header
from carpool_server.serving.registry import (
    NotLoaded,
    Registry,
    UnknownLabel,
    UnknownModel,
    UnknownVersion,
)
from carpool_server.serving.served import UnknownSignature

_MAX_MESSAGE_BYTES = 1024

_HTTP_STATUSES = HTTP_STATUSES | {Code.FAILED_PRECONDITION: 400, Code.RESOURCE_EXHAUSTED: 429}


def http_status(error: SessionError) -> int:
    return _HTTP_STATUSES[error.code]


def in_tf_terms(
    error: SessionError, header: Header, registry: Registry, *, submitted: bool
) -> SessionError:
    """`submitted` says that the header is whole, and has been handed to the gateway."""
    code, phrase = _code_and_phrase(error, header, registry, submitted)
    message = f"{phrase} ({error.message})" if phrase else error.message
    return SessionError(code, bounded_text(message, _MAX_MESSAGE_BYTES, "...TRUNCATED"))


def _code_and_phrase(
    error: SessionError, header: Header, registry: Registry, submitted: bool
) -> tuple[Code, str]:
    signature = header.signature or DEFAULT_SIGNATURE
    is_predict = header.api.title() == PREDICT
    match error:
        case NotLoaded() if not registry.started.is_set():
            # TF Serving's ports would still be closed, which a client sees as the same.
            return Code.UNAVAILABLE, ""
        case UnknownModel() | UnknownVersion() | NotLoaded():
            return Code.NOT_FOUND, f"Servable not found for request: {_servable(header)}"
        case UnknownLabel():
            return Code.INVALID_ARGUMENT, f"Unrecognized servable version label: {header.label}"
        case UnknownSignature() if is_predict:
            return Code.FAILED_PRECONDITION, f'Serving signature key "{signature}" not found.'
        case UnknownSignature() if header.api == MULTI_INFERENCE:
            return Code.INVALID_ARGUMENT, f"Requested signature not found: {signature}"
        case UnknownSignature():
            return Code.INVALID_ARGUMENT, f"No signature was found with the name: {signature}"
        case InvalidInput() if submitted:
            with contextlib.suppress(SessionError):
                version = registry.resolve(header.model, header.version, header.label)
                return error.code, _misfit(header, version.signature(header.signature).spec)
    return error.code, ""


def _servable(header: Header) -> str:
    if header.version is None:
        return f"Latest({header.model})"
    return f"Specific({header.model}, {header.version})"


def _misfit(header: Header, spec: SessionSpec) -> str:
    """TF Serving's phrase for a request that does not fit the signature; none if it fits."""
    given = {tensor.name for tensor in header.layout}
    missing = [name for name in spec.required if name not in given]
    unknown = given - spec.inputs.keys()
    if missing and len(missing) == len(unknown):
        return f"input {missing[0]} not found in request"
    if missing or unknown:
        return "input size does not match signature"
    for index, (name, dtype, _) in enumerate(header.layout):
        if not spec.inputs[name].accepts_dtype(dtype):
            wanted, came = dtype_word(spec.inputs[name].dtype), dtype_word(dtype)
            return f"Expects arg[{index}] to be {wanted} but {came} is provided"
    if len(set(header.fetches)) < len(header.fetches):
        return "duplicate output tensor alias"
    return "output tensor alias not found" if set(header.fetches) - spec.outputs.keys() else ""
