"""Version swaps under load, and a repository of many models, with the default settings."""

import argparse
import shutil
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from benchmarks.harness import BenchmarkError, command, machine, servers
from benchmarks.harness.report import Row, judged, targets_table
from carpool_client import CarpoolError, Client

WIDTH = 16
BIG_ROWS = 160_000  # 10 MB of float32.
CALLERS = 8
EARLY_SWAPS = 5
FEW_MODELS = 5
EVENING_OUT_CALLS = 1000
IDLE_SECONDS = 10


@contextmanager
def serving(repository: Path) -> Iterator[tuple[servers.Server, Client]]:
    with (
        servers.carpool({}, machine.ALL_CORES, paths=[repository]) as server,
        Client(server.address, retries=0) as client,
    ):
        yield server, client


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


def wait_until_alone(client: Client, version: int) -> None:
    """Until that version is ready, and every other has been unloaded."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        states = {n: v.state for n, v in client.list_models()["big"].versions.items()}
        if states.pop(version, None) == "ready" and set(states.values()) <= {"unloaded"}:
            return
        time.sleep(0.02)
    raise BenchmarkError("the server did not take up a change within a minute")


def call_until(stop: threading.Event, client: Client, seed: int) -> Counter[str]:
    """Checks each answer against the version that claims to have given it."""
    counts, random = Counter[str](), np.random.default_rng(seed)
    while not stop.is_set():
        ids = random.integers(BIG_ROWS, size=2)
        try:
            out = client.run("big", {"ids": ids}, timeout=10)
        except CarpoolError:
            counts["failed"] += 1
        else:
            expected = np.repeat(ids[:, None] + out.version, WIDTH, axis=1)
            counts["right" if np.array_equal(out["y"], expected) else "wrong"] += 1
    return counts


def measure_swaps(swaps: int) -> Iterator[Row]:
    model, stop = machine.new_folder() / "big", threading.Event()
    publish(model / "1", BIG_ROWS, 1)
    resident, delays = {}, []
    with serving(model.parent) as (server, client), ThreadPoolExecutor(CALLERS) as pool:
        callers = [pool.submit(call_until, stop, client, seed) for seed in range(CALLERS)]
        try:
            for swap in range(1, swaps + 1):
                publish(model / str(swap + 1), BIG_ROWS, swap + 1)
                published = time.monotonic()
                wait_until_alone(client, swap + 1)
                delays.append(time.monotonic() - published)
                shutil.rmtree(model / str(swap))
                if swap in (EARLY_SWAPS, swaps):
                    time.sleep(3)  # The heap is trimmed a little after an unload.
                    resident[swap] = server.resident_mb()
        finally:
            stop.set()
    total = sum((caller.result() for caller in callers), Counter[str]())
    measure = f"Wrong or failed answers in {swaps} swaps of a 10 MB model, with {CALLERS} callers"
    detail = ", ".join(f"{total[kind]:,} {kind}" for kind in ("right", "wrong", "failed"))
    yield judged(measure, total["wrong"] + total["failed"], "", at_most=0, detail=detail)
    yield judged("Slowest swap, from the rename to the old version's unloading", max(delays), " s")
    change = 100 * abs(resident[swaps] / resident[EARLY_SWAPS] - 1)
    detail = "; ".join(f"{mb:.1f} MB after {swap}" for swap, mb in resident.items())
    yield judged("Change in resident memory", change, "%", at_most=10, detail=detail)


def measure_start(count: int) -> tuple[list[Row], int]:
    """Also gives the server's threads at the end."""
    repository = machine.new_folder()
    for index in range(count):
        publish(repository / f"m{index}" / "1", 4, index)
    started = time.monotonic()
    with serving(repository) as (server, client):
        ready = time.monotonic() - started
        for index in range(count):
            if client.run(f"m{index}", {"ids": np.array([3])})["y"][0, 0] != index + 3:
                raise BenchmarkError(f"model m{index} gave a wrong answer")
        answered, cpu = time.monotonic() - started, server.cpu_seconds()
        # Pools start their threads when first needed, so every server gets the same traffic.
        for _ in range(EVENING_OUT_CALLS):
            client.describe("m0")
            client.run("m0", {"ids": np.array([3])})
        idle_from = server.cpu_seconds()
        time.sleep(IDLE_SECONDS)
        idle = 100 * (server.cpu_seconds() - idle_from) / IDLE_SECONDS
        threads, resident = server.process.num_threads(), server.resident_mb()
    start = f"ready in {ready:.1f} s; {cpu:.1f} s of CPU"
    rest = f"{threads} threads; {resident:.0f} MB"
    return [
        judged(
            f"Until {count} small models have answered", answered, " s", at_most=15, detail=start
        ),
        judged(f"Share of a core when idle with {count}", idle, "%", detail=rest),
    ], threads


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--swaps", type=command.within(int, EARLY_SWAPS, 1000), default=50)
    parser.add_argument("--models", type=command.within(int, 1, 10_000), default=500)
    options = parser.parse_args()
    with command.measuring():
        rows = list(measure_swaps(options.swaps))
        (few, few_threads), (many, many_threads) = map(measure_start, (FEW_MODELS, options.models))
    # Whether a pool ever needs one more thread is down to timing.
    threads = judged("Difference in threads", abs(many_threads - few_threads), "", at_most=2)
    rows += [*few, *many, threads]
    print(f"{targets_table(rows)}\n\n{machine.describe()}")
    sys.exit(any("missed" in row.target for row in rows))


if __name__ == "__main__":
    main()
