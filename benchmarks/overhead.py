"""What serving costs apart from the model, measured on `tiny` with default settings."""

import compileall
import random
import subprocess
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from importlib.resources import files

from benchmarks.harness import command, machine
from benchmarks.harness.h2load import Load, load
from benchmarks.harness.protocols import MODEL_INFER, PREDICT, RUN, Protocol, as_json
from benchmarks.harness.report import Row, compared, judged, number
from benchmarks.harness.rounds import Rounds, Sample, Spread, ratio, spread
from benchmarks.harness.sender import Sender
from benchmarks.harness.servers import Server, carpool, empty_handler
from benchmarks.harness.workloads import Tensors, floats, tiny

FLAT = 0.9
LINEAR = 2
MANY_MODELS = 500
DISTINCT_REQUESTS = 20_000
TENSOR_MB = (1, 10, 100)
_SELF_SIGNED = (
    *("openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-days", "1"),
    *("-subj", "/CN=bench", "-addext", "subjectAltName=IP:127.0.0.1"),
)


def serve_tiny(width: int | str = 16) -> AbstractContextManager[Server]:
    return carpool({"tiny": {"path": tiny(width).path}})


def baseline(rounds: Rounds) -> Iterator[Row]:
    with serve_tiny() as server, empty_handler() as empty:
        results = rounds.alternate(
            {
                "Run": load(server, RUN, "tiny", tiny()),
                "empty handler": Load(empty, RUN, RUN.encode("tiny", tiny().feeds), expected={}),
            }
        )
        yield compared("`Run` against an empty `grpc.aio` handler", results, *results, at_least=3)
        yield judged("Most memory resident meanwhile", server.peak_mb(), " MB", at_most=150)


def protocols(rounds: Rounds) -> Iterator[Row]:
    offered = {"Run": RUN, "ModelInfer": MODEL_INFER, "Predict": PREDICT}
    with serve_tiny() as server:
        loads = {name: load(server, protocol, "tiny", tiny()) for name, protocol in offered.items()}
        results = rounds.alternate(loads)
    yield compared("`Run` against `ModelInfer`", results, "Run", "ModelInfer", at_least=1)
    yield compared("`Predict` against `Run`", results, "Predict", "Run", at_least=0.75)


def transports(rounds: Rounds) -> Iterator[Row]:
    folder, model = machine.new_folder(), {"tiny": {"path": tiny().path}}
    cert, key = folder / "server.crt", folder / "server.key"
    subprocess.run([*_SELF_SIGNED, "-out", cert, "-keyout", key], check=True, capture_output=True)
    with (
        serve_tiny() as compiled,
        carpool(model, server_settings=f'tls = {{ cert = "{cert}", key = "{key}" }}') as secured,
        carpool(model, server_settings='transport = "python"') as portable,
    ):
        results = rounds.alternate(
            {
                "gRPC": load(compiled, RUN, "tiny", tiny()),
                "TLS": load(secured, RUN._replace(authority=cert), "tiny", tiny()),
                "JSON": load(compiled.over_http(), as_json("tiny"), "tiny", tiny()),
                "portable gRPC": load(portable, RUN, "tiny", tiny()),
                "portable JSON": load(portable.over_http(), as_json("tiny"), "tiny", tiny()),
            }
        )
    for name in list(results)[1:]:
        yield compared(f"{name} against plain compiled gRPC", results, name, "gRPC")


def variety(rounds: Rounds) -> Iterator[Row]:
    """Requests of different widths cannot share a batch, so that case also has smaller batches."""
    shapes = {
        "distinct ids": [floats(1, 16)],
        "distinct ids, 1 to 8 rows": [floats(rows, 16) for rows in range(1, 9)],
        "distinct ids, 8 widths": [floats(1, width) for width in range(12, 20)],
    }
    for method, protocol in (("Run", RUN), ("ModelInfer", MODEL_INFER)):
        with serve_tiny("width") as server:
            same = Sender(server, protocol, [protocol.encode("tiny", tiny().feeds)])
            varied = {name: _varied(server, protocol, feeds) for name, feeds in shapes.items()}
            results = rounds.alternate({"one request": same, **varied})
        for name in shapes:
            yield compared(f"`{method}` with {name}", results, name, "one request", at_least=0.8)
        busiest = max(sender.busiest for sender in (same, *varied.values()))
        yield judged("The sender's share of its core meanwhile", 100 * busiest, "%", at_most=80)


