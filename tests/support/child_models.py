"""Sessions for worker processes to load. Children import this, so it stays light."""

import ctypes
import json
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from carpool_batching import (
    DEFAULT_OPTIONS,
    Code,
    InvalidInput,
    Session,
    SessionError,
    SessionSpec,
    TensorSpec,
)

SPEC = SessionSpec(
    {
        "ids": TensorSpec("int64", ("batch", None, 3), max_shape=(None, 512, None)),
        "hint": TensorSpec("string", None, optional=True),
    },
    {"score": TensorSpec("bfloat16", ())},
    strict_shapes=False,
    stateful=True,
    method="classify",
)


class Puppet(Session):
    """Echoes its feeds, after calling the methods that its targets name."""

    def __init__(self, spec=None, closed_log=None):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        self.spec = spec
        self.closed_log = closed_log

    def run(self, feeds, fetches=None, targets=(), options=DEFAULT_OPTIONS):
        self.call = {"fetches": fetches, "targets": targets, **vars(options)}
        self.parameters = options.parameters
        outputs = dict(feeds)
        for target in targets:
            outputs |= getattr(self, target)() or {}
        return outputs

    def close(self):
        if self.closed_log:
            with self.closed_log.open("a") as log:
                log.write("closed\n")

    def describe(self):
        facts = {"call": self.call, "pid": os.getpid(), "omp": os.environ.get("OMP_NUM_THREADS")}
        return {"json": json.dumps(facts)}

    def blame_input(self):
        raise InvalidInput("x is not café")

    def refuse(self):
        raise SessionError(Code.RESOURCE_EXHAUSTED, "too much")

    def divide(self):
        return 1 / 0

    def quit(self):
        sys.exit("bye")

    def give_objects(self):
        return {"y": np.array([{"a": 1}])}

    def chatter(self):
        print("from print")
        os.write(1, b"from descriptor 1\n")
        return {"stdin": sys.stdin.read()}

    def segfault(self):
        os.kill(os.getpid(), signal.SIGSEGV)

    def exit_3(self):
        os._exit(3)

    def signal_self(self):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGTERM)

    def announce(self):
        """Blocks until the test opens the same named pipe."""
        Path(self.parameters["fifo"]).write_text("running")

    def hang_holding_gil(self):
        ctypes.PyDLL(None).sleep(100)

    def start_program(self):
        self.program = subprocess.Popen(["sleep", "100"])

    def print_running(self):
        print("running")

    def fork(self):
        self.forked = multiprocessing.get_context("fork").Process(target=time.sleep, args=(100,))
        self.forked.start()

    def terminate_fork(self):
        self.forked.terminate()
        self.forked.join()
        return {"exitcode": self.forked.exitcode}


def two_signatures(closed_log=None):
    return {"plain": Puppet(None, closed_log), "typed": Puppet(SPEC, closed_log)}


def as_told(instruction):
    """Loads as the file `instruction` says, so a test can change what the next child does."""
    match instruction.read_text():
        case "raise":
            raise FileNotFoundError("weights.bin is missing")
        case "exit":
            os._exit(7)
        case "hang":
            time.sleep(100)
        case "change":
            return Puppet(SPEC)
    return Puppet()
