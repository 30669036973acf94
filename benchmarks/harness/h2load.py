"""Closed-loop load from h2load, which sends one request over and over."""

import re
import shutil
import subprocess

import numpy as np

from benchmarks.harness import BenchmarkError, machine
from benchmarks.harness.protocols import Protocol
from benchmarks.harness.rounds import Sample
from benchmarks.harness.servers import Server
from benchmarks.harness.workloads import ROUNDING, Tensors, Workload

CONNECTIONS = 4
_GRACE_SECONDS = 120


class Load:
    """A contender. Making one checks the server's answer to its request."""

    def __init__(
        self,
        server: Server,
        protocol: Protocol,
        message: bytes,
        expected: Tensors,
        callers: int = 64,
        tolerance: float = ROUNDING,
    ) -> None:
        if not shutil.which("h2load"):
            raise BenchmarkError("h2load is not installed; Debian has it in nghttp2-client")
        self._server = server
        self._callers = callers
        self._reply_bytes = protocol.checked_call(server.address, message, expected, tolerance)
        body = machine.new_folder() / "body"
        body.write_bytes(protocol.body(message))
        self._log = body.with_name("log")
        self._command = [
            *("h2load", f"http://{server.address}{protocol.path}"),
            *(f"--data={body}", f"--log-file={self._log}"),
            *(_grpc_flags(callers) if protocol.is_grpc else ("--h1", f"--clients={callers}")),
        ]

    def __call__(self, seconds: float) -> Sample:
        # A round that ended before any reply did has no rate, so it is run again for longer.
        while not (sample := self._run(f"--duration={seconds * 1000:.0f}ms", seconds)):
            if (seconds := seconds * 4) > _GRACE_SECONDS:
                raise BenchmarkError("the server does not answer")
        return sample

    def send(self, requests: int) -> Sample:
        return self._run(f"--requests={requests}", 0)

    def _run(self, limit: str, seconds: float) -> Sample | None:
        self._log.unlink(missing_ok=True)
        done = subprocess.run(
            [*self._command, limit],
            capture_output=True,
            text=True,
            timeout=seconds + _GRACE_SECONDS,
        )
        if done.returncode:
            raise BenchmarkError(f"h2load failed: {done.stderr}")
        self._server.settle()
        if not count_replies(done.stdout, self._reply_bytes, self._callers):
            return None
        return read_log(self._log.read_text())


def load(
    server: Server, protocol: Protocol, model: str, workload: Workload, callers: int = 64
) -> Load:
    message = protocol.encode(model, workload.feeds)
    return Load(server, protocol, message, workload.answer(workload.feeds), callers)


def count_replies(summary: str, reply_bytes: int, callers: int) -> int:
    """h2load takes a gRPC error for a success. An error has no body, so the bytes give it away."""
    replies, failed = map(int, re.search(r"(\d+) succeeded, (\d+) failed", summary).groups())
    data_bytes = int(re.search(r"\((\d+)\) data", summary)[1])
    # Each caller may have had part of one more reply when the round ended.
    if failed or not replies * reply_bytes <= data_bytes <= (replies + callers) * reply_bytes:
        raise BenchmarkError(
            f"{failed} requests failed, and {replies} replies of {reply_bytes} bytes "
            f"came to {data_bytes} bytes"
        )
    return replies


def read_log(log: str) -> Sample:
    """The rate runs to the last reply, so a batch that the round's end cut off does not count."""
    started, _, microseconds = np.array(log.split(), np.int64).reshape(-1, 3).T
    seconds = ((started + microseconds).max() - started.min()) / 1e6
    return Sample(
        float(len(started) / seconds), *(np.percentile(microseconds, (50, 99)) / 1e3).tolist()
    )


def _grpc_flags(callers: int) -> list[str]:
    connections = min(callers, CONNECTIONS)
    return [
        *(f"--clients={connections}", f"--max-concurrent-streams={callers // connections}"),
        *("--header=content-type: application/grpc", "--header=te: trailers"),
    ]
