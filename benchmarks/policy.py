"""The learned policy on real models: against fixed settings, in overload, and on mixed lengths."""

import asyncio
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from benchmarks.harness import command
from benchmarks.harness.h2load import load
from benchmarks.harness.protocols import RUN
from benchmarks.harness.report import Row, compared, judged
from benchmarks.harness.rounds import Rounds, Sample, spread
from benchmarks.harness.servers import Server, carpool
from benchmarks.harness.workloads import (
    PADDING_TABLE,
    Tensors,
    Workload,
    check,
    minilm,
    mlp,
    random_tokens,
    tokens,
)
from carpool_client import AsyncClient, DeadlineExceeded, Unavailable

CALLERS = 64
TIMEOUTS_MS = (0, 2)
FINALISTS = 3
OVERLOAD = 3
DEADLINE_SECONDS = 0.25
MIXED_REQUESTS = 256
# Guesses at what one more run costs, in tokens.
RUN_COSTS = (5, 15, 45)
PATIENCE_SECONDS = 60
# These rounds begin and end with an empty queue, which must be a small part of them.
LONG_ROUNDS = 4


def against_grid(
    name: str, make: Callable[[], Workload], sizes: Sequence[int], rounds: Rounds
) -> Iterator[Row]:
    workload = make()
    rounds = rounds.longer(workload.slowness)
    models: dict[str, dict[str, object]] = {"default": {"path": workload.path}}
    for size, timeout_ms in itertools.product(sizes, TIMEOUTS_MS):
        models[f"batch{size}_wait{timeout_ms}ms"] = {
            "path": workload.path,
            "batching.max_batch_size": size,
            "batching.batch_timeout_ms": timeout_ms,
            "batching.safety_check": False,  # It only adds to the time to load.
        }
    with carpool(models) as server:
        grid = {model: load(server, RUN, model, workload, CALLERS) for model in models}
        default = grid.pop("default")
        results = rounds.alternate({"default": default, **rounds.best(grid, FINALISTS)})
    measure = f"`{name}`: default settings against the best of {len(grid)} fixed ones"
    yield compared(measure, results, *results, at_least=0.95)


def overload(rounds: Rounds) -> Iterator[Row]:
    workload, random = minilm(), np.random.default_rng(0)
    [(name, bare)] = rounds.best(workload.bare_by_size(), FINALISTS).items()
    with carpool({"minilm": {"path": workload.path}}) as server:

        def on_time(seconds: float) -> Sample:
            # Capacity is taken afresh, so that the overload stays the same as the machine drifts.
            offered = OVERLOAD * bare(seconds / 4).rate
            # Given how many there are, Poisson arrivals are spread uniformly.
            arrivals = np.sort(random.uniform(0, seconds, max(1, round(offered * seconds))))
            sample = asyncio.run(_open_loop(server, workload, arrivals, seconds))
            time.sleep(DEADLINE_SECONDS)  # A batch that was too late may still be running.
            return sample

        results = rounds.longer(LONG_ROUNDS).alternate({"on time": on_time, name: bare})
    measure = f"`overload`: answers on time at {OVERLOAD}x capacity, against the bare model's best"
    yield compared(measure, results, *results, at_least=0.92)
    yield judged("Their p99 latency", spread(results["on time"], "p99_ms"), " ms")


async def _open_loop(
    server: Server, workload: Workload, arrivals: Sequence[float], seconds: float
) -> Sample:
    """A request's deadline runs from when it was due to be sent, even if this process was late."""
    answers: list[tuple[float, float, Tensors]] = []

    async def call(due: float) -> None:
        try:
            left = max(due + DEADLINE_SECONDS - time.perf_counter(), 1e-3)
            out = await client.run("minilm", workload.feeds, timeout=left)
        except (DeadlineExceeded, Unavailable):
            return
        if (now := time.perf_counter()) <= due + DEADLINE_SECONDS:
            answers.append((now - began, now - due, out))

    async with AsyncClient(server.address, retries=0) as client:
        await client.run("minilm", workload.feeds, timeout=PATIENCE_SECONDS)
        began, calls = time.perf_counter(), []
        for arrival in arrivals:
            await asyncio.sleep(began + arrival - time.perf_counter())
            calls.append(asyncio.create_task(call(began + arrival)))
        await asyncio.gather(*calls)
    if not answers:
        return Sample(0, np.nan, np.nan)
    ends, latencies, outputs = zip(*answers, strict=True)
    expected = workload.answer(workload.feeds)
    for out in outputs:
        check(out, expected)
    # The model works on after the last arrival, and that time counts too.
    return Sample(len(answers) / max(seconds, *ends), *np.percentile(latencies, (50, 99)) * 1e3)


