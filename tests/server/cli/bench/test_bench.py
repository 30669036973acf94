"""`carpool bench`: against a real server, and its arithmetic on a virtual clock."""

import asyncio
import json
import selectors
from types import SimpleNamespace

import grpc
import pytest

from carpool_client import Unavailable
from carpool_server.cli.bench import compiled, generator, report
from carpool_server.cli.bench.generator import _TimedSelector, apply_load
from carpool_server.cli.bench.tally import Step, Tally
from support.command_line import carpool, mistake
from support.scripted import HOLD, scripted_server
from support.servers import metric


@pytest.fixture(params=["compiled", "python"])
def bench(server, request, monkeypatch):
    if request.param == "python":
        monkeypatch.setattr(compiled, "has_compiled_transport", lambda: False)
    else:
        monkeypatch.setattr(generator, "apply_load", None)
    return lambda *arguments: carpool("bench", *arguments, "--server", server.grpc_address)


def steps_of(result):
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["steps"]


def test_the_table(bench):
    result = bench("digits", "--concurrency", "1,4", "--max-requests", 10)
    assert (result.exit_code, result.stderr) == (0, "")
    lines = result.stdout.splitlines()
    assert lines[1] == "Sending made-up inputs: pixels [1, 64]"
    assert lines[3].split()[:2] == ["callers", "answered/s"]
    assert [line.split()[0] for line in lines[4:6]] == ["1", "4"]


@pytest.mark.parametrize("processes", [1, 2])
def test_the_count_agrees_with_the_server(bench, server, processes):
    before = metric(server, "carpool_batch_size_sum", model="ragged")
    flags = ["--max-requests", 20, "--seconds", 600, "--length", 3, "--processes", processes]
    [step] = steps_of(bench("ragged", "--concurrency", 4, *flags, "--json"))
    assert (step["answered"], step["errors"]) == (20, {})
    assert 1 <= step["mean_batch"] <= 4.001
    # There is one request to try the inputs, and a tenth as many to warm up.
    assert metric(server, "carpool_batch_size_sum", model="ragged") - before == 23


def test_a_file_and_its_errors_at_a_rate(bench, tmp_path):
    (tmp_path / "x.json").write_text("[[1, 2], [13, 13]]")
    flags = ["--input", tmp_path / "x.json", "--max-requests", 10, "--seconds", 600]
    [step] = steps_of(bench("double", "--rate", 500, *flags, "--json"))
    assert (step["answered"], step["errors"]) == (5, {"INVALID_ARGUMENT": 5})
    text = bench("double", "--rate", 500, *flags).stdout
    assert "5 INVALID_ARGUMENT. The first was INVALID_ARGUMENT: unlucky [bold]\\x1b[31m row" in text


def test_mistakes(bench, tmp_path):
    (tmp_path / "x.json").write_text("[[13, 13]]")
    assert "the first row of" in mistake(bench("double", "--input", tmp_path / "x.json"))
    (tmp_path / "x.json").write_text("[[1, 2], [1]]")
    assert "row 1: input 'x'" in mistake(bench("double", "--input", tmp_path / "x.json"))
    assert "did you mean 'digits'?" in mistake(bench("digit"))
    assert "either" in mistake(bench("digits", "--rate", 1, "--concurrency", 1))
    assert "--rate is 0" in mistake(bench("digits", "--rate", 0))
    assert "--seconds is inf" in mistake(bench("digits", "--seconds", "inf"))
    assert "lower --concurrency" in mistake(bench("digits", "--concurrency", 5000))


def test_the_load_outlasts_connections_that_the_server_retires(tmp_path):
    (tmp_path / "tokens").write_text("caller-secret-4f1c")
    options = {"max_connection_age_s": 0.05, "auth": {"tokens_file": tmp_path / "tokens"}}
    with scripted_server(tmp_path, **options) as scripted:
        flags = ["--server", scripted.address, "--token-file", tmp_path / "tokens", "--json"]
        [step] = steps_of(carpool("bench", "m", "--concurrency", 8, "--seconds", 0.5, *flags))
    assert (step["answered"] > 0, step["errors"]) == (True, {})


