"""What a run costs on the simulated machines."""

import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

# Rows a second of all-MiniLM-L6-v2 on one core, by tokens and batch size. Batches of 256 continue
# the trend; the others were measured.
_MINILM_BATCHES = (1, 4, 16, 64, 256)
_MINILM_RATES = {
    8: (305, 620, 887, 934, 800),
    32: (153, 224, 219, 180, 150),
    128: (48, 52, 43, 32, 26),
}


@cache
def minilm(rows: int, tokens: int) -> float:
    """A CPU whose cache overflows: past a few rows, a larger batch is slower."""
    by_tokens = [
        np.interp(math.log(rows), np.log(_MINILM_BATCHES), np.log(rates))
        for rates in _MINILM_RATES.values()
    ]
    return rows / math.exp(np.interp(math.log(tokens), np.log(list(_MINILM_RATES)), by_tokens))


def slow_memory(rows: int, tokens: int) -> float:
    """The same model on a busy host, where each run must read the weights from memory again."""
    return 5.6e-3 + 325e-6 * rows * tokens * (1 + min(0.3, rows * tokens / 7000))


def mlp(rows: int, tokens: int) -> float:
    """A CPU on which most of the cost is per row."""
    return 190e-6 + 55e-6 * rows


def gpu(rows: int, tokens: int) -> float:
    """A GPU on which most of the cost is per run."""
    return 5e-3 + 0.6e-6 * rows * tokens


def gpu_waves(rows: int, tokens: int) -> float:
    """A GPU that fills up every 64 rows, so the cost is a staircase."""
    return 1e-3 + 4e-3 * math.ceil(rows / 64)


@dataclass(frozen=True)
class Machine:
    cost: Callable[[int, int], float]
    instances: int = 1
    drifts: bool = False
    """Whether it is 1.8 times slower in every other quarter of the simulation."""

    def best_rate(self, tokens: int) -> float:
        """Rows a second at the best batch size, without noise or drift."""
        return self.instances * max(rows / self.cost(rows, tokens) for rows in range(1, 257))

    def run_seconds(
        self, rows: int, tokens: int, progress: float, first: bool, chance: random.Random
    ) -> float:
        seconds = self.cost(rows, tokens) * chance.lognormvariate(0, 0.08)
        if first:
            seconds += 20 * self.cost(1, tokens)
        if chance.random() < 0.01:
            seconds += 3 * self.cost(1, tokens)  # Another process had the core.
        return seconds * (1.8 if self.drifts and int(progress * 4) % 2 else 1.0)
