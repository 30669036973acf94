"""A version that has never answered, beside one that has."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx.helper import make_node

from carpool_client import CarpoolError
from carpool_server.serving import served, tryout
from support.command_line import carpool
from support.lifecycle import PATIENCE, driven, put
from support.models import save_graph, tensor
from support.scripted import eventually

SOURCE = """
import sys
from carpool_server import InvalidInput, TensorSpec

class Model:
    inputs = {{"x": TensorSpec("float32", (None,))}}
    outputs = {{"y": TensorSpec("float32", (None,))}}

    def run(self, x):
        hold = sys.modules["threading"].tryout_hold
        {body}
        return {{"y": x * 0 + {answer}}}
"""
PICKY = "if x.min() < 50: raise InvalidInput('under 50')"
BROKEN = "x.no_such_method()"
HANGS_ON_99 = "if x[0] == 99: hold()"
PIPELINE = """
[graph]
arguments.x = { dtype = "float32", shape = [-1] }
nodes.m.inputs.x = "x"
results.y.source = "m.y"
"""


class Hold:
    def __init__(self):
        self.entered, self.released = threading.Event(), threading.Event()

    def __call__(self):
        self.entered.set()
        self.released.wait(PATIENCE)


@pytest.fixture(autouse=True)
def hold(monkeypatch):
    monkeypatch.setattr(threading, "tryout_hold", hold := Hold(), raising=False)
    yield hold
    hold.released.set()


def write(root, number, answer, body="", toml=""):
    folder = root / "m" / str(number)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "model.py").write_text(SOURCE.format(body=body, answer=answer))
    (root / "m" / "carpool.toml").write_text(f'execution.isolation = "thread"\n{toml}')
    (root / "pipe").mkdir(exist_ok=True)
    (root / "pipe" / "carpool.toml").write_text(PIPELINE)


def ask(running, value=60, model="m", **options):
    return running.client.run(model, {"x": [value]}, **{"timeout": PATIENCE, **options})


def answers(running, count, **options):
    return [ask(running, **options)["y"].item() for _ in range(count)]


def test_code_that_no_input_could_run_does_not_load(tmp_path):
    write(tmp_path, 1, 1)
    write(tmp_path, 2, 2, "undefined")
    with driven(tmp_path) as running:
        assert running.states("m") == {1: "READY", 2: "FAILED"}
        assert "NameError" in running.error("m", 2)
        assert answers(running, 1) == [1]


@pytest.mark.parametrize(("body", "code"), [("undefined", 1), (BROKEN, 1), (PICKY, 0)])
def test_inspect_fails_a_model_that_never_answers(tmp_path, body, code):
    write(tmp_path, 1, 1, body)
    assert carpool("inspect", tmp_path / "m", "--seconds", 0).exit_code == code


@pytest.mark.parametrize("model", ["m", "pipe"])
@pytest.mark.parametrize("number", [1, 2], ids=["in place", "new version"])
@pytest.mark.parametrize("toml", ["", "execution.stateful = true"], ids=["plain", "stateful"])
def test_a_broken_version_costs_no_caller_and_is_given_up(tmp_path, number, model, toml):
    write(tmp_path, 1, 1, toml=toml)
    with driven(tmp_path) as running:
        assert answers(running, 1, model=model) == [1]
        write(tmp_path, number, 2, f"{PICKY}\n        {BROKEN}", toml)
        running.poll()
        assert answers(running, 20, model=model) == [1] * 20
        assert "AttributeError" in running.error("m", number)
        assert list(running.registry.entries["m"].versions) == [1]
        write(tmp_path, number, 3, PICKY, toml)
        running.poll()
        assert answers(running, 2, model=model) == [3, 3]


@pytest.mark.parametrize("number", [1, 2], ids=["in place", "new version"])
def test_a_picky_version_takes_over_with_its_first_answer(tmp_path, number):
    write(tmp_path, 1, 1)
    with driven(tmp_path) as running:
        write(tmp_path, number, 2, PICKY)
        running.poll()
        assert answers(running, 2 * tryout.MOST_FAILURES, value=0) == [1] * 2 * tryout.MOST_FAILURES
        first = ask(running)
        assert (first["y"].item(), first.version) == (2, number)
        with pytest.raises(CarpoolError, match="under 50"):
            ask(running, 0)
        running.poll()
        assert list(running.registry.entries["m"].versions) == [number]


def test_a_label_moves_only_to_a_version_that_answers(tmp_path):
    write(tmp_path, 1, 1, toml="versions.labels.stable = 1")
    with driven(tmp_path) as running:
        write(tmp_path, 2, 2, BROKEN, "versions.labels.stable = 2")
        running.poll()
        assert answers(running, 20, version="stable") == [1] * 20


def test_a_version_that_hangs_leaves_the_caller_time_for_the_old_one(tmp_path, hold, monkeypatch):
    monkeypatch.setattr(tryout, "_LEAST_PATIENCE_SECONDS", 0.01)
    write(tmp_path, 1, 1)
    with driven(tmp_path) as running:
        write(tmp_path, 2, 2, f"{PICKY}\n        hold()")
        running.poll()
        assert answers(running, 5) == [1] * 5
        hold.released.set()


def test_a_graph_that_fails_every_run_does_not_take_over(tmp_path):
    put(tmp_path, "m/1", 1)
    with driven(tmp_path) as running:
        nodes = [make_node("Reshape", ["x", "shape"], ["y"])]
        sides = [tensor("x", "float32", (None, 16))], [tensor("y", "float32", (None, 17))]
        save_graph(tmp_path / "m/2/model.onnx", nodes, *sides, {"shape": np.int64([-1, 17])})
        running.poll()
        assert [running.answer("m") for _ in range(20)] == [1] * 20


def test_a_graph_that_is_never_merged_needs_no_caller_to_take_over(tmp_path):
    put(tmp_path, "m/1", 1)
    (tmp_path / "m" / "carpool.toml").write_text('batching.mode = "off"')
    with driven(tmp_path) as running:
        assert running.answer("m") == 1
        put(tmp_path, "m/2", 2)
        running.poll()
        assert running.states("m") == {1: "UNLOADED", 2: "READY"}


@pytest.mark.parametrize("model", ["m", "pipe"])
@pytest.mark.parametrize("fix", ["", PICKY], ids=["has answered", "has not"])
def test_a_fixed_version_takes_over_the_queue(tmp_path, hold, monkeypatch, fix, model):
    monkeypatch.setattr(served, "STUCK_SECONDS", 0)
    write(tmp_path, 1, 1, HANGS_ON_99)
    with driven(tmp_path) as running, ThreadPoolExecutor(4) as callers:
        hung = callers.submit(ask, running, 99)
        assert hold.entered.wait(PATIENCE)
        waiting = [callers.submit(ask, running, model=model) for _ in range(3)]
        eventually(lambda: running.registry.resolve("m").queued_rows() == 3)
        write(tmp_path, 2, 2, fix)
        running.manager.load("m")
        assert [caller.result(PATIENCE)["y"].item() for caller in waiting] == [2] * 3
        hold.released.set()
        assert hung.result()["y"].item() == 1
