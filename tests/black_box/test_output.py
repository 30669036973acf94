"""Whatever becomes of standard output and error, `carpool serve` answers and stops."""

import contextlib
import json
import os
import re
import resource
import select
import socket
import subprocess
import termios
import urllib.request
from functools import partial

import psutil
import pytest

from support.scripted import eventually
from support.servers import carpool_command
from support.sessions import PATIENCE

MODEL = """
import ctypes, os, sys
from carpool_server import TensorSpec

class Model:
    inputs = outputs = {"x": TensorSpec("int64", (None,))}

    def run(self, x):
        write = ctypes.PyDLL(None).write  # It keeps the GIL, as a native library may.
        if x[0] == -1:
            print("last", "print")
            write(2, b"last words\\n", 11)
            os._exit(9)
        if x[0] == -2:
            return {"x": x * 0 + sys.stderr.isatty() * os.get_terminal_size().columns}
        for n in range(-x[0]):
            write(2, line := b"E0000 00:00:1.5 77 tls.cc:12] handshake %d\\n" % n, len(line))
        for n in range(x[0]):
            print(f"out {n} {'.' * 1000}")
            write(2, line := b"err %d %s\\n" % (n, b"." * 1000), len(line))
        return {"x": x}
"""
FLOOD = 6000  # More than the backlog and a pipe hold.
each_isolation = pytest.mark.parametrize("isolation", ["thread", "process"])


def http_port(process):
    assert process.poll() is None
    for listener in psutil.Process(process.pid).net_connections():
        url = f"http://127.0.0.1:{listener.laddr.port}/v2/models/m/ready"
        with contextlib.suppress(Exception), urllib.request.urlopen(url, timeout=PATIENCE):
            return listener.laddr.port
    return None


@contextlib.contextmanager
def served(folder, isolation, *flags, **popen):
    """It finds the port without the banner, and gives the process and a way to call the model."""
    (model := folder / "m").mkdir()
    (model / "model.py").write_text(MODEL)
    (model / "carpool.toml").write_text(
        f'warmup.enabled = false\nbatching.mode = "off"\nexecution.isolation = "{isolation}"'
    )
    command = carpool_command("serve", model, "--port=0", "--http-port=0", *flags)
    with subprocess.Popen(command, **popen) as process:
        try:
            eventually(lambda: http_port(process))
            process.port = http_port(process)
            yield process, partial(call, process.port)
        finally:
            process.kill()


def call(port, value):
    url, body = f"http://127.0.0.1:{port}/v1/models/m:predict", json.dumps({"inputs": [value]})
    with urllib.request.urlopen(url, body.encode(), PATIENCE) as response:
        return json.load(response)["outputs"][0]


def stops(process):
    process.terminate()
    return process.wait(PATIENCE) == 0


@contextlib.contextmanager
def sink(kind):
    if kind == "full disk":
        ends = [os.open("/dev/full", os.O_WRONLY)]
    else:
        ends = list(os.openpty() if kind == "unread terminal" else os.pipe())
    if kind == "closed pipe":
        os.close(ends.pop(0))
    try:
        yield ends[-1]
    finally:
        for end in ends:
            os.close(end)


@each_isolation
@pytest.mark.parametrize("kind", ["unread pipe", "closed pipe", "full disk", "unread terminal"])
def test_it_answers_and_stops(tmp_path, kind, isolation):
    with sink(kind) as end, served(tmp_path, isolation, stdout=end, stderr=end) as (process, ask):
        assert (ask(FLOOD), ask(1)) == (FLOOD, 1)
        assert stops(process)


def test_it_needs_no_descriptors_at_all(tmp_path):
    with served(tmp_path, "process", preexec_fn=partial(os.closerange, 0, 3)) as (process, ask):
        assert ask(3) == 3
        assert stops(process)


