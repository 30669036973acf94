"""Errors that carry a code. Each protocol maps the codes to its own statuses, once."""

import enum


class Code(enum.Enum):
    """Why a request failed. Names and values are those of gRPC's status codes."""

    CANCELLED = 1
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14


class SessionError(Exception):
    """A request failed. The message is written for that request's caller."""

    def __init__(self, code: Code, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return self.message


class InvalidInput(SessionError):
    """The caller's input is at fault. A model raises this to blame its input."""

    def __init__(self, message: str) -> None:
        super().__init__(Code.INVALID_ARGUMENT, message)
        self.args = (message,)


class SessionClosed(SessionError):
    """The session takes no more requests. The request never ran, so it can go elsewhere."""

    def __init__(self, message: str = "the session is closed") -> None:
        super().__init__(Code.UNAVAILABLE, message)
        self.args = (message,)


def as_session_error(error: BaseException) -> SessionError:
    """Returns what a caller is told when a model raises `error`."""
    if isinstance(error, SessionError):
        return error
    wrapped = SessionError(Code.INTERNAL, f"the model raised {type(error).__name__}: {error}")
    wrapped.__cause__ = error
    return wrapped
