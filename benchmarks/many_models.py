"""Five times as many models as fit in the memory budget, under skewed traffic."""

import argparse
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import command, machine, servers
from benchmarks.harness.report import judged, targets_table
from benchmarks.lifecycle import WIDTH, publish
from carpool_client import CarpoolError, Client

MODEL_MB = 50
ROWS = MODEL_MB * 10**6 // (4 * WIDTH)
CALLERS = 8
SKEW = 1.2


def make_repository(count: int) -> Path:
    """The models are hard links to one file, and each load still makes a copy of its own."""
    publish(original := machine.new_folder() / "original", ROWS, 0)
    repository = machine.new_folder()
    for index in range(count):
        (folder := repository / f"m{index}").mkdir()
        (folder / "model.onnx").hardlink_to(original / "model.onnx")
        (folder / "carpool.toml").write_text('versions.load = "on_demand"')
    return repository


def call(client: Client, index: int, row: int) -> tuple[str, float]:
    started = time.monotonic()
    try:
        answer = client.run(f"m{index}", {"ids": np.array([row])}, timeout=30)["y"]
    except CarpoolError:
        return "failed", time.monotonic() - started
    return "right" if (answer == row).all() else "wrong", time.monotonic() - started


def call_until(end: float, client: Client, count: int, seed: int) -> list[tuple[str, float]]:
    """The model of rank k is called in proportion to k to the power of minus `SKEW`."""
    random, weights, calls = np.random.default_rng(seed), np.arange(1, count + 1) ** -SKEW, []
    while time.monotonic() < end:
        index = random.choice(count, p=weights / weights.sum())
        calls.append(call(client, index, random.integers(ROWS)))
    return calls


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=command.within(int, 1, 1000), default=200)
    parser.add_argument("--budget-mib", type=command.within(int, 256, 16384), default=2048)
    parser.add_argument("--seconds", type=command.within(float, 0.1, 600), default=30)
    options = parser.parse_args()
    count, budget = options.models, options.budget_mib * 2**20
    settings = f"memory_budget = {budget}"
    with (
        command.measuring(),
        servers.carpool({}, machine.ALL_CORES, settings, [make_repository(count)]) as server,
        Client(server.address, retries=0) as client,
        ThreadPoolExecutor(CALLERS) as pool,
    ):
        first = [call(client, index, index) for index in reversed(range(count))]
        caller = partial(call_until, time.monotonic() + options.seconds, client, count)
        skewed = [each for calls in pool.map(caller, range(CALLERS)) for each in calls]
        models = client.list_models().values()
        states = Counter(v.state for model in models for v in model.versions.values())
        peak = server.peak_mb()
    total = Counter(kind for kind, _ in first + skewed)
    cold = 1000 * np.median([seconds for _, seconds in first])
    median, p99 = 1000 * np.quantile([seconds for _, seconds in skewed], [0.5, 0.99])
    rows = [
        judged(
            f"Wrong or failed answers from {count} models of {MODEL_MB} MB",
            total["wrong"] + total["failed"],
            "",
            at_most=0,
            detail=f"{total['right']:,} right",
        ),
        judged(
            f"Peak resident memory, with a budget of {budget / 1e6:.0f} MB",
            peak,
            " MB",
            at_most=round(budget / 1e6 + MODEL_MB),
            detail=", ".join(f"{n} {state}" for state, n in sorted(states.items())),
        ),
        judged("A model's first request, alone (median)", cold, " ms"),
        judged(
            f"Requests a second from {CALLERS} callers",
            len(skewed) / options.seconds,
            "",
            detail=f"median {median:.1f} ms; p99 {p99:.0f} ms",
        ),
    ]
    print(f"{targets_table(rows)}\n\n{machine.describe()}")
    sys.exit(any("missed" in row.target for row in rows))


if __name__ == "__main__":
    main()
