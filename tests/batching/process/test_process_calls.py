"""What crosses between a parent and its child."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from carpool_batching import Code, InvalidInput, RunOptions, SessionError, WorkerProcess
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES
from support.child_models import SPEC, two_signatures


@pytest.fixture(scope="module")
def worker():
    with WorkerProcess(two_signatures, name="puppet", intra_op_threads=3, run_timeout=60) as worker:
        yield worker
        assert worker.restarts == 0


@pytest.fixture
def session(worker):
    return worker.sessions["plain"]


def describe(session, fetches=None, **options):
    return json.loads(session.run({}, fetches, ["describe"], RunOptions(**options))["json"].item())


def test_sessions_have_the_childs_specs(worker):
    assert {name: s.spec for name, s in worker.sessions.items()} == {"plain": None, "typed": SPEC}
    assert not worker.sessions["typed"].shares_memory


def test_runs_in_another_process_with_capped_threads(worker, session):
    facts = describe(session)
    assert facts["pid"] == worker.pid != os.getpid()
    assert facts["omp"] == "3"


@pytest.mark.parametrize("dtype", sorted(NUMPY_DTYPES.keys() - STRING_DTYPES))
@pytest.mark.parametrize("width", [4, 20_000])
def test_numbers_cross_unchanged(session, dtype, width):
    grid = (np.arange(6 * width) % 101).reshape(2, 3, width).astype(NUMPY_DTYPES[dtype])
    feeds = {
        "grid": grid,
        "transposed": grid.T,
        "strided": grid.ravel()[::5],
        "scalar": grid[1, 1, 1, ...],
        "empty": grid[:, :0],
    }
    outputs = session.run(feeds)
    assert outputs.keys() == feeds.keys()
    for name, array in outputs.items():
        np.testing.assert_array_equal(array, feeds[name], strict=True)
        assert array.flags.writeable
        assert array.flags.aligned


@pytest.mark.parametrize(
    "items",
    [
        [["", "naïve 🚗"], ["nul\0", "\ud83d"], ["\ude97", "x" * 100_000]],
        [b"", b"\xff\0", b"\0"],
        "scalar",
        b"scalar",
        [[], []],
    ],
    ids=["text", "bytes", "scalar text", "scalar bytes", "empty"],
)
def test_strings_cross_unchanged(session, items):
    outputs = session.run({"s": np.array(items, object), "z": np.arange(3)})
    assert outputs["s"].dtype == object
    assert outputs["s"].tolist() == items
    assert outputs["z"].tolist() == [0, 1, 2]


def test_tensors_larger_than_the_sockets_buffer_cross(session):
    feeds = {"a": np.arange(3_000_001), "b": np.arange(0), "c": np.arange(7, dtype=np.int8)}
    outputs = session.run(feeds)
    assert all(np.array_equal(outputs[name], feeds[name]) for name in feeds)


def test_big_endian_numbers_keep_their_values(session):
    assert session.run({"x": np.array([1, 258], ">i4")})["x"].tolist() == [1, 258]


def test_outputs_outlive_the_next_run(session):
    first = session.run({"x": np.full(4, 1)})
    session.run({"x": np.full(4, 2)})
    assert first["x"].tolist() == [1] * 4


def test_fetches_targets_and_options_reach_the_child(session):
    options = {
        "deadline": time.monotonic() + 60,
        "priority": -2,
        "parameters": {"é": "ü", "k": 2**70},
        "intra_op_threads": 2,
    }
    wanted = {"fetches": ["b", "a"], "targets": ["describe"], **options}
    assert wanted.items() <= describe(session, ["b", "a"], **options)["call"].items()
    plain = describe(session)["call"]
    assert (plain["fetches"], plain["deadline"], plain["parameters"]) == (None, None, {})


def test_equal_parameters_keep_their_types(session):
    seen = [describe(session, parameters={"p": p})["call"]["parameters"] for p in (1, True, 1.0)]
    assert [type(parameters["p"]) for parameters in seen] == [int, bool, float]


@pytest.mark.parametrize(
    ("target", "code", "message"),
    [
        ("blame_input", Code.INVALID_ARGUMENT, "x is not café"),
        ("refuse", Code.RESOURCE_EXHAUSTED, "too much"),
        ("divide", Code.INTERNAL, "the model raised ZeroDivisionError: division by zero"),
        ("quit", Code.INTERNAL, "the model raised SystemExit: bye"),
    ],
)
def test_errors_keep_their_code_message_and_traceback(session, target, code, message):
    with pytest.raises(SessionError) as caught:
        session.run({}, targets=[target])
    assert (caught.value.code, caught.value.message) == (code, message)
    assert isinstance(caught.value, InvalidInput) == (code is Code.INVALID_ARGUMENT)
    assert f"in {target}" in str(caught.value.__cause__)


def test_an_unusable_output_is_the_models_fault(session):
    with pytest.raises(SessionError, match="bad output: tensor 'y' holds dict") as caught:
        session.run({}, targets=["give_objects"])
    assert caught.value.code is Code.INTERNAL


def test_an_unusable_feed_or_parameter_is_the_callers_fault(session):
    with pytest.raises(InvalidInput, match="tensor 'x' holds dict"):
        session.run({"x": np.array([{}])})
    with pytest.raises(InvalidInput, match="type bytes cannot go to a worker process"):
        describe(session, parameters={"p": b"raw"})


def test_threads_get_their_own_answers(worker):
    sessions = list(worker.sessions.values())
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: sessions[n % 2].run({"n": np.array(n)})["n"], range(400))
        assert list(answers) == list(range(400))


def test_the_child_leaves_stopping_to_its_parent(session):
    assert session.run({"x": np.array(1)}, targets=["signal_self"]) == {"x": 1}


def test_a_model_can_terminate_its_own_forks(session):
    assert session.run({}, targets=["fork", "terminate_fork"]) == {"exitcode": -15}
