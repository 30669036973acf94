"""Passes rows one by one through `Client.map` to a `carpool serve` process, on loopback.

It reports the rate beside the bare model's, the CPU time of a row on each side, and the resident
memory of both at 10% and at 100% of the rows. It reads /proc, so it needs Linux.

    python benchmarks/client_map.py [--rows 1000000] [--num-parallel-calls 256] [--asyncio]
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import argparse
import asyncio
import contextlib
import itertools
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

from carpool_client import AsyncClient, Client, Outputs

WIDTHS = (256, 1024, 1024, 1024, 16)
DISTINCT_ROWS = 256
CHECK_EVERY = 997


class Usage(NamedTuple):
    resident_mb: float
    cpu_seconds: float

    @staticmethod
    def of(pid: int) -> "Usage":
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        cpu_seconds = (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")
        return Usage(int(fields[21]) * os.sysconf("SC_PAGE_SIZE") / 1e6, cpu_seconds)


class Tally:
    """Takes each result, checks some, and notes both processes' usage at 10% and 100%."""

    def __init__(self, rows: int, expected: np.ndarray, server_pid: int) -> None:
        self.seen = self.batch_rows = 0
        self.marks: list[tuple[float, Usage, Usage]] = []
        self.marked_at = (rows // 10, rows)
        self._expected = expected
        self._server_pid = server_pid

    def take(self, out: Outputs) -> None:
        if self.seen % CHECK_EVERY == 0:
            expected = self._expected[self.seen % DISTINCT_ROWS]
            np.testing.assert_allclose(out["y"][0], expected, rtol=1e-3, atol=1e-4)
        self.seen += 1
        self.batch_rows += out.metadata.batch_size
        if self.seen in self.marked_at:
            usages = Usage.of(os.getpid()), Usage.of(self._server_pid)
            self.marks.append((time.perf_counter(), *usages))


def save_mlp(path: Path) -> None:
    random, nodes, weights, last = np.random.default_rng(0), [], [], "x"
    for layer, shape in enumerate(itertools.pairwise(WIDTHS)):
        weight = random.standard_normal(shape, np.float32) / np.float32(shape[0] ** 0.5)
        weights.append(numpy_helper.from_array(weight, f"weight{layer}"))
        is_last = layer == len(WIDTHS) - 2
        product = "y" if is_last else f"product{layer}"
        nodes.append(helper.make_node("MatMul", [last, f"weight{layer}"], [product]))
        if not is_last:
            nodes.append(helper.make_node("Relu", [product], [last := f"hidden{layer}"]))
    x, y = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (None, width))
        for name, width in (("x", WIDTHS[0]), ("y", WIDTHS[-1]))
    )
    graph = helper.make_graph(nodes, "mlp", [x], [y], weights)
    opsets = [helper.make_opsetid("", 21)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def run_bare(path: Path, rows: np.ndarray) -> tuple[np.ndarray, float]:
    """The model's answers, and its best rows a second on one thread, over batch sizes."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)
    rates = []
    for size in (16, 32, 64, 128, 256):
        began, runs = time.perf_counter(), 0
        while (seconds := time.perf_counter() - began) < 0.3:
            session.run(None, {"x": rows[:size]})
            runs += 1
        rates.append(runs * size / seconds)
    return session.run(None, {"x": rows})[0], max(rates)


@contextlib.contextmanager
def serve(path: Path) -> Iterator[tuple[str, int]]:
    """Yields the server's gRPC address and process id."""
    command = [sys.executable, "-m", "carpool_server", "serve", path, "--port=0", "--http-port=0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            for line in process.stdout:
                if found := re.search(r"gRPC on (\S+)", line):
                    yield found[1], process.pid
                    return
            sys.exit("the server did not start")
        finally:
            process.terminate()


def map_blocking(address: str, feeds: Iterator[dict], parallel: int, tally: Tally) -> None:
    with Client(address, retries=0) as client:
        for out in client.map("mlp", feeds, num_parallel_calls=parallel):
            tally.take(out)


async def map_async(address: str, feeds: Iterator[dict], parallel: int, tally: Tally) -> None:
    async with AsyncClient(address, retries=0) as client:
        async for out in client.map("mlp", feeds, num_parallel_calls=parallel):
            tally.take(out)


def report(tally: Tally, bare_rate: float) -> None:
    (began, *early), (ended, *late) = tally.marks
    rows = tally.marked_at[1] - tally.marked_at[0]
    rate = rows / (ended - began)
    print(f"{tally.seen:,} rows; a row's batch had {tally.batch_rows / tally.seen:.0f} on average")
    print(f"{rate:,.0f} rows/s after the first 10%")
    print(f"{rate / bare_rate:.0%} of the bare model's best on one thread, {bare_rate:,.0f} rows/s")
    for side, first, last in zip(("client", "server"), early, late, strict=True):
        microseconds = (last.cpu_seconds - first.cpu_seconds) / rows * 1e6
        print(
            f"{side}: {microseconds:.0f} µs of CPU a row; resident "
            f"{first.resident_mb:.1f} MB at 10%, {last.resident_mb:.1f} MB at 100%"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--num-parallel-calls", type=int, default=256)
    parser.add_argument("--asyncio", action="store_true", help="use AsyncClient")
    arguments = parser.parse_args()
    if arguments.rows < 10:
        parser.error("--rows must be at least 10")
    rows = np.random.default_rng(1).standard_normal((DISTINCT_ROWS, WIDTHS[0]), np.float32)
    feeds = ({"x": rows[index % DISTINCT_ROWS, None]} for index in range(arguments.rows))
    with tempfile.TemporaryDirectory() as folder:
        save_mlp(path := Path(folder, "mlp.onnx"))
        expected, bare_rate = run_bare(path, rows)
        with serve(path) as (address, pid):
            tally = Tally(arguments.rows, expected, pid)
            if arguments.asyncio:
                asyncio.run(map_async(address, feeds, arguments.num_parallel_calls, tally))
            else:
                map_blocking(address, feeds, arguments.num_parallel_calls, tally)
    report(tally, bare_rate)


if __name__ == "__main__":
    main()