def mixed(rounds: Rounds) -> Iterator[Row]:
    workload, random = minilm(), np.random.default_rng(0)
    lengths = random.lognormal(np.log(12), 0.6, MIXED_REQUESTS).round().clip(4, 128).astype(int)
    requests = [random_tokens(random, length) for length in lengths]
    expected = [workload.answer(feeds) for feeds in requests]
    differences: list[float] = []
    with carpool({"minilm": {"path": workload.path, **PADDING_TABLE}}) as server:

        def served(seconds: float) -> Sample:
            sample, answers = asyncio.run(_closed_loop(server, requests, seconds))
            differences.extend(check(out, expected[index]) for index, out in answers)
            return sample

        groupings = {
            f"a run as {cost} tokens": partial(workload.bare, list(ideal_batches(requests, cost)))
            for cost in RUN_COSTS
        }
        [ideal] = rounds.best(groupings, FINALISTS).values()
        contenders = {"served": served, "bare": partial(workload.bare, requests), "ideal": ideal}
        results = rounds.longer(LONG_ROUNDS).alternate(contenders)
    measure = "`mixed`: the padding table alone, against the bare model one at a time"
    yield compared(measure, results, "served", "bare", at_least=1.5)
    yield compared("The same for ideal batches, with no server", results, "ideal", "bare")
    detail = f"of {len(differences):,} answers"
    yield judged("Largest difference from the bare model", max(differences), "", detail=detail)


def ideal_batches(requests: Sequence[Tensors], run_cost: int) -> Iterator[Tensors]:
    """Each `CALLERS` requests, in the groups that make padded tokens plus runs cost least."""
    for first in range(0, len(requests), CALLERS):
        rows = sorted(requests[first : first + CALLERS], key=_length)
        cheapest: list[tuple[int, list[Sequence[Tensors]]]] = [(0, [])]
        for end, longest in enumerate(rows, 1):
            options = (
                (cost + run_cost + (end - start) * _length(longest), [*groups, rows[start:end]])
                for start, (cost, groups) in enumerate(cheapest)
            )
            cheapest.append(min(options, key=lambda option: option[0]))
        for group in cheapest[-1][1]:
            padded = [tokens(feeds["input_ids"][0], _length(group[-1])) for feeds in group]
            yield {name: np.concatenate([feeds[name] for feeds in padded]) for name in padded[0]}


def _length(feeds: Tensors) -> int:
    return feeds["input_ids"].size


async def _closed_loop(
    server: Server, requests: Sequence[Tensors], seconds: float
) -> tuple[Sample, list[tuple[int, Tensors]]]:
    """Whole passes over `requests`, as the bare model makes, so both see the same lengths."""
    answers = []

    def indexes() -> Iterator[int]:
        while True:
            yield from range(len(requests))
            if time.perf_counter() - began >= seconds:
                return

    async def caller(shared: Iterator[int]) -> None:
        for index in shared:
            out = await client.run("minilm", requests[index], timeout=PATIENCE_SECONDS)
            answers.append((index, out))

    async with AsyncClient(server.address, retries=0) as client:
        await client.run("minilm", requests[0], timeout=PATIENCE_SECONDS)
        began, shared = time.perf_counter(), indexes()
        await asyncio.gather(*(caller(shared) for _ in range(CALLERS)))
        return Sample(len(answers) / (time.perf_counter() - began)), answers


PARTS = {
    "mlp": partial(against_grid, "mlp", mlp, (8, 16, 32, 48, 64)),
    "minilm": partial(against_grid, "minilm", minilm, (2, 4, 8, 16, 32, 64)),
    "overload": overload,
    "mixed": mixed,
}

if __name__ == "__main__":
    command.main(__doc__, PARTS, Rounds(5, 1))
