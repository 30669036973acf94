"""Runs a server as a process: from the banner to the exit code."""

import contextlib
import gc
import logging
import os
import signal
import sys
from queue import Empty, SimpleQueue

from carpool_server.cli.serve.banner import banner
from carpool_server.models.lifecycle.memory import share_heaps
from carpool_server.models.loading import scratch
from carpool_server.observability.logs import configure_logging
from carpool_server.observability.relay import flush_output, relay_in_format
from carpool_server.server import Server
from carpool_server.transports.descriptors import raise_descriptor_limit

logger = logging.getLogger(__name__)

# At Python's default, the objects of the requests in flight are enough to start a collection.
_ALLOCATIONS_PER_COLLECTION = 20_000
_SIGNAL_CHECK_SECONDS = 0.25


def run_until_signalled(server: Server) -> None:
    """The first SIGINT or SIGTERM drains the server. A second one exits at once."""
    configure_logging(server.settings.log_format, server.settings.log_level)
    relay_in_format(server.settings.log_format)
    raise_descriptor_limit()
    # Unlike an event, this queue may be used from a signal handler.
    happenings: SimpleQueue[str] = SimpleQueue()

    def on_signal(number: int, _: object) -> None:
        for stopping in (signal.SIGINT, signal.SIGTERM):
            signal.signal(stopping, lambda number, _: os._exit(128 + number))
        happenings.put("stop")

    def on_change() -> None:
        if server.registry.started.is_set():
            happenings.put("started")

    # What has been imported never becomes garbage, so the collector need not look at it again.
    gc.freeze()
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    share_heaps()
    _take_turns_on_the_cores()
    server.registry.on_change(on_change)
    signal.signal(signal.SIGINT, on_signal)
    signal.signal(signal.SIGTERM, on_signal)
    server.start()
    if _next(happenings) == "started":
        print(banner(server), flush=True)
        while _next(happenings) != "stop":
            pass
    logger.info("Draining; a second signal exits at once")
    drained = server.stop()
    scratch.close_all()  # A version with a run that never ends is never closed.
    if not drained or server.manager.is_loading:
        flush_output()
        # The interpreter would wait for, or crash under, the model's thread.
        os._exit(0 if drained else 1)


def _next(happenings: SimpleQueue[str]) -> str:
    """A signal may land on another thread, and its handler then runs only once this one wakes."""
    while True:
        with contextlib.suppress(Empty):
            return happenings.get(timeout=_SIGNAL_CHECK_SECONDS)


def _take_turns_on_the_cores() -> None:
    """Asks Linux not to let a thread that wakes push another off its core.

    The server's threads wake each other for every request, mostly to wait for the GIL. Where they
    share a core, that made a context switch or more of each request. It changes nothing while a
    core is idle, nor the process's share of the time. Threads and children that start later
    inherit it. A policy that the operator chose is left alone.
    """
    if sys.platform == "linux":
        with contextlib.suppress(OSError):  # A sandbox may forbid it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
