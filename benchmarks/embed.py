"""MiniLM embeds real sentences from 32 `Client` threads, with the server free to use every core."""

import itertools
import random
import re
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

from tokenizers import Tokenizer

from benchmarks.harness import command, machine
from benchmarks.harness.report import Row, judged
from benchmarks.harness.rounds import Rounds, Sample, Spread, spread
from benchmarks.harness.servers import carpool
from benchmarks.harness.workloads import (
    PADDING_TABLE,
    Tensors,
    check,
    from_minilm,
    minilm,
    tokens,
)
from carpool_client import Client

THREADS = 32
SENTENCES = 256
MOST_TOKENS = 48
PATIENCE_SECONDS = 60


def prose() -> list[str]:
    """Sentences from the language reference that comes with Python."""
    paragraphs = (" ".join(p.split()) for topic in topics.values() for p in topic.split("\n\n"))
    pieces = {piece for paragraph in paragraphs for piece in re.split(r"(?<=\.) ", paragraph)}
    return sorted(piece for piece in pieces if re.fullmatch(r"[A-Z][\w ,()-]{20,}\.", piece))


def sentences() -> list[Sequence[int]]:
    """The token ids of some."""
    tokenizer = Tokenizer.from_file(str(from_minilm("tokenizer.json")))
    tokenizer.no_padding()
    tokenizer.no_truncation()
    encoded = (tokenizer.encode(text).ids for text in prose())
    return random.Random(0).sample([ids for ids in encoded if len(ids) <= MOST_TOKENS], SENTENCES)


class Embedder:
    """A contender that compares every answer with the bare model's for that sentence alone."""

    def __init__(self, client: Client, requests: Sequence[Tensors]) -> None:
        self._client = client
        self._cases = itertools.cycle([(feeds, minilm().answer(feeds)) for feeds in requests])
        self._lock = threading.Lock()
        self.differences: list[float] = []
        self.mean_batches: list[float] = []

    def __call__(self, seconds: float) -> Sample:
        began = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as threads:
            shares = threads.map(self._embed_until, [began + seconds] * THREADS)
            batch_sizes = [size for share in shares for size in share]
        rate = len(batch_sizes) / (time.perf_counter() - began)
        # A run of n rows is reported by n callers, so this is the mean over runs, not over callers.
        self.mean_batches.append(len(batch_sizes) / sum(1 / size for size in batch_sizes))
        return Sample(rate)

    def _embed_until(self, end: float) -> list[int]:
        batch_sizes: list[int] = []
        while not batch_sizes or time.perf_counter() < end:
            with self._lock:
                feeds, expected = next(self._cases)
            out = self._client.run("minilm", feeds, timeout=PATIENCE_SECONDS)
            self.differences.append(check(out, expected))
            batch_sizes.append(out.metadata.batch_size)
        return batch_sizes


def embed(
    name: str, settings: Mapping[str, object], requests: Sequence[Tensors], rounds: Rounds
) -> Iterator[Row]:
    with (
        carpool({"minilm": {"path": minilm().path, **settings}}, machine.ALL_CORES) as server,
        machine.pinned(machine.ALL_CORES),
        Client(server.address, retries=0) as client,
    ):
        embedder = Embedder(client, requests)
        results = rounds.alternate({name: embedder})
    batches = Spread.of(embedder.mean_batches[-rounds.count :])
    yield judged(f"{name}: mean batch size", batches, "", at_least=3)
    yield judged(f"{name}: sentences a second", spread(results[name]), "")
    largest, detail = max(embedder.differences), f"of {len(embedder.differences):,} answers"
    yield judged(f"{name}: largest difference from bare ONNX Runtime", largest, "", detail=detail)


def table(rounds: Rounds) -> Iterator[Row]:
    return embed("Padding table", PADDING_TABLE, [tokens(ids) for ids in sentences()], rounds)


def plain(rounds: Rounds) -> Iterator[Row]:
    requests = [tokens(ids, MOST_TOKENS) for ids in sentences()]
    return embed(f"No settings, padded to {MOST_TOKENS} by the client", {}, requests, rounds)


if __name__ == "__main__":
    command.main(__doc__, {"table": table, "plain": plain}, Rounds(5, 3))
