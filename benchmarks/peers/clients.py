"""One Python process that sends rows one by one: through `Client.map`, or through tritonclient."""

import queue
import time
from collections.abc import Iterator

import tritonclient.grpc as triton

from benchmarks.harness import BenchmarkError
from benchmarks.harness.rounds import Sample
from benchmarks.harness.servers import Server
from benchmarks.harness.workloads import Tensors, Workload, check
from carpool_client import Client

IN_FLIGHT = 256
_PATIENCE_SECONDS = 60


def through_map(server: Server, model: str, workload: Workload, seconds: float) -> Sample:
    with Client(server.address, retries=0) as client:
        client.wait_until_ready(model)
        began, feeds = time.perf_counter(), _for(seconds, workload.feeds)
        results = client.map(model, feeds, num_parallel_calls=IN_FLIGHT, timeout=_PATIENCE_SECONDS)
        return _checked([out["y"] for out in results], began, workload)


def through_tritonclient(
    server: Server, model: str, workload: Workload, is_stream: bool, seconds: float
) -> Sample:
    replies, answers, sent = queue.SimpleQueue(), [], 0

    def arrived(result: triton.InferResult, error: Exception | None) -> None:
        replies.put((result, error))

    def take() -> None:
        result, error = replies.get(timeout=_PATIENCE_SECONDS)
        if error:
            raise BenchmarkError(f"tritonclient got an error: {error}")
        answers.append(result.as_numpy("y"))

    with triton.InferenceServerClient(server.address) as client:
        client.is_model_ready(model)
        if is_stream:
            client.start_stream(arrived)
        began = time.perf_counter()
        for sent, feeds in enumerate(_for(seconds, workload.feeds), 1):
            x = triton.InferInput("x", feeds["x"].shape, "FP32").set_data_from_numpy(feeds["x"])
            if is_stream:
                client.async_stream_infer(model, [x])
            else:
                client.async_infer(model, [x], arrived)
            if sent >= IN_FLIGHT:
                take()
        while len(answers) < sent:
            take()
        return _checked(answers, began, workload)


def _for(seconds: float, feeds: Tensors) -> Iterator[Tensors]:
    end = time.perf_counter() + seconds
    yield feeds
    while time.perf_counter() < end:
        yield feeds


def _checked(answers: list, began: float, workload: Workload) -> Sample:
    """The clock is read before the answers are checked."""
    sample = Sample(len(answers) / (time.perf_counter() - began))
    expected = workload.answer(workload.feeds)
    for y in answers:
        check({"y": y}, expected)
    return sample
