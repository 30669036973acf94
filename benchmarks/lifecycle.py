"""Measures version swaps under load, and a repository of many models. It needs Linux.

    python benchmarks/lifecycle.py

Each part starts `carpool serve` with its default settings, as a process on loopback. The exit code
is 1 if a figure misses its target.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from carpool_client import CarpoolError, Client

WIDTH = 16
BIG_ROWS = 160_000  # 10 MB of float32.
CALLERS = 8
EARLY_SWAPS = 5
FEW_MODELS = 5
EVENING_OUT_CALLS = 1000
IDLE_SECONDS = 10


@dataclass
class Server:
    pid: int
    client: Client

    def status(self, field: str) -> int:
        text = Path(f"/proc/{self.pid}/status").read_text()
        return int(text.split(f"\n{field}:")[1].split()[0])

    def cpu_seconds(self) -> float:
        fields = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    def has_only(self, model: str, version: int) -> bool:
        """Whether that version is ready, and every other has been unloaded."""
        versions = self.client.list_models()[model].versions
        return {n: v.state for n, v in versions.items() if v.state != "unloaded"} == {
            version: "ready"
        }


@contextmanager
def carpool_serve(repository: Path) -> Iterator[Server]:
    """Yields once start-up loading has ended."""
    command = [sys.executable, "-m", "carpool_server", "serve", str(repository)]
    with (
        repository.with_suffix(".log").open("w+") as log,
        subprocess.Popen(
            [*command, "--port", "0", "--http-port", "0"],
            stdout=subprocess.PIPE,
            stderr=log,
            text=True,
            env={**os.environ, "ORT_DISABLE_TELEMETRY": "1"},
        ) as process,
    ):
        try:
            found = (re.search(r"gRPC on (\S+)", line) for line in process.stdout or ())
            if not (address := next(filter(None, found), None)):
                sys.exit(f"the server did not start:\n{Path(log.name).read_text()}")
            with Client(address[1], retries=0) as client:
                yield Server(process.pid, client)
        finally:
            process.terminate()


def publish(folder: Path, rows: int, mark: int) -> None:
    """Writes a table look-up whose answer to `id` is `id + mark`, then renames it into place."""
    table = np.repeat(np.arange(mark, mark + rows, dtype=np.float32)[:, None], WIDTH, axis=1)
    graph = helper.make_graph(
        [helper.make_node("Gather", ["table", "ids"], ["y"])],
        "lookup",
        [helper.make_tensor_value_info("ids", TensorProto.INT64, [None])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [None, WIDTH])],
        [numpy_helper.from_array(table, "table")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)
    staging = folder.with_suffix(".tmp")
    staging.mkdir(parents=True)
    onnx.save(model, staging / "model.onnx")
    staging.rename(folder)


def wait_for(condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("the server did not take up a change within a minute")
        time.sleep(0.02)


@contextmanager
def constant_load(client: Client) -> Iterator[list[Counter[str]]]:
    """Each caller checks each answer against the version that claims to have given it."""
    stop = threading.Event()

    def call(seed: int, counts: Counter[str]) -> None:
        random = np.random.default_rng(seed)
        while not stop.is_set():
            ids = random.integers(BIG_ROWS, size=2)
            try:
                out = client.run("big", {"ids": ids}, timeout=10)
            except CarpoolError:
                counts["failed"] += 1
            else:
                expected = np.repeat(ids[:, None] + out.version, WIDTH, axis=1)
                counts["right" if np.array_equal(out["y"], expected) else "wrong"] += 1

    counts = [Counter[str]() for _ in range(CALLERS)]
    callers = [threading.Thread(target=call, args=caller) for caller in enumerate(counts)]
    for caller in callers:
        caller.start()
    try:
        yield counts
    finally:
        stop.set()
        for caller in callers:
            caller.join()


def measure_swaps(repository: Path, swaps: int) -> bool:
    publish(repository / "big" / "1", BIG_ROWS, 1)
    resident, delays = {}, []
    with carpool_serve(repository) as server, constant_load(server.client) as counts:
        for swap in range(1, swaps + 1):
            version = swap + 1
            publish(repository / "big" / str(version), BIG_ROWS, version)
            published = time.monotonic()
            wait_for(partial(server.has_only, "big", version))
            delays.append(time.monotonic() - published)
            shutil.rmtree(repository / "big" / str(swap))
            if swap in (EARLY_SWAPS, swaps):
                time.sleep(3)  # The heap is trimmed a little after an unload.
                resident[swap] = server.status("VmRSS") / 1024
    total = sum(counts, Counter[str]())
    growth = resident[swaps] / resident[EARLY_SWAPS] - 1
    print(f"{swaps} swaps of a 10 MB model, with {CALLERS} callers")
    print(f"  answers: {total['right']} right, {total['wrong']} wrong, {total['failed']} failed")
    print(f"  slowest swap, from the rename to the old version's unloading: {max(delays):.1f} s")
    print(f"  resident after {EARLY_SWAPS}: {resident[EARLY_SWAPS]:.1f} MiB")
    print(f"  resident after {swaps}: {resident[swaps]:.1f} MiB ({growth:+.1%})")
    return set(total) == {"right"} and abs(growth) <= 0.1


def measure_many(repository: Path, count: int) -> tuple[float, int]:
    """Returns the seconds until every model has answered, and the server's threads after that."""
    for index in range(count):
        publish(repository / f"m{index}" / "1", 4, index)
    started = time.monotonic()
    with carpool_serve(repository) as server:
        ready = time.monotonic() - started
        for index in range(count):
            if server.client.run(f"m{index}", {"ids": np.array([3])})["y"][0, 0] != index + 3:
                sys.exit(f"model m{index} gave a wrong answer")
        answered = time.monotonic() - started
        cpu = server.cpu_seconds()
        # Pools start their threads when first needed, so every server gets the same traffic.
        for _ in range(EVENING_OUT_CALLS):
            server.client.describe("m0")
            server.client.run("m0", {"ids": np.array([3])})
        idle_from = server.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        idle = (server.cpu_seconds() - idle_from) / IDLE_SECONDS
        threads, resident = server.status("Threads"), server.status("VmRSS") / 1024
    print(f"{count} small models")
    print(f"  from the process's start: ready in {ready:.1f} s, all answered in {answered:.1f} s")
    print(f"  the server's CPU time until then: {cpu:.1f} s")
    print(f"  then {threads} threads, {resident:.0f} MiB resident, {idle:.1%} of a core when idle")
    return answered, threads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=int, default=50, help=f"at least {EARLY_SWAPS}")
    parser.add_argument("--models", type=int, default=500)
    options = parser.parse_args()
    if options.swaps < EARLY_SWAPS or options.models < 1:
        parser.error(f"it needs at least {EARLY_SWAPS} swaps and one model")
    with tempfile.TemporaryDirectory() as scratch:
        swaps_pass = measure_swaps(Path(scratch, "swaps"), options.swaps)
        _, few_threads = measure_many(Path(scratch, "few"), FEW_MODELS)
        seconds, many_threads = measure_many(Path(scratch, "many"), options.models)
    targets = {
        "no failed or wrong answer, and memory within 10%": swaps_pass,
        "all serving within 15 s": seconds <= 15,
        # Whether a pool ever needs one more thread is down to timing.
        "thread counts within two of each other": abs(many_threads - few_threads) <= 2,
    }
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
