"""Soaks a server in good, bad and abandoned requests, sequences and streams, as models are swapped.

It fails at a wrong answer, a hang or a logged error, or if memory, threads or descriptors grow.
"""

import argparse
import re
import signal
import statistics
import sys
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import psutil

from benchmarks.harness import BenchmarkError, machine, servers
from benchmarks.harness.command import within
from benchmarks.harness.soaking import HANG_SECONDS, WORKERS, Caller, Repository
from carpool_client import Client

ROUNDS = 12
CALLERS = 10
_QUIET_SECONDS = 1.0


class Usage(NamedTuple):
    """Of the server and its children together."""

    megabytes: float
    threads: float
    descriptors: float
    processes: float


# Pools start threads as they need them, and the allocator keeps some of what it has had.
ALLOWED_GROWTH = Usage(megabytes=8, threads=4, descriptors=2, processes=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=within(float, 1, 3600), default=600, help="default: 600")
    seconds = parser.parse_args().seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        soak(seconds)
    except BenchmarkError as error:
        sys.exit(f"FAILED: {error}")
    print("Passed: no wrong answer, no hang, and memory, threads and descriptors are flat.")


def soak(seconds: float) -> None:
    repository = Repository(machine.new_folder())
    command = [sys.executable, "-m", "carpool_server", "serve", repository.folder]
    command += [f"--host={servers.HOST}", "--port=0", "--http-port=0"]
    with servers.launch(command, _addresses, machine.ALL_CORES) as server:
        addresses, log = server.address.split(), server.log
        callers = [Caller(seed, repository, *addresses) for seed in range(CALLERS)]
        history, started = [], time.monotonic()
        print("seconds   requests  version  " + "  ".join(f"{n:>11}" for n in Usage._fields))
        for number in range(1, ROUNDS + 1):
            _round(callers, repository, addresses[0], started + seconds * number / ROUNDS)
            history.append(_usage_at_rest(server))
            counts = sum((caller.counts for caller in callers), Counter())
            progress = (time.monotonic() - started, counts.total(), repository.newest["onnx"])
            usage = "  ".join(f"{value:11.0f}" for value in history[-1])
            print("{:7.0f} {:10,} {:8}  ".format(*progress) + usage, flush=True)
        print(", ".join(f"{count:,} {kind}" for kind, count in counts.most_common()))
        problems = [*growth(history), *_stop(server)]
        problems += re.findall(r".*\b(?:ERROR|CRITICAL)\b.*", log.read_text())[:5]
    if problems:
        raise BenchmarkError("\n".join(problems))


def growth(history: Sequence[Usage]) -> list[str]:
    """Compares the last quarter of the run with the second. In the first, caches and pools fill."""
    quarter = len(history) // 4
    early, late = (
        Usage(*map(statistics.median, zip(*part, strict=True)))
        for part in (history[quarter : 2 * quarter], history[-quarter:])
    )
    return [
        f"{name} grew from {before:.0f} to {after:.0f}, and {allowed} more are allowed"
        for name, before, after, allowed in zip(
            Usage._fields, early, late, ALLOWED_GROWTH, strict=True
        )
        if after - before > allowed
    ]


def _round(callers: Sequence[Caller], repository: Repository, address: str, end: float) -> None:
    """Swaps versions under load, at least once, until `end`. Then every caller must return."""
    stop = threading.Event()
    with ThreadPoolExecutor(len(callers)) as threads, Client(address, retries=0) as client:
        loads = [threads.submit(callers[0].map_until, stop)]
        loads += [threads.submit(caller.last_until, stop) for caller in callers[1:3]]
        loads += [threads.submit(caller.call_until, stop) for caller in callers[3:]]
        for load in loads:
            load.add_done_callback(lambda _: stop.set())
        try:
            while not stop.is_set():
                repository.swap_all(client)
                if time.monotonic() + _QUIET_SECONDS >= end:
                    break
        finally:
            stop.set()
        for load in loads:
            load.result()


def _usage_at_rest(server: servers.Server) -> Usage:
    """Old versions take a moment to go, so it waits until their workers have, if it can."""
    give_up = time.monotonic() + 10
    while len(server.process.children()) > WORKERS and time.monotonic() < give_up:
        time.sleep(0.05)
    time.sleep(_QUIET_SECONDS)
    family = [server.process, *server.process.children(recursive=True)]
    return Usage(
        server.resident_mb(),
        sum(process.num_threads() for process in family),
        sum(process.num_fds() for process in family),
        len(family),
    )


def _stop(server: servers.Server) -> list[str]:
    """A request that was lost inside the server shows here, as a drain that does not end."""
    server.process.terminate()
    try:
        code = server.process.wait(HANG_SECONDS / 3)
    except psutil.TimeoutExpired:
        return ["the server hung as it drained"]
    return [f"the server exited with {code}"] if code else []


def _addresses(log: str) -> str | None:
    found = re.search(r"gRPC on (\S+)\nHTTP on http://(\S+)\n", log)
    return found and " ".join(found.groups())


if __name__ == "__main__":
    main()
