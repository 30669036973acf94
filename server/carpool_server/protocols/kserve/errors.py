"""What each of our error codes is to a client of Triton."""

from typing import NamedTuple

from carpool_batching import Code, SessionError


class _Status(NamedTuple):
    grpc: Code
    http: int
    reason: str
    """The label of `nv_inference_request_failure`."""


STATUSES = {
    Code.INVALID_ARGUMENT: _Status(Code.INVALID_ARGUMENT, 400, "OTHER"),
    Code.ALREADY_EXISTS: _Status(Code.ALREADY_EXISTS, 400, "OTHER"),
    Code.UNAUTHENTICATED: _Status(Code.UNAUTHENTICATED, 401, "OTHER"),
    Code.PERMISSION_DENIED: _Status(Code.PERMISSION_DENIED, 403, "OTHER"),
    Code.NOT_FOUND: _Status(Code.NOT_FOUND, 404, "OTHER"),
    Code.RESOURCE_EXHAUSTED: _Status(Code.RESOURCE_EXHAUSTED, 413, "OTHER"),
    Code.CANCELLED: _Status(Code.CANCELLED, 499, "CANCELED"),
    Code.UNKNOWN: _Status(Code.UNKNOWN, 400, "OTHER"),
    Code.INTERNAL: _Status(Code.INTERNAL, 500, "BACKEND"),
    Code.FAILED_PRECONDITION: _Status(Code.INTERNAL, 500, "BACKEND"),
    Code.UNIMPLEMENTED: _Status(Code.UNIMPLEMENTED, 501, "OTHER"),
    Code.UNAVAILABLE: _Status(Code.UNAVAILABLE, 503, "REJECTED"),
    # Triton's code for a request that outlasts its `timeout` parameter.
    Code.DEADLINE_EXCEEDED: _Status(Code.UNAVAILABLE, 503, "REJECTED"),
}


def for_grpc(error: SessionError, has_timeout: bool = False) -> SessionError:
    """Without a `timeout` parameter, a missed deadline is the call's own, and keeps gRPC's code."""
    code = STATUSES[error.code].grpc
    if code is error.code or (error.code is Code.DEADLINE_EXCEEDED and not has_timeout):
        return error
    return SessionError(code, error.message)


def unsupported(message: str) -> SessionError:
    return SessionError(Code.UNIMPLEMENTED, message)
