"""What a transport makes of an exception."""

import logging

from carpool_batching import Code, SessionError

logger = logging.getLogger(__name__)

SHUTTING_DOWN = SessionError(Code.UNAVAILABLE, "the server is shutting down")


class ListenError(Exception):
    """A port cannot be opened. The message names the cause and the fix."""


def for_the_caller(error: Exception) -> SessionError:
    """Anything but a `SessionError` is a fault of ours, whose text is for the log alone."""
    if isinstance(error, SessionError):
        return error.with_traceback(None)  # Its frames may hold the request, and the error itself.
    logger.error("A request handler raised", exc_info=error)
    return SessionError(Code.INTERNAL, "the server failed; its log has the cause")
