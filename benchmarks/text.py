"""MiniLM from its hub name, on one core. It runs in the environment of `make test-frameworks`."""

import asyncio
import base64
import json
import math
import os
import random
import shutil
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack
from functools import cache, partial
from itertools import product
from pathlib import Path

import aiohttp
import numpy as np
import onnxruntime

from benchmarks.embed import prose
from benchmarks.harness import BenchmarkError, command, machine
from benchmarks.harness.report import Row, compared, judged
from benchmarks.harness.rounds import Rounds, Sample, Spread
from benchmarks.harness.servers import HOST, Server, launch
from benchmarks.harness.workloads import from_minilm
from benchmarks.peers.servers import Peer, free_ports

HUB_NAME = "sentence-transformers/all-MiniLM-L6-v2"
CALLERS = 64
SENTENCES = random.Random(0).sample(prose(), 256)
INFINITY = Peer(
    "Infinity",
    "0.0.78",
    [
        "infinity-emb[server,torch,optimum]==0.0.78",
        "optimum<2",
        "transformers<4.49",
        "click<8.2",
        "pyarrow<21",
        "torch==2.13.0",
    ],
    start=None,
)
_NO_TELEMETRY = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "ORT_DISABLE_TELEMETRY": "1"}
os.environ.update(_NO_TELEMETRY, TOKENIZERS_PARALLELISM="false")


@cache
def library():
    import torch
    from sentence_transformers import SentenceTransformer

    torch.set_num_threads(1)
    return SentenceTransformer(hub_folder(), device="cpu")


@cache
def hub_folder() -> str:
    from huggingface_hub import snapshot_download

    return snapshot_download(HUB_NAME, allow_patterns=["*.json", "*.txt", "*.safetensors"])


@cache
def expected() -> np.ndarray:
    return library().encode(SENTENCES)


class Callers:
    """A contender. Each caller sends one sentence at a time, and every answer is checked."""

    def __init__(self, url: str, model: str, tolerance: float = 1e-4) -> None:
        self._url, self._tolerance, self._rate = url, tolerance, 0.0
        fields = {"model": model, "encoding_format": "base64"}
        self._bodies = [json.dumps({**fields, "input": text}).encode() for text in SENTENCES]
        self.largest_gap = 0.0

    def __call__(self, seconds: float) -> Sample:
        passes = max(1, math.ceil(self._rate * seconds / len(SENTENCES)))
        wanted, began = expected(), time.perf_counter()
        asyncio.run(self._send(iter(list(range(len(SENTENCES))) * passes), wanted))
        self._rate = passes * len(SENTENCES) / (time.perf_counter() - began)
        if not self.largest_gap <= self._tolerance:
            raise BenchmarkError(f"{self._url} gave an answer that is off by {self.largest_gap}")
        return Sample(self._rate)

    async def _send(self, places: Iterator[int], wanted: np.ndarray) -> None:
        async def call() -> None:
            for place in places:
                async with session.post(self._url, data=self._bodies[place]) as reply:
                    [answer] = (await reply.json())["data"]
                vector = np.frombuffer(base64.b64decode(answer["embedding"]), "<f4")
                self.largest_gap = np.maximum(self.largest_gap, abs(vector - wanted[place]).max())

        headers = {"Content-Type": "application/json"}
        async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
            await asyncio.gather(*(call() for _ in range(CALLERS)))


def in_process(steps: Sequence[Callable[[], object]]) -> Callable[[float], Sample]:
    """A contender whose steps go through all the sentences once."""

    def contender(seconds: float) -> Sample:
        with machine.pinned(machine.SERVER_CORE):
            passes, began = 0, time.perf_counter()
            while not passes or time.perf_counter() - began < seconds * 0.7:
                for step in steps:
                    step()
                passes += 1
            return Sample(passes * len(SENTENCES) / (time.perf_counter() - began))

    return contender


def bare(batch_sizes: Sequence[int]) -> dict[str, Callable[[float], Sample]]:
    """ONNX Runtime alone, on sentences that are already tokenised, sorted and padded."""
    options, tokenizer = onnxruntime.SessionOptions(), library().tokenizer
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(from_minilm("onnx/model.onnx"), options)
    texts = sorted(SENTENCES, key=lambda text: len(tokenizer(text).input_ids))

    def steps(size: int) -> list[Callable[[], object]]:
        batches = (texts[start : start + size] for start in range(0, len(texts), size))
        feeds = (dict(tokenizer(each, padding=True, return_tensors="np")) for each in batches)
        return [partial(session.run, None, each) for each in feeds]

    return {f"bare, batches of {size}": in_process(steps(size)) for size in batch_sizes}


def carpool(
    toml: str = "", cores: list[int] = machine.SERVER_CORE
) -> AbstractContextManager[Server]:
    """From its first answer."""
    config, [port] = machine.new_folder() / "server.toml", free_ports(1)
    serve = [sys.executable, "-m", "carpool_server", "serve", f"hf://{HUB_NAME}"]
    if toml:  # The server would give whoever has just made an empty file 2 s to fill it.
        config.write_text(toml)
        serve.append(f"--config={config}")
    url, body = f"http://{HOST}:{port}", json.dumps({"model": HUB_NAME, "input": "Hi"}).encode()
    return launch(
        [*serve, f"--host={HOST}", "--port=0", f"--http-port={port}"],
        lambda _: url if _answers(f"{url}/v1/embeddings", body) else None,
        cores,
    )


