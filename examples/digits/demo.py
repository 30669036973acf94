"""Loads the digits classifier from many callers, with batching off and on, and prints both."""

import argparse
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from carpool_client import Client

HERE = Path(__file__).parent
CALLERS = 4
IN_FLIGHT_EACH = 64


def load(client: Client, model: str, requests: int) -> str:
    pixels, labels = np.load(HERE / "samples.npz")["pixels"], np.load(HERE / "labels.npy")
    picks = np.arange(requests // CALLERS) % len(pixels)

    def caller(_: int) -> list[tuple[int, int, float]]:
        images = ({"pixels": pixels[pick : pick + 1]} for pick in picks)
        answers = client.map(model, images, ["label"], num_parallel_calls=IN_FLIGHT_EACH)
        return [(a["label"][0], a.metadata.batch_size, a.metadata.cost_seconds) for a in answers]

    started = time.perf_counter()
    with ThreadPoolExecutor(CALLERS) as callers:
        guesses, sizes, costs = np.array(list(callers.map(caller, range(CALLERS)))).T
    rate = guesses.size / (time.perf_counter() - started)
    # A batch of n rows is reported n times.
    mean_batch = sizes.size / np.sum(1 / sizes)
    correct = np.mean(labels[picks] == guesses.T)
    return f"{model:14}{rate:12,.0f}{mean_batch:12.1f}{costs.mean() * 1e6:18.1f}{correct:10.1%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=20_000)
    requests = max(CALLERS, parser.parse_args().requests)
    serve = ["serve", "--config", HERE / "demo.toml", "--port", "0", "--http-port", "0"]
    command = [sys.executable, "-m", "carpool_server", *serve]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            found = filter(None, (re.search(r"gRPC on (\S+)", line) for line in server.stdout))
            with Client(next(found)[1]) as client:
                print(f"\n{requests:,} one-image requests, {CALLERS * IN_FLIGHT_EACH} at a time\n")
                print(f"{'':14}{'requests/s':>12}{'mean batch':>12}{'model µs each':>18}   correct")
                for model in ("batching-off", "batching-on"):
                    print(load(client, model, requests))
        finally:
            server.terminate()
            server.communicate()


if __name__ == "__main__":
    main()
