"""Errors that carry a code. Each protocol maps the codes to its own statuses, once."""

import enum
import re
import traceback

_TRACE_TITLE = "Raised at (most recent call last):\n"


class Code(enum.Enum):
    """Why a request failed. Names and values are those of gRPC's status codes."""

    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    UNAUTHENTICATED = 16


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
    try:
        text = str(error)
    except Exception:
        text = "(its message cannot be shown)"
    wrapped = SessionError(Code.INTERNAL, f"the model raised {type(error).__name__}: {text}")
    wrapped.__cause__ = error
    return wrapped


def raised_type(error: SessionError) -> str:
    """The name of the exception that `as_session_error` made it from, even in another process."""
    match = re.match(r"the model raised (\w+): ", error.message)
    return match[1] if match and error.code is Code.INTERNAL else ""


def without_frames(error: SessionError, outer: BaseException | None) -> SessionError:
    """Turns the tracebacks of `error` and of its causes into notes, which logs still show.

    A traceback holds every frame above it, and through them whole batches and the error itself:
    a cycle that would keep those buffers until the next garbage collection. `outer` is what
    the thread was already handling, which is not ours to change.
    """
    chain: list[BaseException] = [error]
    for link in chain:
        if link.__traceback__ is not None:
            # A model may raise one object again and again.
            notes = [n for n in getattr(link, "__notes__", ()) if not n.startswith(_TRACE_TITLE)]
            # `format_tb` would parse each line, to underline part of it.
            frames = traceback.StackSummary.extract(traceback.walk_tb(link.__traceback__))
            trace = "".join(frames.format()).rstrip()
            vars(link)["__notes__"] = [*notes, _TRACE_TITLE + trace]
            link.with_traceback(None)
        members = link.exceptions if isinstance(link, BaseExceptionGroup) else ()
        for other in (link.__cause__, link.__context__, *members):
            if other is not None and not any(other is seen for seen in (outer, *chain)):
                chain.append(other)
    return error


def as_outcome(refusal: SessionError) -> SessionError:
    """Readies one of our own errors, just caught, to be handed on without the frames it holds."""
    refusal.__context__ = None
    return refusal.with_traceback(None)
