"""What a transport makes of an exception."""

import logging

from carpool_batching import Code, SessionError
from carpool_protos.wire import NOT_STARTED_KEY

logger = logging.getLogger(__name__)


class NotStarted(SessionError):
    """A refusal of which the caller is told that nothing ran, and so that a retry is safe."""


SHUTTING_DOWN = NotStarted(Code.UNAVAILABLE, "the server is shutting down")


class ListenError(Exception):
    """A port cannot be opened. The message names the cause and the fix."""


def trailers(error: SessionError | None) -> tuple[tuple[str, str], ...]:
    return ((NOT_STARTED_KEY, "true"),) if isinstance(error, NotStarted) else ()


def for_the_caller(error: Exception) -> SessionError:
    """Anything but a `SessionError` is a fault of ours, whose text is for the log alone."""
    if isinstance(error, SessionError):
        return error.with_traceback(None)  # Its frames may hold the request, and the error itself.
    logger.error("A request handler raised", exc_info=error)
    return SessionError(Code.INTERNAL, "the server failed; its log has the cause")
