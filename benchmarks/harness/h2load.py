"""Closed-loop load from h2load, which sends one request over and over."""

import math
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
        self._rate = 0.0
        self._callers = callers
        self._reply_bytes = protocol.checked_call(server.address, message, expected, tolerance)
        body = machine.new_folder() / "body"
        body.write_bytes(protocol.body(message))
        self._log = body.with_name("log")
        scheme = "https" if protocol.authority else "http"
        self._command = [
            *("h2load", f"{scheme}://{server.address}{protocol.path}"),
            *(f"--data={body}", f"--log-file={self._log}"),
            *(_grpc_flags(callers) if protocol.is_grpc else ("--h1", f"--clients={callers}")),
        ]

    def __call__(self, seconds: float) -> Sample:
        """Sends a count that should take this long. A timed round would leave work half done."""
        while True:
            requests = self._callers * max(1, math.ceil(self._rate * seconds / self._callers))
            sample = self._send(requests, seconds + _GRACE_SECONDS)
            self._rate = sample.rate
            if requests / sample.rate >= seconds / 2:
                return sample

    def _send(self, requests: int, timeout: float) -> Sample:
        self._log.unlink(missing_ok=True)
        command = [*self._command, f"--requests={requests}"]
        try:
            summary = subprocess.check_output(command, text=True, timeout=timeout)
        except subprocess.SubprocessError as error:
            raise BenchmarkError(str(error)) from None
        check_bytes(summary, requests, self._reply_bytes)
        return read_log(self._log.read_text())


def load(
    server: Server, protocol: Protocol, model: str, workload: Workload, callers: int = 64
) -> Load:
    message = protocol.encode(model, workload.feeds)
    return Load(server, protocol, message, workload.answer(workload.feeds), callers)


def check_bytes(summary: str, requests: int, reply_bytes: int) -> None:
    """h2load takes a gRPC error for a success. An error has no body, so the bytes give it away."""
    replies = int(re.search(r"(\d+) succeeded", summary)[1])
    data_bytes = int(re.search(r"\((\d+)\) data", summary)[1])
    if (replies, data_bytes) != (requests, requests * reply_bytes):
        raise BenchmarkError(
            f"{requests} requests got {replies} replies, of {data_bytes} bytes in all; "
            f"a right one has {reply_bytes}"
        )


def read_log(log: str) -> Sample:
    """Each line has a request's start, its HTTP status and its duration."""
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