def test_a_reader_that_returns_is_told_how_much_it_missed(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with served(tmp_path, "process", "--log-format=json", **pipes) as (process, ask):
        ask(FLOOD)
        process.terminate()
        output, log = (text.decode() for text in process.communicate(timeout=PATIENCE))
    for text, start, name in [(output, "out", "output"), (log, "err", "error")]:
        lost = sum(map(int, re.findall(rf'"message": "Lost (\d+) lines of standard {name}', text)))
        kept = re.findall(rf"^{start} (\d+) \.{{1000}}$", text, re.MULTILINE)
        assert (lost > 0, lost + len(kept), kept[-1]) == (True, FLOOD, str(FLOOD - 1))
    assert "lines of standard output" in log


@each_isolation
def test_a_file_has_every_line_in_order_when_the_server_has_exited(tmp_path, isolation):
    with (
        (tmp_path / "log").open("w") as log,
        served(tmp_path, isolation, stdout=log, stderr=log) as (process, ask),
    ):
        ask(2000)
        assert stops(process)
        text = (tmp_path / "log").read_text()
    lines = [f"{start} {n}" for n in range(2000) for start in ("out", "err")]
    assert re.findall(r"^\w+ \d+(?= \.)", text, re.MULTILINE) == lines
    assert "Draining" in text.splitlines()[-1] or "unloaded" in text.splitlines()[-1]


def test_last_words_outlive_the_server(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with served(tmp_path, "thread", **pipes) as (process, ask):
        with pytest.raises(ConnectionError):
            ask(-1)
        assert process.communicate(timeout=PATIENCE)[0].endswith(b"last print\nlast words\n")


def test_a_terminal_is_still_one(tmp_path):
    screen, terminal = os.openpty()
    termios.tcsetwinsize(terminal, (24, 77))
    with served(tmp_path, "process", stdout=terminal, stderr=terminal) as (_, ask):
        assert ask(-2) == 77
        shown = b""
        while not re.search(rb"\r\nHTTP on \S+\r\n", shown):
            assert select.select([screen], [], [], PATIENCE)[0]
            shown += os.read(screen, 4096)
    os.close(screen)
    os.close(terminal)


def test_a_native_librarys_repeats_are_counted(tmp_path):
    with served(tmp_path, "process", stderr=subprocess.PIPE) as (process, ask):
        ask(-500)
        process.terminate()
        log = process.communicate(timeout=PATIENCE)[1].decode()
    assert len(re.findall("^E0000", log, re.MULTILINE)) == 20
    assert sum(map(int, re.findall(r"Left out (\d+) more like this: E0000", log))) == 480


@pytest.mark.parametrize("hard", [256, 1000])
def test_idle_connections_never_take_the_last_descriptors(tmp_path, hard):
    limit = partial(resource.setrlimit, resource.RLIMIT_NOFILE, (256, hard))
    with served(tmp_path, "thread", stderr=subprocess.PIPE, preexec_fn=limit) as (process, ask):
        with contextlib.ExitStack() as stack:
            address = "127.0.0.1", process.port
            idle = [stack.enter_context(socket.create_connection(address)) for _ in range(400)]
            if hard == 256:
                eventually(lambda: select.select(idle, [], [], 0)[0])
                assert psutil.Process(process.pid).num_fds() < 200
                eventually(lambda: http_port(process))  # An idle one gives way to it.
            else:
                assert ask(1) == 1
        process.terminate()
        log = process.communicate(timeout=PATIENCE)[1].decode()
    assert ("ERROR" in log, "ulimit -n" in log) == (False, hard == 256)
    assert log.count("WARNING") < 20


def test_a_server_with_no_descriptor_left_tries_once_a_second_and_recovers(tmp_path):
    with (
        (tmp_path / "log").open("w") as log,
        served(tmp_path, "thread", stderr=log) as (process, ask),
    ):
        limits = resource.prlimit(process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(process.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
        with socket.create_connection(("127.0.0.1", process.port)):
            eventually(lambda: "cannot take connections" in (tmp_path / "log").read_text())
            resource.prlimit(process.pid, resource.RLIMIT_NOFILE, limits)
            assert ask(1) == 1
        assert stops(process)
    assert "Left out" not in (tmp_path / "log").read_text()
