"""Tabular models: one record a request beside MLServer, and `carpool run` beside pandas."""

import json
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import xgboost
from sklearn.compose import make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from tritonclient.grpc import service_pb2
from tritonclient.utils import np_to_triton_dtype, serialize_byte_tensor

from benchmarks.harness import BenchmarkError, machine
from benchmarks.harness.command import main
from benchmarks.harness.protocols import MODEL_INFER
from benchmarks.harness.report import Row, compared, judged, number
from benchmarks.harness.rounds import Rounds, Sample, Spread
from benchmarks.harness.sender import Sender
from benchmarks.harness.servers import Server, carpool
from benchmarks.harness.workloads import calls_a_second
from benchmarks.peers.servers import MLSERVER, Peer, Setting, mlserver_with

NUMBERS, TEXTS = [f"n{index}" for index in range(8)], ["plan", "region"]
_RECORDS = 1000
_SETTINGS = [Setting(1), *(Setting(size, wait) for size in (32, 64) for wait in (1, 10))]
_LIBRARIES = [f"{name}=={version(name)}" for name in ("scikit-learn", "pandas")]
_RUNTIMES = [
    "mlserver-sklearn==1.7.1",
    "mlserver-xgboost==1.7.1",
    f"xgboost=={xgboost.__version__}",
]
_PEER = Peer("MLServer-tabular", "1.7.1", [*MLSERVER, *_RUNTIMES, *_LIBRARIES], None)
# It prints the command's JSON, and then its peak memory. Imports are start-up, so they come first.
_RUN = """
import re, sys, carpool_server.cli.run.to_table, carpool_server.feeds.from_csv
from carpool_server.cli import app
try:
    app(sys.argv[1:])
finally:
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def table(rows: int, seed: int = 0) -> pd.DataFrame:
    random = np.random.default_rng(seed)
    values = random.normal(50, 20, (rows, len(NUMBERS))).round(2)
    frame = pd.DataFrame(
        np.where(random.random(values.shape) < 0.02, np.nan, values), columns=NUMBERS
    )
    plans, regions = ["basic", "plus", "family", "student"], ["north", "south", "east", "west"]
    return frame.assign(plan=random.choice(plans, rows), region=random.choice(regions, rows))


@cache
def fitted(kind: str) -> tuple[Any, Path, list[str]]:
    frame, folder = table(5000), machine.new_folder()
    noise = np.random.default_rng(1).normal(0, 15, len(frame))
    labels = (frame.n0 - frame.n1 + 20 * (frame.plan == "plus") + noise > 0).astype(int)
    if kind == "xgboost":
        model = xgboost.XGBClassifier(n_estimators=100, n_jobs=1).fit(frame[NUMBERS], labels)
        model.save_model(folder / "model.ubj")
        return model, folder / "model.ubj", NUMBERS
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), NUMBERS),
        (OneHotEncoder(handle_unknown="ignore"), TEXTS),
    )
    model = make_pipeline(columns, LogisticRegression()).fit(frame, labels)
    joblib.dump(model, folder / "model.joblib")
    return model, folder / "model.joblib", NUMBERS + TEXTS


def _message(model: str, record: pd.DataFrame, output: str, as_matrix: bool) -> bytes:
    """KServe's gRPC, with the hints that MLServer needs to make a frame of it."""
    request = service_pb2.ModelInferRequest(model_name=model, outputs=[{"name": output}])
    feeds = {name: record[name].to_numpy()[:, None] for name in record}
    if as_matrix:
        feeds = {"features": record.to_numpy()}
    else:
        request.parameters["content_type"].string_param = "pd"
    for name, array in feeds.items():
        tensor = request.inputs.add(
            name=name, datatype=np_to_triton_dtype(array.dtype), shape=array.shape
        )
        if array.dtype.kind == "O":
            tensor.parameters["content_type"].string_param = "str"
            array = serialize_byte_tensor(array).item()
        request.raw_input_contents.append(bytes(array))
    return request.SerializeToString()


def _sender(server: Server, name: str, kind: str, output: str, as_matrix: bool) -> Sender:
    """Each request is another record. The first answers are held against the library's."""
    model, _, columns = fitted(kind)
    frame = table(_RECORDS, seed=2)[columns]
    messages = [_message(name, frame[n : n + 1], output, as_matrix) for n in range(_RECORDS)]
    for message, label in zip(messages, model.predict(frame[:16]), strict=False):
        MODEL_INFER.checked_call(server.address, message, {output: np.full((1, 1), label)})
    return Sender(server, MODEL_INFER, messages)


