"""An ONNX model's rate alone, against its rate while a pure-Python model is saturated."""

import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from benchmarks.harness import command, machine
from benchmarks.harness.h2load import load
from benchmarks.harness.protocols import RUN
from benchmarks.harness.report import Row, compared, judged
from benchmarks.harness.rounds import Rounds, Sample, spread
from benchmarks.harness.servers import carpool
from benchmarks.harness.workloads import check, mlp, tiny
from carpool_client import Client

NEIGHBOUR_CALLERS = 8
PATIENCE_SECONDS = 60
# It gives the answers of `tiny`, after a few milliseconds a row with the GIL held.
BUSY_MODEL = """
from carpool_server import TensorSpec

class Model:
    inputs = {"x": TensorSpec("float32", (None, 16))}
    outputs = {"y": TensorSpec("float32", (None, 16))}

    def run(self, x):
        total = 0
        for step in range(50_000 * len(x)):
            total += step % 7
        return {"y": x / 2 + 2}
"""


def call_until(stop: threading.Event, client: Client) -> int:
    answers, expected = 0, tiny().answer(tiny().feeds)
    while not stop.is_set():
        check(client.run("busy", tiny().feeds, timeout=PATIENCE_SECONDS), expected)
        answers += 1
    return answers


def beside_python(where: str, cores: list[int], rounds: Rounds) -> Iterator[Row]:
    busy = machine.new_folder() / "model.py"
    busy.write_text(BUSY_MODEL)
    models = {"mlp": {"path": mlp().path}, "busy": {"path": busy, "execution.pool": "python"}}
    neighbour_samples = []
    with (
        carpool(models, cores, "[pools.python]\nthreads = 1") as server,
        Client(server.address, retries=0) as client,
    ):
        alone, crowded = (load(server, RUN, "mlp", mlp()) for _ in range(2))

        def beside(seconds: float) -> Sample:
            stop, began = threading.Event(), time.perf_counter()
            with ThreadPoolExecutor(NEIGHBOUR_CALLERS) as pool:
                callers = [pool.submit(call_until, stop, client) for _ in range(NEIGHBOUR_CALLERS)]
                try:
                    sample = crowded(seconds)
                finally:
                    stop.set()
            answers = sum(caller.result() for caller in callers)
            neighbour_samples.append(Sample(answers / (time.perf_counter() - began)))
            return sample

        results = rounds.alternate({"beside": beside, "alone": alone})
    measure = f"`mlp` beside a saturated Python model, server on {where}"
    yield compared(measure, results, "beside", "alone", at_least=0.5)
    rates = spread(neighbour_samples[-rounds.count :])
    yield judged("The Python model's rate meanwhile", rates, "/s")


PARTS = {
    "pinned": partial(beside_python, "one core", machine.SERVER_CORE),
    "unpinned": partial(beside_python, "every core", machine.ALL_CORES),
}

if __name__ == "__main__":
    command.main(__doc__, PARTS, Rounds(7, 2))
