"""The `Server-Timing` header, which browsers and proxies show beside a request."""

from carpool_batching import RunMetadata


def server_timing(run: RunMetadata) -> tuple[str, str]:
    queue, compute = run.queue_seconds * 1e3, run.compute_seconds * 1e3
    return "Server-Timing", f"queue;dur={queue:.3f}, compute;dur={compute:.3f}"