def _answers(url: str, body: bytes | None = None) -> bool:
    try:
        urllib.request.urlopen(url, body, timeout=10).close()
    except OSError:
        time.sleep(0.05)
        return False
    return True


def infinity(settings: Sequence[tuple[str, int]]) -> AbstractContextManager[Server]:
    """Each engine and batch size is served under a name of its own, in float32."""
    folder = Path(shutil.copytree(hub_folder(), machine.new_folder() / "minilm"))
    shutil.copy(from_minilm("onnx/model.onnx"), folder)
    [port] = free_ports(1)
    arguments = [f"--host={HOST}", f"--port={port}", "--log-level=warning"]
    for engine, size in settings:
        arguments += ["--model-id=.", f"--served-model-name={engine}-{size}"]
        arguments += [f"--engine={engine}", f"--batch-size={size}"]
    arguments += ["--device=cpu", "--dtype=float32", "--pooling-method=mean"]
    arguments += ["--no-model-warmup", "--no-bettertransformer"]
    script = Path(__file__).with_name("peers") / "models" / "for_infinity.py"

    url = f"http://{HOST}:{port}"
    environment = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "HF_HOME": str(folder.parent)}
    environment["BENCH_MODEL"] = str(folder)
    python = INFINITY.install() / "bin" / "python"
    return launch(
        [python, script, "v2", *arguments],
        lambda _: url if _answers(f"{url}/health") else None,
        environment=environment,
    )


def _ours(stack: ExitStack, toml: str = "", tolerance: float = 1e-4) -> tuple[Server, Callers]:
    server = stack.enter_context(carpool(toml))
    return server, Callers(f"{server.address}/v1/embeddings", HUB_NAME, tolerance)


def rate(rounds: Rounds) -> Iterator[Row]:
    with ExitStack() as stack:
        server, ours = _ours(stack)
        best = rounds.screen(bare((8, 16)))
        loop = in_process([partial(library().encode, text) for text in SENTENCES])
        results = rounds.alternate({"Carpool": ours, **best, "loop": loop})
        peak = server.peak_mb()
    yield compared("Against bare ONNX Runtime, sorted", results, "Carpool", *best, at_least=0.8)
    yield compared("Against sentence-transformers", results, "Carpool", "loop", at_least=2.5)
    yield judged("Largest difference from it", float(ours.largest_gap), "", at_most=1e-4)
    yield judged("Peak memory", peak, " MB", at_most=400)


def peer(rounds: Rounds) -> Iterator[Row]:
    settings = [*product(["optimum"], (8, 16, 32)), ("torch", 16)]
    with ExitStack() as stack, ThreadPoolExecutor(1) as meanwhile:
        meanwhile.submit(expected)
        theirs = stack.enter_context(infinity(settings))
        names = [f"{engine}-{size}" for engine, size in settings]
        best = rounds.screen({n: Callers(f"{theirs.address}/embeddings", n) for n in names})
        results = rounds.alternate({"Carpool": _ours(stack)[1], **best})
    yield compared("Against Infinity at its best", results, "Carpool", *best, at_least=1.3)


def bfloat16(rounds: Rounds) -> Iterator[Row]:
    toml = '[models.all-MiniLM-L6-v2]\ntext.precision = "bfloat16"'
    with ExitStack() as stack:
        rough = _ours(stack, toml, tolerance=1e-2)[1]
        results = rounds.alternate({"bfloat16": rough, "float32": _ours(stack)[1]})
    yield compared("bfloat16 against float32", results, "bfloat16", "float32")
    yield judged("Largest difference in bfloat16", float(rough.largest_gap), "")


def start(rounds: Rounds) -> Iterator[Row]:
    """On all cores. The first start fills the cache, and is not counted."""

    def embed(server: Server, texts: Sequence[str]) -> float:
        began, body = time.perf_counter(), json.dumps({"model": HUB_NAME, "input": texts}).encode()
        with urllib.request.urlopen(f"{server.address}/v1/embeddings", body, timeout=300) as reply:
            reply.read()
        return time.perf_counter() - began

    seconds = []
    for _ in range(rounds.count + 1):
        began = time.perf_counter()
        with carpool(cores=machine.ALL_CORES):
            seconds.append(time.perf_counter() - began)
    yield judged("From launch to the first answer", Spread.of(seconds[1:]), " s", at_most=3)
    with carpool(cores=machine.ALL_CORES) as server, ThreadPoolExecutor(1) as meanwhile:
        large, waits = meanwhile.submit(embed, server, (SENTENCES * 8)[:2000]), []
        while not large.done():
            waits.append(embed(server, SENTENCES[:1]))
        detail = f"the large one took {large.result():.1f} s"
        yield judged("One text beside a request of 2,000", Spread.of(waits), " s", detail=detail)
        embed(server, [" ".join(SENTENCES[start:]) for start in range(CALLERS)])
        yield judged("Peak memory, after long texts too", server.peak_mb(), " MB", at_most=400)


if __name__ == "__main__":
    parts = {"rate": rate, "peer": peer, "bfloat16": bfloat16, "start": start}
    command.main(__doc__, parts, Rounds(5, 2))
