"""Passes rows one by one through `Client.map`: the rate, and both sides' CPU time and memory."""

import argparse
import asyncio
import time
from collections.abc import Iterator
from typing import NamedTuple

import psutil

from benchmarks.harness import command, machine
from benchmarks.harness.report import Row, judged, targets_table
from benchmarks.harness.rounds import Rounds
from benchmarks.harness.servers import Server, carpool
from benchmarks.harness.workloads import Tensors, check, floats, mlp
from carpool_client import AsyncClient, Client, Outputs

DISTINCT_ROWS = 256
CHECK_EVERY = 997


class Usage(NamedTuple):
    resident_mb: float
    cpu_seconds: float


class Tally:
    """Takes each result, checks some, and notes both processes' usage at 10% and 100%."""

    def __init__(self, rows: int, server: Server) -> None:
        self._distinct = floats(DISTINCT_ROWS, mlp().feeds["x"].shape[1])["x"]
        self._expected = mlp().answer({"x": self._distinct})["y"]
        self._server = server
        self._rows = rows
        self._seen = self._batch_rows = 0
        self._marks: list[tuple[float, Usage, Usage]] = []

    def feeds(self) -> Iterator[Tensors]:
        return ({"x": self._distinct[index % DISTINCT_ROWS, None]} for index in range(self._rows))

    def take(self, out: Outputs) -> None:
        if self._seen % CHECK_EVERY == 0:
            check(out, {"y": self._expected[self._seen % DISTINCT_ROWS, None]})
        self._seen += 1
        self._batch_rows += out.metadata.batch_size
        if self._seen in (self._rows // 10, self._rows):
            client = Usage(psutil.Process().memory_info().rss / 1e6, time.process_time())
            server = Usage(self._server.resident_mb(), self._server.cpu_seconds())
            self._marks.append((time.perf_counter(), client, server))

    def report(self, bare_rate: float) -> Iterator[Row]:
        (began, *early), (ended, *late) = self._marks
        rows = self._rows - self._rows // 10
        rate = rows / (ended - began)
        batch = f"a row's batch had {self._batch_rows / self._seen:.0f} on average"
        yield judged("Rows after the first 10%", rate, "/s", detail=batch)
        yield judged(
            "Against the bare model's best", rate / bare_rate, detail=f"{bare_rate:,.0f}/s"
        )
        for side, first, last in zip(("Client", "Server"), early, late, strict=True):
            microseconds = (last.cpu_seconds - first.cpu_seconds) / rows * 1e6
            yield judged(f"{side}'s CPU time a row", microseconds, " µs")
            before = f"{first.resident_mb:.1f} MB at 10%"
            yield judged(f"{side}'s memory at the end", last.resident_mb, " MB", detail=before)


def map_blocking(address: str, parallel: int, tally: Tally) -> None:
    with Client(address, retries=0) as client:
        for out in client.map("mlp", tally.feeds(), num_parallel_calls=parallel):
            tally.take(out)


async def map_async(address: str, parallel: int, tally: Tally) -> None:
    async with AsyncClient(address, retries=0) as client:
        async for out in client.map("mlp", tally.feeds(), num_parallel_calls=parallel):
            tally.take(out)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=command.within(int, 10, 10**8), default=1_000_000)
    parser.add_argument("--num-parallel-calls", type=command.within(int, 1, 10**5), default=256)
    parser.add_argument("--asyncio", action="store_true", help="use AsyncClient")
    options = parser.parse_args()
    with command.measuring(), carpool({"mlp": {"path": mlp().path}}) as server:
        (bare,) = Rounds(1, 0.6).screen(mlp().bare_by_size()).values()
        bare_rate, tally = bare(1).rate, Tally(options.rows, server)
        if options.asyncio:
            asyncio.run(map_async(server.address, options.num_parallel_calls, tally))
        else:
            map_blocking(server.address, options.num_parallel_calls, tally)
    print(targets_table(tally.report(bare_rate)))
    print(f"\n{options.rows:,} rows. {machine.describe()}")


if __name__ == "__main__":
    main()