def test_requests_to_a_stuck_model_are_late_or_never_sent(tmp_path, monkeypatch):
    monkeypatch.setattr(generator, "MAX_IN_FLIGHT", 2)
    (tmp_path / "x.jsonl").write_text(f'{{"x": 1}}\n{{"x": {HOLD}}}\n')
    with scripted_server(tmp_path) as scripted:
        flags = ["--server", scripted.address, "--input", tmp_path / "x.jsonl", "--timeout", 0.5]
        result = carpool("bench", "m", "--rate", 100, "--seconds", 0.2, *flags, "--json")
    [step] = json.loads(result.stdout)["steps"]
    assert (step["errors"], step["unsent"]) == ({"DEADLINE_EXCEEDED": 2}, 16)


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps over every wait."""

    def __init__(self):
        self.now, selector = 0.0, selectors.SelectSelector()
        selector.select = self._jump
        super().__init__(selector)

    def time(self):
        return self.now

    def _jump(self, timeout):
        self.now += timeout
        return []


def simulate(serve, step, most_in_flight=4096):
    async def call():
        await serve(asyncio.get_running_loop())
        return SimpleNamespace(metadata=SimpleNamespace(batch_size=4))

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(apply_load(call, step, most_in_flight, seed=0))


def test_callers_wait_for_their_answers():
    tally = simulate(lambda _: asyncio.sleep(0.125), Step(8, None, 2, 1000))
    assert (len(tally.latencies), tally.throughput, tally.mean_batch) == (128, 64, 4)
    assert tally.percentile_ms(99) == 125


@pytest.mark.parametrize("stalled", ["server", "server, with one in flight", "generator"])
def test_a_stall_is_charged_to_every_request_that_it_held_up(stalled):
    async def serve(loop):
        if 1 <= loop.now < 3 and stalled == "generator":
            loop.now = 3
        elif 1 <= loop.now < 3:
            await asyncio.sleep(3 - loop.now)

    tally = simulate(serve, Step(None, 250, 4, 10**6), 1 if "one" in stalled else 4096)
    assert (len(tally.latencies), tally.throughput) == (1000, 250)
    # Half the requests came due in the stall, and waited for up to its 2 seconds.
    assert tally.percentile_ms(75) == pytest.approx(1000, rel=0.15)


def test_a_server_that_cannot_keep_up_does_not_prolong_the_step():
    step = Step(None, 100, 2, 10**6)
    tally = simulate(lambda _: asyncio.sleep(0.1), step, most_in_flight=1)
    assert tally.seconds < 2.5
    assert len(tally.latencies) + tally.unsent == 200
    assert report.remarks([(step, tally)], 1) == [
        f"At 100/s, the server did not keep up; {tally.unsent} requests were never sent."
    ]


def test_a_step_with_no_answers():
    async def refuse(_):
        raise Unavailable(grpc.StatusCode.UNAVAILABLE, "full")

    step = Step(None, 10, 1, 100)
    tally = simulate(refuse, step)
    assert report.row(step, tally).split() == ["10", "0.00", "-", "-", "-", "-", "-", "10"]
    assert "ended early" in report.remarks([(step, tally)], 2)[-1]


@pytest.mark.parametrize(("busy", "is_flagged"), [(0.5, False), (0.95, True)])
def test_a_busy_generator_is_flagged(busy, is_flagged):
    step = Step(8, None, 1, 100)
    tally = Tally.of_all([Tally([0.1], 1, seconds=1, busy=each) for each in (0.1, busy)])
    assert report.row(step, tally).endswith("*") == is_flagged
    assert ("generator was the limit" in "".join(report.remarks([(step, tally)], 1))) == is_flagged


def test_only_waiting_counts_as_idle():
    selector = _TimedSelector()
    selector.select(0)
    assert selector.idle_seconds == 0
    selector.select(0.001)
    assert selector.idle_seconds >= 0.001


def test_shares_add_up():
    assert [(s.concurrency, s.max_requests) for s in Step(5, None, 1, 7).shares(2)] == [
        (2, 3),
        (3, 4),
    ]
    assert len(Step(1, None, 1, 7).shares(4)) == 1
    assert [share.rate for share in Step(None, 10, 1, 7).shares(2)] == [5, 5]
