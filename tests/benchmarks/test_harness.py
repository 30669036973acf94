import shutil
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest

if sys.platform != "linux":
    pytest.skip("the benchmarks need Linux", allow_module_level=True)

from benchmarks.harness import BenchmarkError, machine
from benchmarks.harness.h2load import load, read_log
from benchmarks.harness.protocols import MODEL_INFER, PREDICT, RUN
from benchmarks.harness.report import judged
from benchmarks.harness.rounds import Rounds, Sample, Spread, ratio
from benchmarks.harness.sender import Sender
from benchmarks.harness.servers import Server
from benchmarks.harness.workloads import check, floats, tiny, tokens
from benchmarks.peers import results
from benchmarks.peers.cases import Outcome
from benchmarks.policy import ideal_batches
from support.servers import metric, serving

needs_h2load = pytest.mark.skipif(not shutil.which("h2load"), reason="h2load is not installed")


def samples(*rates):
    return [Sample(rate, 1000 / rate, 2000 / rate) for rate in rates]


def scripted(*rates):
    remaining = iter(samples(*rates))
    return lambda seconds: next(remaining)


@pytest.fixture
def server():
    with serving(f"tiny={tiny().path}") as running:
        yield running


def loaded(server):
    return Server(None, server.grpc_address)


def test_contenders_swap_places_each_round_after_a_warm_up():
    turns = []

    def contender(name):
        return lambda seconds: turns.append(name) or Sample(len(turns))

    measured = Rounds(3, 1).alternate({name: contender(name) for name in "ab"})
    assert "".join(turns) == "ab" + "ab" + "ba" + "ab"
    assert measured == {
        "a": [Sample(3), Sample(6), Sample(7)],
        "b": [Sample(4), Sample(5), Sample(8)],
    }


def test_screening_keeps_the_fastest_once_warm():
    contenders = {"a": scripted(9, 1), "b": scripted(1, 3), "c": scripted(1, 2)}
    assert set(Rounds(1, 1).screen(contenders, keep=2)) == {"b", "c"}


def test_a_ratio_is_taken_within_each_round():
    assert ratio(samples(20, 300, 40), samples(10, 100, 80)) == Spread(2, 0.5, 3)


@pytest.mark.parametrize(
    ("bound", "target"),
    [
        ({"at_least": 2}, "at least 2x: met"),
        ({"at_least": 2.5}, "at least 2.5x: **missed**"),
        ({"at_most": 2}, "at most 2x: met"),
        ({"at_most": 1}, "at most 1x: **missed**"),
        ({}, ""),
    ],
)
def test_a_target_is_judged_by_the_median(bound, target):
    row = judged("speed", Spread(2, 0.5, 3), **bound)
    assert (row.result, row.target) == ("2.00x (0.50 to 3.00)", target)


@pytest.mark.parametrize(
    "got",
    [{}, {"y": np.ones((1, 2))}, {"y": np.array([1, 1.01])}, {"y": np.array([1, np.nan])}],
    ids=["missing", "reshaped", "different", "nan"],
)
def test_a_wrong_answer_is_an_error(got):
    with pytest.raises(BenchmarkError, match="bare model's"):
        check(got, {"y": np.ones(2)})


def test_the_rate_runs_from_the_first_request_to_the_last_reply():
    sample = read_log("5000000\t200\t100000\n5100000\t200\t400000\n5200000\t200\t200000\n")
    assert sample == pytest.approx((6, 200, 396))


@pytest.mark.parametrize("protocol", [RUN, MODEL_INFER, PREDICT], ids=lambda p: p.path)
def test_each_protocols_answer_is_checked(server, protocol):
    feeds = tiny().feeds
    message = protocol.encode("tiny", feeds)
    assert protocol.checked_call(server.grpc_address, message, {"y": feeds["x"] / 2 + 2}) > 64
    with pytest.raises(BenchmarkError, match="from the bare model's"):
        protocol.checked_call(server.grpc_address, message, {"y": feeds["x"]})


@needs_h2load
def test_grpc_errors_are_not_counted_as_h2load_counts_them(server):
    contender = load(loaded(server), RUN, "tiny", tiny())
    assert contender(0.01).rate > 0
    server.manager.unload("tiny")
    with pytest.raises(BenchmarkError, match=r"(\d+) requests got \1 replies, of 0 bytes"):
        contender(0.01)


def test_the_sender_sends_each_message_and_stops_at_an_error(server):
    messages = [RUN.encode("tiny", floats(rows, 16)) for rows in (40, 60)]
    assert Sender(loaded(server), RUN, messages)(0.05).rate > 0
    requests = metric(server, "carpool_requests_total")
    assert requests >= 64
    assert metric(server, "carpool_batch_size_sum") == pytest.approx(50 * requests, abs=10)
    with pytest.raises(BenchmarkError, match="a call failed"):
        Sender(loaded(server), RUN, [*messages, RUN.encode("absent", tiny().feeds)])(0.05)


def test_the_table_and_chart_come_from_the_saved_results(tmp_path):
    rates = {"Carpool": samples(300, 400), "Triton": samples(100, 200), "mosec": samples(600, 800)}
    one_caller = {"Carpool": samples(10, 10), "Triton": samples(10, 10)}
    outcomes = {"mlp": Outcome(rates, {}, 99), "mlp-1": Outcome(one_caller, {}, 99)}
    results.save(tmp_path, outcomes, "A <fast> machine")
    text = results.render(tmp_path)
    assert "| 350 (300 to 400) | 150 (100 to 200), 2.50x | 700 (600 to 800), 0.50x |" in text
    assert "mosec is faster than Carpool on: `mlp`, 64 callers." in text
    assert "Triton is faster" not in text
    assert "p99 against Triton | 0.42x (0.33 to 0.50) | at most 1x: met" in text
    assert (
        "one caller: rate against Triton | 1.00x (1.00 to 1.00) | at least 1.5x: **missed**" in text
    )
    chart = ElementTree.parse(tmp_path / "peers.svg").getroot()
    assert "A <fast> machine" in chart.itertext()
    assert [len(line.get("points").split()) for line in chart.findall("{*}polyline")] == [2, 2, 1]


@needs_h2load
def test_a_benchmark_runs_from_the_command_line():
    command = [
        sys.executable,
        "-m",
        "benchmarks.overhead",
        "baseline",
        "--rounds=1",
        "--seconds=.05",
    ]
    printed = subprocess.check_output(command, cwd=machine.ROOT, text=True)
    assert "| `Run` against an empty `grpc.aio` handler |" in printed
    assert "at most 150 MB" in printed


@pytest.mark.parametrize(("run_cost", "shapes"), [(5, [(2, 5), (2, 40)]), (500, [(4, 40)])])
def test_ideal_batches_pad_only_where_a_run_would_cost_more(run_cost, shapes):
    requests = [tokens([7] * length) for length in (40, 4, 39, 5)]
    batches = list(ideal_batches(requests, run_cost))
    assert [batch["input_ids"].shape for batch in batches] == shapes
    assert sum(batch["attention_mask"].sum() for batch in batches) == 88
