"""Whatever ends `carpool run` early, the output is as it was."""

import os
import pty
import resource
import signal
import subprocess
import sys
import termios
import threading

import numpy as np
import pytest

from support.command_line import carpool, mistake
from support.scripted import HOLD, scripted_server
from support.servers import carpool_command


@pytest.fixture
def held(tmp_path):
    with scripted_server(tmp_path, shutdown_grace_s=0) as running:
        yield running


@pytest.fixture
def work(tmp_path):
    folder = tmp_path / "work"
    folder.mkdir()
    (folder / "out.jsonl").write_text("earlier work")
    return folder


def arguments(server, work, values):
    np.save(work / "in.npy", np.array(values, np.float32))
    flags = ["--output", work / "out.jsonl", "--server", server.address]
    return ["run", "m", work / "in.npy", *flags, "--num-parallel-calls", 1]


def assert_untouched(work):
    assert sorted(path.name for path in work.iterdir()) == ["in.npy", "out.jsonl"]
    assert (work / "out.jsonl").read_text() == "earlier work"


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_on_a_terminal(held, work, number):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    command = carpool_command(*arguments(held, work, [1, 2, HOLD, 4]))
    # A shell starts a background job with SIGINT ignored, and children would inherit that.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with subprocess.Popen(command, stderr=terminal) as process:
        signal.signal(signal.SIGINT, before)
        held.script.wait_until_held()
        process.send_signal(number)
    shown = os.read(screen, 2**16).decode()
    os.close(screen)
    os.close(terminal)
    assert process.returncode == 128 + number
    assert "0/4" in shown
    assert "Traceback" not in shown
    assert_untouched(work)


def test_no_room_for_the_output(held, work, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # The limit would cut it short.
    given = arguments(held, work, range(50))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (500, before[1]))
    try:
        result = carpool(*given)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert "File too large; choose another --output" in mistake(result)
    assert_untouched(work)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_server_that_goes_away(held, work, retries):
    def stop():
        held.script.wait_until_held()
        stopping = held.start_stopping()
        held.script.release()
        stopping.join()

    stopper = threading.Thread(target=stop)
    stopper.start()
    result = carpool(*arguments(held, work, [1, HOLD, *range(500)]), "--retries", retries)
    stopper.join()
    assert "stopped answering, so nothing was written" in mistake(result)
    assert_untouched(work)


def test_a_replaced_file_keeps_its_mode_and_its_links(held, work):
    (work / "out.jsonl").rename(work / "real.jsonl")
    (work / "real.jsonl").chmod(0o600)
    (work / "out.jsonl").symlink_to("real.jsonl")
    assert carpool(*arguments(held, work, [1])).exit_code == 0
    assert (work / "real.jsonl").read_text() == '{"y":2.0,"z":-2.0}\n'
    assert (work / "real.jsonl").stat().st_mode & 0o777 == 0o600
