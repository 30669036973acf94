"""Prepares a benchmark's requests, and runs its steps in turn on one process or several."""

import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import starmap
from pathlib import Path
from typing import Any

from carpool_batching import InvalidInput, Tensors, made_up_feeds
from carpool_client import CarpoolError, Client, DeadlineExceeded, Unavailable
from carpool_server.cli.bench import compiled, generator
from carpool_server.cli.bench.generator import Workload
from carpool_server.cli.bench.tally import Step, Tally
from carpool_server.cli.common.connecting import Target
from carpool_server.cli.common.errors import UserError
from carpool_server.cli.common.reading import read_sample
from carpool_server.feeds.form import RowForm
from carpool_server.feeds.reading import MAX_SAMPLE_BYTES, request_bytes

_MADE_UP_REQUESTS = 8
_START_SECONDS = 120.0


def prepare(
    target: Target, file: Path | None, whole: bool, length: int | None, timeout: float
) -> Workload:
    """Tries one request, so that a sweep is not spent on timing errors."""
    try:
        requests = (
            read_sample(file, RowForm(target.spec, whole)) if file else _made_up(target, length)
        )
        with target.connection.open(Client) as client:
            client.run(target.model, requests[0], timeout=timeout, **target.choices)
    except DeadlineExceeded:
        raise UserError(f"a first request took over {timeout:g} s; raise --timeout") from None
    except Unavailable as error:
        raise UserError(f"a first request was refused ({error.message}); try again") from None
    except (CarpoolError, InvalidInput) as error:
        if file:
            raise UserError(f"the first row of {file} failed: {error.message}") from None
        raise UserError(
            f"made-up inputs failed ({error.message}); give real ones with --input"
        ) from None
    return Workload(target, requests, timeout)


def sweep(
    workload: Workload, steps: Sequence[Step], processes: int
) -> Iterator[tuple[Step, Tally]]:
    """Leaves out later steps once waiting for answers has taken a whole timeout beyond the plan."""
    most = workload.most_in_flight * processes
    if any((step.concurrency or 0) > most for step in steps):
        raise UserError(f"at most {most:,} such requests fit in flight; lower --concurrency")
    addresses = compiled.reachable_addresses(workload.target.connection)
    generate = partial(compiled.generate, addresses) if addresses else generator.generate
    with _starmap(processes) as run_all:
        overrun = 0.0
        for step in steps:
            started = time.monotonic()
            shares = [(workload, share, seed) for seed, share in enumerate(step.shares(processes))]
            tally = Tally.of_all(list(run_all(generate, shares)))
            overrun += time.monotonic() - started - step.seconds
            yield step, tally
            if overrun >= workload.timeout or not tally.latencies:
                return


def _made_up(target: Target, length: int | None) -> list[Tensors]:
    make = partial(made_up_feeds, target.spec, length=length)
    first = make()
    count = min(_MADE_UP_REQUESTS, MAX_SAMPLE_BYTES // (request_bytes(first) or 1))
    return [first, *(make(seed=seed) for seed in range(1, count))]


@contextmanager
def _starmap(processes: int) -> Iterator[Callable[..., Any]]:
    if processes == 1:
        yield starmap
        return
    context = multiprocessing.get_context("spawn")  # gRPC does not survive a fork.
    all_here = context.Barrier(processes + 1)
    with context.Pool(processes, _start_worker, [all_here]) as pool:
        all_here.wait(_START_SECONDS)
        yield pool.starmap


def _start_worker(all_here: Any) -> None:
    """Each has imported what it needs by now, so that they all begin a step together."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends them.
    all_here.wait()
