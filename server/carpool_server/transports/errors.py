"""What a transport makes of an exception."""

import logging

from carpool_batching import Code, SessionError
from carpool_protos.wire import NOT_STARTED_KEY
from carpool_server.common.text import bounded_text

logger = logging.getLogger(__name__)


class NotStarted(SessionError):
    """A refusal of which the caller is told that nothing ran, and so that a retry is safe."""


SHUTTING_DOWN = NotStarted(Code.UNAVAILABLE, "the server is shutting down")
NO_MESSAGE = SessionError(Code.INVALID_ARGUMENT, "the call ended without a request message")


class ListenError(Exception):
    """A port cannot be opened. The message names the cause and the fix."""


def as_status(error: SessionError | None) -> tuple[int, str, tuple[tuple[str, str], ...]]:
    """gRPC's code, message and trailers."""
    if error is None:
        return 0, "", ()
    trailers = ((NOT_STARTED_KEY, "true"),) if isinstance(error, NotStarted) else ()
    return error.code.value, bounded_text(error.message), trailers


def for_the_caller(error: Exception) -> SessionError:
    """Anything but a `SessionError` is a fault of ours, whose text is for the log alone."""
    if isinstance(error, SessionError):
        return error.with_traceback(None)  # Its frames may hold the request, and the error itself.
    logger.error("A request handler raised", exc_info=error)
    return SessionError(Code.INTERNAL, "the server failed; its log has the cause")
