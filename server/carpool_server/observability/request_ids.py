"""The names that callers give their requests. They are carried as they came until one is shown."""

from typing import TypeAlias

RequestId: TypeAlias = bytes | str

HTTP_HEADER = "x-request-id"
MAX_SHOWN = 128


def shown_id(request_id: RequestId) -> str:
    """Valid Unicode of bounded length. It is still a caller's text, to be escaped where it goes."""
    start = request_id[: MAX_SHOWN + 1]
    encoded = start if isinstance(start, bytes) else start.encode(errors="replace")
    ellipsis = "..." if len(encoded) > MAX_SHOWN else ""
    return encoded[:MAX_SHOWN].decode(errors="ignore") + ellipsis
