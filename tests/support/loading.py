"""Models that record how they are run, and a server with one model in it."""

import contextlib
import json
import textwrap
from concurrent.futures import ThreadPoolExecutor

from carpool_client import CarpoolError, Client
from support.servers import serving

_SOURCE = """
import json, os, threading, time
import numpy as np
from carpool_server import InvalidInput, TensorSpec

class Model:
    inputs = {{name: TensorSpec(*spec) for name, spec in {inputs!r}.items()}}
    outputs = {{name: TensorSpec(*spec) for name, spec in {outputs!r}.items()}}

    def __init__(self, scale=1):
        self.scale = scale
{setup}

    def run(self, **feeds):
        call = {{name: x.tolist() for name, x in feeds.items()}}
        call |= {{"copy": f"{{os.getpid()}} {{id(self)}}", "pid": os.getpid()}}
        with open({log!r}, "a") as log:
            log.write(json.dumps(call) + "\\n")
        x = feeds.get("x")
{body}
"""
ROWS = ("float32", (None, 2))


class PythonModel:
    """`m/1/model.py` under `root`. `body` ends `run`, and has `x` and `feeds`."""

    def __init__(self, root, body="return {'y': x * self.scale}", x=ROWS, y=ROWS, setup="", **more):
        self.folder, self._log = root / "m", root / "calls.log"
        self._log.touch()
        (self.folder / "1").mkdir(parents=True)
        source = _SOURCE.format(
            inputs={"x": x, **more},
            outputs={"y": y},
            log=str(self._log),
            setup=textwrap.indent(textwrap.dedent(setup), " " * 8),
            body=textwrap.indent(textwrap.dedent(body), " " * 8),
        )
        (self.folder / "1" / "model.py").write_text(source)

    def calls(self):
        return [json.loads(line) for line in self._log.read_text().splitlines()]

    def sizes(self):
        return [len(call["x"]) for call in self.calls()]


class Served:
    """A server's model `m`, and a client of it."""

    def __init__(self, server, client):
        self.server, self.client = server, client

    @property
    def version(self):
        return self.server.registry.resolve("m")

    @property
    def signature(self):
        return self.version.signature()

    @property
    def error(self):
        entry = self.server.registry.entry("m")
        return entry.error or "".join(status.error for status in entry.statuses.values())

    def run(self, fetches=None, **feeds):
        return self.client.run("m", feeds, fetches)

    def run_all(self, requests, at_once=None):
        """Each request's outputs or error."""

        def outcome(feeds):
            try:
                return self.run(**feeds)
            except CarpoolError as error:
                return error

        with ThreadPoolExecutor(at_once or len(requests)) as callers:
            return list(callers.map(outcome, requests))


@contextlib.contextmanager
def served(path, toml="", isolation="thread", **settings):
    """Serves `path` as `m`. A `toml` goes in its folder."""
    if toml:
        (path / "carpool.toml").write_text(textwrap.dedent(toml))
    flags = {"execution": {"isolation": isolation}}
    with (
        serving(f"m={path}", flags=flags, **settings) as server,
        Client(server.grpc_address, retries=0) as client,
    ):
        yield Served(server, client)