def served(kind: str, rounds: Rounds) -> Iterator[Row]:
    model, path, columns = fitted(kind)
    is_booster = kind == "xgboost"
    runtime = "mlserver_xgboost.XGBoostModel" if is_booster else "mlserver_sklearn.SKLearnModel"
    record = table(1)[columns]

    def in_process(seconds: float) -> Sample:
        with machine.pinned(machine.SERVER_CORE):
            return Sample(calls_a_second(lambda: model.predict(record), seconds))

    with ExitStack() as servers:
        ours = servers.enter_context(carpool({"m": {"path": path}}))
        theirs = servers.enter_context(mlserver_with(_PEER.install(), runtime, path, _SETTINGS))
        # A matrix is MLServer's fastest form, and only a model of numbers takes one.
        tried = {
            f"MLServer {each.name}": _sender(theirs, each.name, kind, "predict", is_booster)
            for each in _SETTINGS
        }
        [peer] = best = rounds.screen(tried)
        contenders = {"Carpool": _sender(ours, "m", kind, "prediction", False), **best}
        results = rounds.alternate({**contenders, "in process": in_process})
    yield compared(f"{kind}, over MLServer", results, "Carpool", peer, 10)
    title = f"{kind}, over `predict` a row at a time"
    yield compared(title, results, "Carpool", "in process", None if is_booster else 10)


def _score(server: Server, source: Path) -> tuple[float, float]:
    """Seconds and peak megabytes of `carpool run`, on the server's own core."""
    flags = [f"--output={source.with_name('ours.csv')}", f"--server={server.address}", "--json"]
    with machine.pinned(machine.SERVER_CORE):
        printed = subprocess.check_output([sys.executable, "-c", _RUN, "run", "m", source, *flags])
    report, _, kilobytes = printed.strip().rpartition(b"\n")
    return json.loads(report)["seconds"], int(kilobytes) * 1024 / 1e6


def _with_pandas(model: Any, source: Path) -> float:
    with machine.pinned(machine.SERVER_CORE):
        began = time.perf_counter()
        frame = pd.read_csv(source)
        inputs = frame.drop(columns="id")
        answers = frame[["id"]].assign(prediction=model.predict(inputs))
        answers[["probabilities_0", "probabilities_1"]] = model.predict_proba(inputs)
        answers.to_csv(source.with_name("theirs.csv"), index=False)
        return time.perf_counter() - began


def files(kind: str, rounds: Rounds) -> Iterator[Row]:
    model, path, columns = fitted(kind)
    small, large = (machine.new_folder() / "rows.csv" for _ in range(2))
    table(100_000, seed=3)[columns].to_csv(small, index_label="id")
    header, _, rows = small.read_text().partition("\n")
    large.write_text(f"{header}\n{rows * 10}")
    with carpool({"m": {"path": path}}) as server:
        times = [(*_score(server, small), _with_pandas(model, small)) for _ in range(rounds.count)]
        _, large_peak = _score(server, large)
    got, expected = (pd.read_csv(small.with_name(f"{side}.csv")) for side in ("ours", "theirs"))
    if got.shape != expected.shape or not np.allclose(got, expected):
        raise BenchmarkError("`carpool run` and the library disagree")
    seconds, peak, direct = (Spread.of(each).median for each in zip(*times, strict=True))
    yield judged(
        f"{kind}, time of `carpool run` for 100,000 CSV rows over pandas'",
        Spread.of(ours / theirs for ours, _, theirs in times),
        at_most=4,
        detail=f"{number(seconds)} s; pandas: {number(direct)} s",
    )
    detail = f"{number(large_peak)} MB; for 100,000: {number(peak)} MB"
    yield judged(f"{kind}, its memory for a million rows", large_peak / peak, detail=detail)


if __name__ == "__main__":
    parts = {
        f"{part.__name__}-{kind}": partial(part, kind)
        for part in (served, files)
        for kind in ("pipeline", "xgboost")
    }
    main(__doc__, parts, Rounds(5, 2.0))
