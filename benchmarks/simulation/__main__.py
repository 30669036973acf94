"""Prints each case's result, and fails if the learned policy is under its floor in any."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.simulation.cases import CASES
from carpool_batching.core.cpus import usable_cpus

FLOOR = 0.95


def compare(seed: int, name: str) -> tuple[float, str]:
    learned, (fixed, setting) = CASES[name].learned(seed), CASES[name].best_fixed(seed)
    ratio = learned.rate / fixed.rate
    return ratio, (
        f"{name:42} {ratio:6.2f} {learned.rate:8.0f} {learned.mean_latency * 1e3:7.1f}"
        f" {fixed.rate:8.0f} {fixed.mean_latency * 1e3:7.1f}"
        f"  {setting.max_batch_size} rows, {setting.batch_timeout_ms} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("match", nargs="?", default="", help="only cases with this in their name")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    names = [name for name in CASES if arguments.match in name]
    print(f"{'on-time answers a second, mean ms':42}  ratio  learned {'':7}    fixed {'':7}  best")
    ratios = []
    with ProcessPoolExecutor(usable_cpus()) as workers:
        for ratio, line in workers.map(partial(compare, arguments.seed), names):
            ratios.append(ratio)
            print(line, flush=True)
    print(f"{len(ratios)} cases; the lowest ratio is {min(ratios):.3f}")
    if min(ratios) < FLOOR:
        sys.exit(f"The learned policy is under {FLOOR:.0%} of the best fixed setting")


if __name__ == "__main__":
    main()
