"""What the benchmarks share: workloads, servers, load, rounds and the report. It needs Linux."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"


class BenchmarkError(Exception):
    """A server failed or answered wrongly, so its figures would mean nothing."""
