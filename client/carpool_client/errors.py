"""A failed call, as an exception whose class follows its status code."""

from typing import Any

import grpc

from carpool_protos.wire import NOT_STARTED_KEY

# How gRPC begins to say that it had no connection to put a call on. It has no other sign of that.
_NEVER_SENT = (
    "failed to connect to all addresses",
    "connections to all backends failing",
    "DNS resolution failed",
    "errors resolving",
    "empty address list",
)


class CarpoolError(Exception):
    """Any failed call. `code` says how it failed, and `message` why.

    `may_have_run` is false only if the request is known not to have started.
    """

    def __init__(self, code: grpc.StatusCode, message: str, may_have_run: bool = True) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message
        self.may_have_run = may_have_run

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


class InvalidArgument(CarpoolError):
    """The request is wrong, and sending it again will not help."""


class NotFound(CarpoolError):
    """The server has no such model, version or label."""


class Unavailable(CarpoolError):
    """The server is unreachable, full, loading or draining, and retries did not help."""


class DeadlineExceeded(CarpoolError):
    """The timeout passed, or the server saw that it could not answer in time."""


class ResourceExhausted(CarpoolError):
    """A message is past a size limit."""


class Unauthenticated(CarpoolError):
    """The server wants a token, or another one."""


class InternalError(CarpoolError):
    """The model raised an error."""


_CLASSES = {
    grpc.StatusCode.INVALID_ARGUMENT: InvalidArgument,
    grpc.StatusCode.NOT_FOUND: NotFound,
    grpc.StatusCode.UNAVAILABLE: Unavailable,
    grpc.StatusCode.DEADLINE_EXCEEDED: DeadlineExceeded,
    grpc.StatusCode.RESOURCE_EXHAUSTED: ResourceExhausted,
    grpc.StatusCode.INTERNAL: InternalError,
    grpc.StatusCode.UNAUTHENTICATED: Unauthenticated,
}


def error_for(
    code: grpc.StatusCode, message: str | None, may_have_run: bool = True
) -> CarpoolError:
    if code is grpc.StatusCode.CANCELLED:
        # A caller that cancels is not told so. This is how gRPC turns away a call that reaches a
        # server just as it stops, and how it ends those of a client that is closed.
        code = grpc.StatusCode.UNAVAILABLE
        message = "the server is stopping, or the client was closed"
    return _CLASSES.get(code, CarpoolError)(code, message or "", may_have_run)


def error_of(call: Any) -> CarpoolError:
    """For one of gRPC's errors, or a blocking call that has ended."""
    code, details = call.code(), call.details() or ""
    never_sent = code is grpc.StatusCode.UNAVAILABLE and details.startswith(_NEVER_SENT)
    refused = any(key == NOT_STARTED_KEY for key, _ in call.trailing_metadata() or ())
    return error_for(code, details, may_have_run=not (never_sent or refused))