def _varied(server: Server, protocol: Protocol, choices: Sequence[Tensors]) -> Sender:
    for feeds in choices:
        message = protocol.encode("tiny", feeds, str(uuid.uuid4()))
        protocol.checked_call(server.address, message, tiny("width").answer(feeds))
    drawn = random.Random(0).choices(choices, k=DISTINCT_REQUESTS)
    messages = [protocol.encode("tiny", feeds, str(uuid.uuid4())) for feeds in drawn]
    return Sender(server, protocol, messages)


def callers(rounds: Rounds) -> Iterator[Row]:
    with serve_tiny() as server:
        loads = {f"{n:,} callers": load(server, RUN, "tiny", tiny(), n) for n in (1024, 64)}
        results = rounds.alternate(loads)
    yield compared("1,024 callers against 64", results, *results, at_least=FLAT)


def models(rounds: Rounds) -> Iterator[Row]:
    settings = {f"tiny{index:03}": {"path": tiny().path} for index in range(MANY_MODELS)}
    messages = [RUN.encode(name, tiny().feeds) for name in settings]
    with carpool({"tiny000": settings["tiny000"]}) as one, carpool(settings) as many:
        for server, message in [(one, messages[0]), *((many, message) for message in messages)]:
            RUN.checked_call(server.address, message, tiny().answer(tiny().feeds))
        results = rounds.alternate(
            {
                "one loaded": Sender(one, RUN, messages[:1]),
                "one called": Sender(many, RUN, messages[:1]),
                "all called": Sender(many, RUN, messages),
            }
        )
    measure = f"{MANY_MODELS} models loaded against one"
    yield compared(measure, results, "one called", "one loaded", at_least=FLAT)
    yield compared("The same, each called in turn: no batches", results, "all called", "one loaded")


def tensors(rounds: Rounds) -> Iterator[Row]:
    """One caller, and a reply as large as the request. Each size has a server, for its peak."""
    with ExitStack() as stack:
        servers = {size: stack.enter_context(serve_tiny("width")) for size in TENSOR_MB}
        at_rest = {size: server.resident_mb() for size, server in servers.items()}
        results = rounds.alternate(
            {
                f"{size} MB": partial(_megabytes_a_second, _large_load(server, size), size)
                for size, server in servers.items()
            }
        )
        copies = {size: (servers[size].peak_mb() - at_rest[size]) / size for size in TENSOR_MB}
    for size in TENSOR_MB[1:]:
        small, large = results["1 MB"], results[f"{size} MB"]
        times = " and ".join(f"{number(1e3 / spread(one).median)} ms" for one in (large, small))
        measure = f"for each MB, {size} MB tensors against 1 MB"
        yield judged(f"Time {measure}", ratio(small, large), at_most=LINEAR, detail=times)
        peaks = f"peaks of {number(copies[size])} and {number(copies[1])} times the tensor"
        yield judged(f"Memory {measure}", copies[size] / copies[1], at_most=LINEAR, detail=peaks)


def _large_load(server: Server, megabytes: int) -> Load:
    feeds = floats(1, megabytes * 250_000)
    return Load(server, RUN, RUN.encode("tiny", feeds), tiny("width").answer(feeds), callers=1)


def _megabytes_a_second(large: Load, megabytes: int, seconds: float) -> Sample:
    return Sample(megabytes * large(seconds).rate)


def idle(rounds: Rounds) -> Iterator[Row]:
    seconds = 2 * rounds.count * rounds.seconds
    with serve_tiny() as server:
        load(server, RUN, "tiny", tiny())(rounds.seconds)
        before = server.cpu_seconds()
        time.sleep(seconds)
        percent = 100 * (server.cpu_seconds() - before) / seconds
    yield judged("Share of a core when idle", percent, "%", at_most=1, detail=f"over {seconds:g} s")


def launch(rounds: Rounds) -> Iterator[Row]:
    for package in ("carpool_batching", "carpool_protos", "carpool_server"):
        compileall.compile_dir(str(files(package)), quiet=1)  # As pip does when it installs.
    message, expected = RUN.encode("tiny", tiny().feeds), tiny().answer(tiny().feeds)

    def once() -> float:
        began = time.perf_counter()
        with serve_tiny() as server:
            RUN.checked_call(server.address, message, expected)
            return time.perf_counter() - began

    seconds = Spread.of(once() for _ in range(rounds.count))
    yield judged("From launch to the first reply", seconds, " s", at_most=1)


PARTS = (baseline, protocols, transports, variety, callers, models, tensors, idle, launch)

if __name__ == "__main__":
    command.main(__doc__, {part.__name__: part for part in PARTS}, Rounds(5, 1))
