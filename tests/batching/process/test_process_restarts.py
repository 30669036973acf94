"""Children that fail to load, crash, hang or are closed."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from carpool_batching import (
    Backoff,
    Code,
    ProcessSession,
    RunOptions,
    SessionClosed,
    SessionError,
    WorkerProcess,
)
from support.child_models import Puppet, as_told, two_signatures


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def instruction(tmp_path):
    path = tmp_path / "instruction"
    path.write_text("load")
    return path


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    return tmp_path / "fifo"


def works(session):
    return session.run({"x": np.array(5)}) == {"x": 5}


def failure(session, *targets, **options):
    with pytest.raises(SessionError) as caught:
        session.run({}, targets=targets, options=RunOptions(**options))
    return caught.value.code, caught.value.message


def assert_reaped(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


def pauses_after(backoff, event, count):
    pauses = []
    for _ in range(count):
        event()
        pauses.append(backoff.remaining())
    return pauses


def test_bisecting_poisoned_batches_never_pauses(clock):
    backoff = Backoff(clock=clock)
    for _ in range(10):
        assert pauses_after(backoff, backoff.crashed, 13) == [0] * 13  # A batch of 4,096.
        backoff.answered()


def test_crashes_without_an_answer_pause_longer_each_time(clock):
    backoff = Backoff(free_crashes=2, clock=clock)
    pauses = pauses_after(backoff, backoff.crashed, 2000)
    assert pauses[:8] == [0, 0, 0.25, 0.5, 1, 2, 4, 4]
    assert pauses[-1] == 4
    clock.now = 3.75
    assert backoff.remaining() == 0.25
    clock.now = 4
    assert backoff.remaining() == 0


def test_failed_starts_pause_until_one_succeeds(clock):
    backoff = Backoff(clock=clock)
    assert pauses_after(backoff, backoff.failed_to_start, 9) == [0, 0.25, 0.5, 1, 2, 4, 8, 16, 30]
    clock.now = 30
    backoff.started()
    assert pauses_after(backoff, backoff.failed_to_start, 2) == [0, 0.25]


def test_a_factory_error_is_raised_with_its_message_and_traceback(instruction):
    instruction.write_text("raise")
    with pytest.raises(SessionError, match=r"^weights\.bin is missing$") as caught:
        ProcessSession(partial(as_told, instruction))
    assert "in as_told" in str(caught.value.__cause__)


@pytest.mark.parametrize(
    ("told", "start_timeout", "message"),
    [("exit", None, "exited with code 7 while loading"), ("hang", 0.1, "load within 0.1 s")],
)
def test_a_child_that_never_loads_is_reported(instruction, told, start_timeout, message):
    instruction.write_text(told)
    with pytest.raises(SessionError, match=message):
        ProcessSession(partial(as_told, instruction), start_timeout=start_timeout)


def test_bad_arguments_are_refused():
    with pytest.raises(TypeError, match="must be picklable"):
        ProcessSession(lambda: Puppet())
    with pytest.raises(ValueError, match="run_timeout must be a positive"):
        ProcessSession(Puppet, run_timeout=0)


def test_a_crash_fails_only_its_own_run():
    with ProcessSession(Puppet, name="m") as session:
        title = "the worker process of 'm'"
        first_pid = session.worker.pid
        assert failure(session, "exit_3") == (Code.INTERNAL, f"{title} exited with code 3")
        assert_reaped(first_pid)
        # The fork must not keep the dead child's socket open.
        crash = failure(session, "fork", "segfault")
        assert crash == (Code.INTERNAL, f"{title} was killed by SIGSEGV")
        assert works(session)
        assert session.worker.restarts == 2


def test_a_hang_fails_only_its_own_run():
    with ProcessSession(Puppet, run_timeout=0.5) as session:
        code, message = failure(session, "hang_holding_gil")
        assert code is Code.INTERNAL
        assert "ran past its limit of 0.5 s" in message
        assert works(session)


@pytest.mark.parametrize("size", [1, 1_000_000])
def test_a_death_while_idle_fails_nothing(size):
    with ProcessSession(Puppet) as session:
        assert works(session)
        os.kill(session.worker.pid, signal.SIGKILL)  # No wait: the call races the death.
        assert session.run({"x": np.ones(size)})["x"].sum() == size
        assert session.worker.restarts == 1


def test_runs_are_refused_while_replacements_fail_to_load(instruction, clock):
    with ProcessSession(partial(as_told, instruction), backoff=Backoff(clock=clock)) as session:
        instruction.write_text("raise")
        failure(session, "exit_3")
        code, message = failure(session)
        assert code is Code.UNAVAILABLE
        assert message.endswith("could not restart: weights.bin is missing")

        instruction.write_text("change")
        clock.now = 0.24
        assert failure(session) == (code, message)
        assert session.worker.restarts == 2
        clock.now = 0.25
        assert "inputs or outputs have changed" in failure(session)[1]

        instruction.write_text("load")
        clock.now = 0.75
        assert works(session)
        assert session.worker.restarts == 4


def test_a_run_waits_out_a_crash_pause_until_its_deadline(clock):
    with ProcessSession(Puppet, backoff=Backoff(free_crashes=0, clock=clock)) as session:
        failure(session, "exit_3")
        assert failure(session, deadline=time.monotonic() + 0.01)[0] is Code.DEADLINE_EXCEEDED
        assert session.worker.restarts == 0
        clock.now = 0.25
        assert works(session)


def test_a_deadline_ends_the_wait_for_a_replacement_but_not_its_loading(instruction):
    with ProcessSession(partial(as_told, instruction)) as session:
        instruction.write_text("hang")
        failure(session, "exit_3")
        loading = session.worker.pid
        assert failure(session, deadline=time.monotonic() + 0.01)[0] is Code.DEADLINE_EXCEEDED
        assert session.worker.pid == loading
    assert_reaped(loading)


def test_closing_the_last_session_closes_the_childs_and_ends_it(tmp_path):
    log = tmp_path / "closed"
    worker = WorkerProcess(partial(two_signatures, log), name="m")
    pid = worker.pid
    plain, typed = worker.sessions.values()
    plain.close()
    plain.close()
    with pytest.raises(SessionClosed):
        plain.run({})
    assert works(typed)
    typed.close()
    assert log.read_text() == "closed\n" * 2
    assert_reaped(pid)


def test_closing_ends_a_run_that_is_stuck(fifo):
    session = ProcessSession(Puppet, close_timeout=0.05)
    with ThreadPoolExecutor(1) as pool:
        targets = ("announce", "hang_holding_gil")
        run = pool.submit(failure, session, *targets, parameters={"fifo": str(fifo)})
        fifo.read_text()
        session.worker.close()
        assert run.result()[0] is Code.UNAVAILABLE
    assert (session.worker.pid, session.worker.restarts) == (None, 0)
    with pytest.raises(SessionClosed):
        session.run({})


def test_an_interrupted_run_leaves_no_stale_reply(fifo):
    def interrupt():
        fifo.read_text()
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    with ProcessSession(Puppet) as session, ThreadPoolExecutor(1) as pool:
        pool.submit(interrupt)
        with pytest.raises(KeyboardInterrupt):
            failure(session, "announce", "hang_holding_gil", parameters={"fifo": str(fifo)})
        signal.signal(signal.SIGINT, previous)
        assert works(session)


def test_a_child_outlives_the_thread_that_started_it():
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(ProcessSession, Puppet)
    with started.result() as session:
        assert works(session)
        assert session.worker.restarts == 0


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def test_trouble_comes_and_goes_without_a_call(instruction):
    with ProcessSession(partial(as_told, instruction)) as session:
        assert session.worker.trouble() == ""
        instruction.write_text("raise")
        os.kill(session.worker.pid, signal.SIGKILL)
        assert eventually(session.worker.trouble).endswith("restart: weights.bin is missing")
        instruction.with_name("next").write_text("load")
        instruction.with_name("next").replace(instruction)
        eventually(lambda: not session.worker.trouble())
        restarts = session.worker.restarts
        assert works(session)
        assert session.worker.restarts == restarts


def test_a_restart_is_trouble_only_once_it_is_overdue(instruction, clock):
    with ProcessSession(partial(as_told, instruction), backoff=Backoff(clock=clock)) as session:
        instruction.write_text("hang")
        clock.now = 100
        failure(session, "exit_3")
        clock.now = 105
        assert session.worker.trouble() == ""
        clock.now = 105.1
        assert session.worker.trouble().endswith("has been restarting for over 5 s")
