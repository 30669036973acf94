"""Servers as processes on loopback: starting them, ending them, and what they use."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.harness import BenchmarkError, machine
from carpool_client import CarpoolError

HOST = "127.0.0.1"
_START_SECONDS = 300
_STOP_SECONDS = 10


class Server(NamedTuple):
    process: psutil.Process
    address: str
    log: Path | None = None

    def over_http(self) -> "Server":
        """Carpool, with the address of its other port."""
        return self._replace(address=re.search(r"HTTP on \w+://(\S+)", self.log.read_text())[1])

    def cpu_seconds(self) -> float:
        return sum(sum(process.cpu_times()[:2]) for process in _family(self.process))

    def resident_mb(self) -> float:
        return self._status_mb("VmRSS")

    def peak_mb(self) -> float:
        return self._status_mb("VmHWM")

    def _status_mb(self, field: str) -> float:
        texts = (Path(f"/proc/{p.pid}/status").read_text() for p in _family(self.process))
        return sum(int(re.search(rf"{field}:\s*(\d+)", text)[1]) for text in texts) * 1024 / 1e6


@contextmanager
def launch(
    command: Sequence[object],
    address_when_ready: Callable[[str], str | None],
    cores: list[int] = machine.SERVER_CORE,
    environment: Mapping[str, str] | None = None,
) -> Iterator[Server]:
    """`address_when_ready` is handed all that the process has printed so far."""
    log = machine.new_folder() / "log"
    inherited = {key: value for key, value in os.environ.items() if not key.startswith("CARPOOL_")}
    with log.open("w") as output, machine.pinned(cores):
        process = psutil.Popen(
            list(map(str, command)),
            cwd=log.parent,
            env={**inherited, **(environment or {})},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
        )
    try:
        deadline = time.monotonic() + _START_SECONDS
        while not (address := address_when_ready(log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                raise BenchmarkError("the server did not start")
            time.sleep(0.005)
        yield Server(process, address, log)
    except (BenchmarkError, CarpoolError) as error:
        printed = "\n".join(log.read_text().splitlines()[-15:])
        name = " ".join(map(str, command[:3]))
        raise BenchmarkError(f"{error}\n\n{name} last printed:\n{printed}") from None
    finally:
        _end(process)


def carpool(
    models: Mapping[str, Mapping[str, object]],
    cores: list[int] = machine.SERVER_CORE,
    server_settings: str = "",
    paths: Sequence[Path] = (),
    environment: Mapping[str, str] | None = None,
) -> AbstractContextManager[Server]:
    """`carpool serve`, from when it has loaded. Each model has a `path` and any dotted settings."""
    # The server would give whoever has just made an empty file 2 s to fill it.
    lines = [server_settings or "# The defaults."]
    for name, settings in models.items():
        lines.append(f"[models.{name}]")
        lines += (f"{key} = {json.dumps(value, default=str)}" for key, value in settings.items())
    config = machine.new_folder() / "server.toml"
    config.write_text("\n".join(lines))
    command = [sys.executable, "-m", "carpool_server", "serve", *paths, f"--config={config}"]
    ports = [f"--host={HOST}", "--port=0", "--http-port=0"]
    return launch([*command, *ports], _printed, cores, environment)


def empty_handler() -> AbstractContextManager[Server]:
    return launch([sys.executable, Path(__file__).with_name("empty_handler.py")], _printed)


def _printed(log: str) -> str | None:
    found = re.search(r"gRPC on (\S+)\s", log)
    return found and found[1]


def _family(process: psutil.Process) -> list[psutil.Process]:
    return [process, *process.children(recursive=True)]


def _end(process: psutil.Popen) -> None:
    if process.poll() is not None:
        return
    family = _family(process)
    process.terminate()
    with suppress(psutil.TimeoutExpired):
        process.wait(_STOP_SECONDS)
    for member in family:
        with suppress(psutil.NoSuchProcess):
            member.kill()
    process.wait()
