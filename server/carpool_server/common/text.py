"""Text from callers and models, made safe to keep and to send."""

# A status message travels percent-encoded in gRPC's trailers, which clients limit to 8 KiB.
MAX_ERROR_BYTES = 2000


def bounded_text(text: str | bytes, max_bytes: int = MAX_ERROR_BYTES, mark: str = "...") -> str:
    """Valid Unicode of at most `max_bytes` in UTF-8, and then `mark` if there was more."""
    start = text[: max_bytes + 1]
    encoded = start if isinstance(start, bytes) else start.encode(errors="replace")
    return encoded[:max_bytes].decode(errors="ignore") + (mark if len(encoded) > max_bytes else "")
