"""Sequences beside the same model without state, and a Python model beside Triton running it."""

import itertools
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import grpc
import numpy as np
import onnx
import onnx.parser

from benchmarks.harness import BenchmarkError, command, machine, servers
from benchmarks.harness.h2load import load
from benchmarks.harness.protocols import MODEL_INFER, RUN
from benchmarks.harness.report import Row, compared
from benchmarks.harness.rounds import Rounds, Sample
from benchmarks.harness.workloads import Workload, check, floats, mlp, tiny
from benchmarks.peers.servers import PEERS, Setting, triton_repository
from carpool_protos.v1.inference_pb2 import RunRequest, SequenceStep

CALLERS = 64
_INPUTS, _HIDDEN = 256, 1024
_CELL = f"""
<ir_version: 10, opset_import: ["": 21]>
cell (float[N, {_INPUTS}] x, float[N, {_HIDDEN}] h) => (float[N, 16] y, float[N, {_HIDDEN}] h_next)
{{
    both = Concat<axis = 1>(x, h)
    gate_in = MatMul(both, gate_weights)  gate = Sigmoid(gate_in)
    fresh_in = MatMul(both, fresh_weights)  fresh = Tanh(fresh_in)
    change = Sub(fresh, h)  gated = Mul(gate, change)  h_next = Add(h, gated)
    y = MatMul(h_next, out_weights)
}}
"""
_ids = itertools.count(1)


def _gated_cell() -> Path:
    model, random = onnx.parser.parse_model(_CELL), np.random.default_rng(0)
    wide = (_INPUTS + _HIDDEN, _HIDDEN)
    for name, shape in (("gate", wide), ("fresh", wide), ("out", (_HIDDEN, 16))):
        weights = np.float32(random.standard_normal(shape) / np.sqrt(shape[0]))
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"{name}_weights"))
    onnx.save(model, path := machine.new_folder() / "cell.onnx")
    return path


def _step(feeds: bytes, number: int, **flags: bool) -> bytes:
    return feeds + RunRequest(sequence=SequenceStep(number=number, **flags)).SerializeToString()


def _stepping(
    run: grpc.UnaryUnaryMultiCallable, feeds: bytes, count: int, seconds: float
) -> Sample:
    """Each sequence sends its next step when it has the answer to the last."""
    numbers = [next(_ids) for _ in range(count)]
    for start in [run.future(_step(feeds, number, start=True)) for number in numbers]:
        start.result()
    answers, errors, ended = itertools.count(), [], threading.Semaphore(0)

    def go_on(message: bytes, call: grpc.Future | None = None) -> None:
        if call and call.exception():
            errors.append(call.exception())
        elif call:
            next(answers)
        if errors or time.perf_counter() > began + seconds:
            ended.release()
        else:
            run.future(message, timeout=60).add_done_callback(partial(go_on, message))

    began = time.perf_counter()
    for number in numbers:
        go_on(_step(feeds, number))
    for _ in numbers:
        ended.acquire()
    rate = next(answers) / (time.perf_counter() - began)
    if errors:
        raise BenchmarkError(f"a step failed: {errors[0]}")
    for close in [run.future(_step(feeds, number, close=True)) for number in numbers]:
        close.result()
    return Sample(rate)


def sequences(rounds: Rounds) -> Iterator[Row]:
    x = floats(1, _INPUTS)
    cell = Workload(_gated_cell(), {**x, "h": np.zeros((1, _HIDDEN), np.float32)})
    models = {"plain": {"path": cell.path}}
    models["kept"] = {"path": cell.path, "sequence.state.h": "h_next"}
    with servers.carpool(models) as server, grpc.insecure_channel(server.address) as channel:
        run, feeds = channel.unary_unary(RUN.path), RUN.encode("kept", x)
        number, h = next(_ids), cell.feeds["h"]
        for step in range(3):
            right = cell.answer({**x, "h": h})
            check(RUN.decode(run(_step(feeds, number, start=not step))), {"y": right["y"]})
            h = right["h_next"]
        results = rounds.alternate(
            {
                f"{CALLERS} sequences": partial(_stepping, run, feeds, CALLERS),
                "one sequence": partial(_stepping, run, feeds, 1),
                "no state": load(server, RUN, "plain", cell, CALLERS),
            }
        )
    for other, least in (("one sequence", 3), ("no state", 0.5)):
        measure = f"A gated cell of {_HIDDEN}: {CALLERS} sequences over {other}"
        yield compared(measure, results, f"{CALLERS} sequences", other, at_least=least)


def python_backend(make: Callable[[], Workload], rounds: Rounds) -> Iterator[Row]:
    """Both serve one repository, and each is measured at its best setting in it."""
    workload, settings = make(), [Setting(32), Setting(64), Setting(32, 1), Setting(64, 1)]
    variables = {
        "BENCH_MODEL": str(workload.path),
        "BENCH_MODELS": str(Path(__file__).parent / "peers" / "models"),
        "BENCH_PACKAGES": str(machine.new_folder()),
    }
    repository = triton_repository(workload, settings)
    with (
        servers.carpool({}, paths=[repository], environment=variables) as ours,
        PEERS["triton"].serve(workload, settings) as (theirs, _),
    ):
        best = {}
        for title, server in (("Carpool", ours), ("Triton", theirs)):
            loads = {each.name: load(server, MODEL_INFER, each.name, workload) for each in settings}
            [best[title]] = rounds.screen(loads).values()
        results = rounds.alternate(best)
    measure = f"`{make.__name__}` as a TritonPythonModel, over Triton"
    yield compared(measure, results, "Carpool", "Triton", at_least=1.5)


PARTS = {
    "sequences": sequences,
    "python-tiny": partial(python_backend, tiny),
    "python-mlp": partial(python_backend, mlp),
}

if __name__ == "__main__":
    command.main(__doc__, PARTS, Rounds(5, 1.5))
