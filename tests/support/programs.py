"""Other people's programs, run on loopback for the length of a test."""

import contextlib
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"


def needs(*programs):
    missing = [name for name in programs if not shutil.which(name)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")


def free_ports(count):
    """For programs that cannot be told to pick their own."""
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.socket()) for _ in range(count)]
        for each in sockets:
            each.bind(("127.0.0.1", 0))
        return [each.getsockname()[1] for each in sockets]


class CommandError(Exception):
    pass


def run(*command, **options):
    """Returns what the command printed."""
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if done.returncode:
        raise CommandError(
            f"{command[0]} exited with {done.returncode}\n{done.stdout}{done.stderr}"
        )
    return done.stdout


class Program:
    """Runs until the end of a `with` block."""

    def __init__(self, *command, **options):
        self._log = tempfile.NamedTemporaryFile(mode="a")  # noqa: SIM115
        self.process = subprocess.Popen(
            list(map(str, command)), stdout=self._log, stderr=subprocess.STDOUT, **options
        )

    def output(self):
        return Path(self._log.name).read_text(errors="replace")

    def wait_for(self, attempt, seconds=60):
        """Returns the first true result of `attempt`, which may fail while the program starts."""
        give_up_at = time.monotonic() + seconds
        while True:
            try:
                if last := attempt():
                    return last
            except (OSError, CommandError) as error:
                last = error
            assert self.process.poll() is None, f"it has exited:\n{self.output()}"
            assert time.monotonic() < give_up_at, f"gave up at {last!r}:\n{self.output()}"
            time.sleep(0.1)

    def stop(self):
        """Sends SIGTERM, and returns the exit code."""
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.process.kill()
        return self.process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self._log.close()
