"""The names that callers give their requests. They are carried as they came until one is shown."""

from typing import TypeAlias

from carpool_server.common.text import bounded_text

RequestId: TypeAlias = bytes | str

HTTP_HEADER = "x-request-id"
_MAX_SHOWN_BYTES = 128


def shown_id(request_id: RequestId) -> str:
    """Valid Unicode of bounded length. It is still a caller's text, to be escaped where it goes."""
    return bounded_text(request_id, _MAX_SHOWN_BYTES)
