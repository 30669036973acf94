"""Replicas come and go under load, and the client's caller never hears of it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np

from carpool_client import Client
from support import models
from support.scripted import eventually
from support.servers import metric, server_process
from support.sessions import PATIENCE

# Far more than a test sends, so that the load is bounded even if nothing stops it.
MOST_REQUESTS = 1_000_000


class Load:
    """It is flat out while `hurry` is set, and else leaves the cores to a starting server."""

    def __init__(self):
        self.hurry, self.stop = threading.Event(), threading.Event()

    def rows(self):
        for n in range(MOST_REQUESTS):
            self.hurry.wait(0.1)
            if self.stop.is_set():
                return
            yield {"x": np.float32([[2 * n]])}

    def run_each(self, client):
        for n, feeds in enumerate(self.rows()):
            assert client.run("half", feeds, timeout=PATIENCE)["y"] == n + 2

    def map_all(self, client):
        for n, outputs in enumerate(client.map("half", self.rows(), timeout=PATIENCE)):
            assert outputs["y"] == n + 2


def served(replica, api):
    return metric(replica, "carpool_requests_total", api=api, status="OK")


def test_three_are_restarted_in_turn_and_one_is_killed(tmp_path):
    model, load = models.half_plus_two(tmp_path / "half.onnx", width=1), Load()
    with ExitStack() as stack:
        threads = stack.enter_context(ThreadPoolExecutor(3))

        def start(port):
            arguments = ("serve", model, "--port", port, "--http-port", 0)
            return stack.enter_context(server_process(*arguments))

        def wait_until_busy(api, *some):
            """Gives the one of them that has been serving calls of `api`."""
            before, gained = [served(replica, api) for replica in some], {}

            def one_has_served():
                for caller in callers:
                    assert not caller.done(), caller.result()
                gained.update({i: served(some[i], api) - n for i, n in enumerate(before)})
                return max(gained.values()) > 10

            eventually(one_has_served)
            return some[max(gained, key=gained.get)]

        replicas = list(threads.map(start, [0, 0, 0]))
        client = stack.enter_context(Client([replica.grpc_address for replica in replicas]))
        callers = [threads.submit(f, client) for f in (load.run_each, load.run_each, load.map_all)]
        stack.callback(load.stop.set)
        load.hurry.set()
        for index, old in enumerate(replicas):
            wait_until_busy("Run", old)
            old.process.terminate()
            assert old.process.wait(PATIENCE) == 0
            load.hurry.clear()
            replicas[index] = start(old.grpc_address.rpartition(":")[2])
            load.hurry.set()
            wait_until_busy("Run", replicas[index])
        # The one that has the map's stream has the most to lose.
        killed = wait_until_busy("RunStream", *replicas)
        killed.process.kill()
        replicas.remove(killed)
        wait_until_busy("RunStream", *replicas)
        for replica in replicas:
            wait_until_busy("Run", replica)
        load.stop.set()
        for caller in callers:
            caller.result(PATIENCE)
