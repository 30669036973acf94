"""A failed call, as an exception whose class follows its status code."""

import grpc


class CarpoolError(Exception):
    """Any failed call. `code` says how it failed, and `message` why."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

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


def error_for(code: grpc.StatusCode, message: str | None) -> CarpoolError:
    if code is grpc.StatusCode.CANCELLED:
        # A caller that cancels is not told so. This is how gRPC turns away a call that reaches a
        # server just as it stops, and how it ends those of a client that is closed.
        code = grpc.StatusCode.UNAVAILABLE
        message = "the server is stopping, or the client was closed"
    return _CLASSES.get(code, CarpoolError)(code, message or "")
