"""Whole programs that own a worker: their main module, their output, their signals, their end."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path
from subprocess import PIPE

import pytest

PREAMBLE = f"""\
import os, signal, sys
sys.path.append({str(Path(__file__).parents[2])!r})
from carpool_batching import FunctionSession, ProcessSession
from support.child_models import Puppet
"""

MODEL_IN_MAIN = """
def answer():
    return {"y": 42}

def make():
    return FunctionSession(answer)
"""


@pytest.fixture
def start(tmp_path):
    programs = []

    def start(source, arguments=("program.py",)):
        (tmp_path / "program.py").write_text(PREAMBLE + textwrap.dedent(source))
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "text": True}
        command = [sys.executable, "-u", *arguments]
        programs.append(subprocess.Popen(command, cwd=tmp_path, start_new_session=True, **pipes))
        return programs[-1]

    yield start
    for program in programs:
        with program:
            program.kill()


def test_main_is_not_run_again_and_the_model_may_print(start):
    program = start("""
        print("main ran")
        with ProcessSession(Puppet) as session:
            print(repr(session.run({}, targets=["chatter"])["stdin"].item()))
        """)
    assert program.communicate("typed") == ("main ran\nfrom print\nfrom descriptor 1\n''\n", "")


@pytest.mark.parametrize("arguments", [["program.py"], ["-m", "program"]])
def test_the_factory_may_live_in_main(start, arguments):
    use = "if __name__ == '__main__':\n with ProcessSession(make) as s: print(s.run({})['y'])"
    assert start(MODEL_IN_MAIN + use, arguments).communicate() == ("42\n", "")


def test_a_main_without_a_guard_is_told_to_add_one(start):
    _, errors = start(MODEL_IN_MAIN + "ProcessSession(make)").communicate()
    assert errors.endswith('put that under `if __name__ == "__main__":`\n')


def test_a_factory_typed_at_a_prompt_is_refused(start):
    program = start("", ["-c", PREAMBLE + MODEL_IN_MAIN + "ProcessSession(make)"])
    assert program.communicate()[1].endswith("'make' from __main__; define it in a module\n")


def test_signals_to_the_group_leave_the_child_to_drain(start):
    program = start("""
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda *_: None)
        with ProcessSession(Puppet) as session:
            for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
                os.killpg(0, number)
            print(session.run({"x": 1})["x"], session.worker.restarts)
        """)
    assert program.communicate() == ("1 0\n", "")


@pytest.mark.parametrize("platform", [sys.platform, "another"])
def test_nothing_outlives_a_killed_parent(start, platform):
    program = start(f"""
        from carpool_batching.process import handle
        handle._BOOTSTRAP = handle._BOOTSTRAP.replace("main(", "sys.platform = {platform!r}; main(")
        session = ProcessSession(Puppet)
        if os.fork() == 0:  # It stays until the test is over, and must not keep the child alive.
            os.closerange(1, 3)
            sys.stdin.read()
            os._exit(0)
        session.run({{}}, targets=["start_program", "fork", "print_running", "hang_holding_gil"])
        """)
    assert program.stdout.readline() == "running\n"
    with os.fdopen(os.dup(program.stdin.fileno()), "w"):
        program.send_signal(signal.SIGKILL)
        # The output ends only when the child and everything that it started have gone.
        assert program.communicate(timeout=30) == ("", "")


def test_a_fork_of_the_parent_gets_a_child_of_its_own(start):
    program = start("""
        with ProcessSession(Puppet) as session:
            if forked := os.fork():
                os.waitpid(forked, 0)
            print(session.run({"x": 1})["x"], session.worker.restarts)
        """)
    assert program.communicate()[0] == "1 1\n1 0\n"
