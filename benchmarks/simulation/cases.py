"""Every machine under every kind of traffic, and the fixed settings to compare with."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from benchmarks.simulation.engine import Tally, simulate
from benchmarks.simulation.machines import Machine, gpu, gpu_waves, minilm, mlp, slow_memory
from benchmarks.simulation.traffic import Bursty, ClosedLoop, Steady, Traffic
from carpool_batching import BatchingOptions

GRID_SIZES = (1, 4, 8, 16, 32, 64, 128, 256)
GRID_TIMEOUTS_MS = (0, 1, 3, 10)

# Each with a deadline that its users might set.
MACHINES = {
    "mlp": (Machine(mlp), 0.025),
    "minilm": (Machine(minilm), 0.25),
    "minilm drifting": (Machine(minilm, drifts=True), 0.25),
    "minilm x4": (Machine(minilm, instances=4), 0.25),
    "slow memory": (Machine(slow_memory), 0.25),
    "gpu": (Machine(gpu), 0.05),
    "gpu x2": (Machine(gpu, instances=2), 0.05),
    "gpu waves": (Machine(gpu_waves), 0.05),
}


@dataclass(frozen=True)
class Case:
    machine: Machine
    traffic: Traffic
    seconds: float

    def learned(self, seed: int = 0, turn_seconds: float = 0.0) -> Tally:
        options = self._options()
        return simulate(self.machine, self.traffic, options, self.seconds, seed, turn_seconds)

    def best_fixed(self, seed: int = 0) -> tuple[Tally, BatchingOptions]:
        grid = [
            replace(self._options(), max_batch_size=size, batch_timeout_ms=timeout)
            for size in GRID_SIZES
            for timeout in (GRID_TIMEOUTS_MS if size > 1 else [0])
        ]
        tried = ((simulate(self.machine, self.traffic, o, self.seconds, seed), o) for o in grid)
        return max(tried, key=lambda pair: pair[0].rate)

    def _options(self) -> BatchingOptions:
        return BatchingOptions(pad={} if self.traffic.tokens else {"ids": 0})


def _traffics(capacity: float, deadline: float) -> Iterator[tuple[str, Traffic, float]]:
    """Each with about how many requests a second it makes."""
    yield "1 caller", ClosedLoop(callers=1, away=0.3e-3), capacity / 20
    for callers, away_ms in [(16, 0.3), (64, 0.3), (64, 1), (64, 5), (512, 1)]:
        traffic = ClosedLoop(callers=callers, away=away_ms / 1000)
        yield f"{callers} callers, {away_ms} ms away", traffic, capacity * min(1, callers / 256)
    yield "steady 70%", Steady(rate=0.7 * capacity, deadline=deadline), 0.7 * capacity
    yield "steady 300%", Steady(rate=3 * capacity, deadline=deadline), 3 * capacity
    burst = max(8, round(capacity * deadline / 4))
    yield "bursty 50%", Bursty(rate=capacity / 2, burst=burst, deadline=deadline), capacity / 2


def _cases() -> Iterator[tuple[str, Case]]:
    for name, (machine, deadline) in MACHINES.items():
        for kind, traffic, rate in _traffics(machine.best_rate(32), deadline):
            # About as many requests in each case, and enough runs for a policy to learn from.
            seconds = max(15_000 / rate, 150 * machine.cost(1, 32))
            seconds = min(seconds, 12_000 * machine.cost(1, 32) / machine.instances)
            yield f"{name}: {kind}", Case(machine, traffic, seconds)
    for name in ("minilm", "slow memory", "mlp", "gpu"):
        traffic = ClosedLoop(callers=64, away=0.3e-3, tokens=None)
        seconds = 15_000 / min(MACHINES[name][0].best_rate(14), 8000)
        yield f"{name}: 64 callers, mixed lengths", Case(MACHINES[name][0], traffic, seconds)


CASES = dict(_cases())
