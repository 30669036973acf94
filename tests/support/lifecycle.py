"""A server whose polls the test makes itself, and ways to wait for it without sleeping."""

import contextlib
import threading
import time
from collections import defaultdict

import numpy as np

from carpool_client import Client
from carpool_server.models.manager import LoadHooks
from carpool_server.models.sources import parse_sources
from carpool_server.server import Server
from carpool_server.settings import read_server_settings
from support.models import half_plus_two

PATIENCE = 100


def put(root, version_folder, scale):
    """A model that answers `scale`, as `Driven.answer` asks."""
    return half_plus_two(root / version_folder / "model.onnx", scale=scale)


def eventually(condition):
    """For what no event announces."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


class Gates:
    """Records each load, and holds those of the folders named, such as `m/2`, until released."""

    def __init__(self):
        self.loads = []
        self.reached = defaultdict(threading.Event)
        self._held = {}

    def hold(self, *folders):
        self._held |= {folder: threading.Event() for folder in folders}
        self.reached |= {folder: threading.Event() for folder in folders}

    def release(self, *folders):
        for folder in folders or list(self._held):
            self._held.pop(folder).set()

    def __call__(self, version, folder):
        name = f"{version.name}/{version.number}"
        self.loads.append(name)
        if gate := self._held.get(name):
            self.reached[name].set()
            assert gate.wait(PATIENCE)


class Driven:
    def __init__(self, server, gates):
        self.server, self.gates = server, gates
        self.manager, self.registry = server.manager, server.registry
        self._changed = threading.Condition()
        self.registry.on_change(self._notify)

    def _notify(self):
        with self._changed:
            self._changed.notify_all()

    def wait_for(self, condition):
        with self._changed:
            assert self._changed.wait_for(condition, PATIENCE), self.registry.entries

    def poll(self, times=1):
        """Polls, then waits for the loads and unloads that come of it."""
        for _ in range(times):
            self.manager.poll()
            self.manager.settle()
        self.wait_for(
            lambda: all("UNLOADING" not in self.states(n).values() for n in self.registry.entries)
        )

    def states(self, model):
        entry = self.registry.entries.get(model)
        return {n: status.state.name for n, status in entry.statuses.items()} if entry else {}

    def error(self, model, version=None):
        entry = self.registry.entries[model]
        return entry.error if version is None else entry.statuses[version].error

    def answer(self, model, version=None):
        feeds = {"x": np.ones((1, 16), np.float32)}
        return self.client.run(model, feeds, version=version, timeout=PATIENCE)["y"][0, 0] - 2


@contextlib.contextmanager
def driven(*paths, config=None, hold=(), wait=True, version_settings=None, **settings):
    defaults = {"port": 0, "http_port": 0, "poll_interval_s": 0}
    settings = read_server_settings(config, defaults | settings)
    gates = Gates()
    gates.hold(*hold)
    hooks = LoadHooks(version_settings or LoadHooks().version_settings, gates)
    sources = parse_sources(map(str, paths), settings)
    running = Driven(Server(sources, settings, hooks=hooks, config_file=config), gates)
    with running.server as server, Client(server.grpc_address, retries=0) as running.client:
        try:
            assert not wait or server.registry.started.wait(PATIENCE)
            yield running
        finally:
            gates.release()
