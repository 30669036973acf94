"""Rows of strings are queued by their measured lengths."""

import threading
from queue import SimpleQueue

import pytest

from carpool_batching import (
    BatchingOptions,
    BatchingSession,
    Code,
    FunctionSession,
    InvalidInput,
    Measure,
    QueuedSession,
    RowLength,
    SessionSpec,
    TensorSpec,
)

PIECE = 64
PATIENCE = 30


class Upper:
    """It records each run. Runs wait for `may_run`, and measuring "slow" for `may_measure`."""

    def __init__(self):
        self.runs, self.entered = [], SimpleQueue()
        self.may_run, self.may_measure = threading.Event(), threading.Event()
        self.may_run.set()
        texts = TensorSpec("string", (None,))
        spec = SessionSpec({"x": texts}, {"y": texts}, measure=Measure(self._lengths, PIECE))
        self.session = FunctionSession(self._run, spec)

    def _lengths(self, feeds, parameters):
        for text in feeds["x"]:
            if text == "bad":
                raise InvalidInput("a bad text")
            if text == "slow":
                self.entered.put("measuring")
                assert self.may_measure.wait(PATIENCE)
            yield RowLength(len(text), was_cut=text.endswith("!"))

    def _run(self, x):
        self.runs.append(x.tolist())
        self.entered.put("running")
        assert self.may_run.wait(PATIENCE)
        return {"y": [text.upper() for text in x]}


def submit(queue, *texts):
    done = SimpleQueue()
    return queue.submit({"x": texts}, on_done=done.put), done


def test_rows_run_with_those_of_like_length_and_come_back_in_order():
    model, texts = Upper(), [f"{n % 10}" + "a" * (n * 7 % 2 * 30) for n in range(200)] + ["cut!"]
    with BatchingSession(model.session) as queue:
        result = queue.run({"x": texts})
    assert result["y"].tolist() == [text.upper() for text in texts]
    assert result.lengths == [(len(text), text == "cut!") for text in texts]
    padded = sum(len(run) * max(map(len, run)) for run in model.runs)
    assert padded < 1.5 * sum(map(len, texts))


def test_a_small_request_passes_a_large_one():
    model = Upper()
    model.may_run.clear()
    with BatchingSession(model.session) as queue:
        _, large = submit(queue, *["a" * 16] * 2000)
        assert model.entered.get(timeout=PATIENCE) == "running"
        _, small = submit(queue, "b" * 16)
        submit(queue, "bad")[1].get(timeout=PATIENCE)  # Those before it have been measured.
        model.may_run.set()
    assert (len(small.get()["y"]), len(large.get()["y"])) == (1, 2000)
    order = [text for run in model.runs for text in run]
    assert order.index("b" * 16) * 16 <= 4 * PIECE


def test_without_merging_each_row_runs_alone():
    model = Upper()
    with QueuedSession(model.session) as queue:
        assert queue.run({"x": ["bb", "a", "cc"]})["y"].tolist() == ["BB", "A", "CC"]
    assert sorted(model.runs) == [["a"], ["bb"], ["cc"]]


def test_a_row_that_cannot_be_measured_fails_only_its_request():
    model = Upper()
    with BatchingSession(model.session) as queue:
        with pytest.raises(InvalidInput, match="a bad text"):
            queue.run({"x": ["a", "bad"]})
        assert queue.run({"x": ["b"]})["y"].tolist() == ["B"]
    assert model.runs == [["b"]]


@pytest.mark.parametrize("place", [0, 1], ids=["being measured", "waiting to be"])
def test_a_request_that_is_cancelled_before_it_is_queued_never_runs(place):
    model = Upper()
    with BatchingSession(model.session) as queue:
        requests = [submit(queue, "slow"), submit(queue, "next")]
        assert model.entered.get(timeout=PATIENCE) == "measuring"
        requests[place][0].cancel()
        model.may_measure.set()
    assert requests[place][1].get_nowait().code is Code.CANCELLED
    assert model.runs == [[["next"], ["slow"]][place]]


def test_requests_that_wait_to_be_measured_count_against_the_queue():
    model = Upper()
    with BatchingSession(model.session, BatchingOptions(max_queued_bytes=10)) as queue:
        _, first = submit(queue, "slow")
        assert submit(queue, "a" * 8)[1].get_nowait().code is Code.UNAVAILABLE
        model.may_measure.set()
    assert first.get_nowait()["y"].tolist() == ["SLOW"]
