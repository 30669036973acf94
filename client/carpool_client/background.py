"""Runs many procedures at once on one thread, for a blocking map's retries."""

import heapq
import itertools
import threading
import time
from collections.abc import Callable
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, NamedTuple

import grpc

from carpool_client.channel import Channels
from carpool_client.errors import CarpoolError, error_for, error_of
from carpool_client.servers import Pause, Procedure, Rpc


class _Job(NamedTuple):
    procedure: Procedure[Any]
    on_done: Callable[[Any], None]


class Background:
    """Its thread starts with the first job, and owns all state but the inbox."""

    def __init__(self, channels: Channels) -> None:
        self._channels = channels
        self._inbox: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._unstarted = threading.Lock()
        self._pausing: list[tuple[float, int, _Job]] = []
        self._tie_breaker = itertools.count()
        self._calls: set[grpc.Future[Any]] = set()

    def start(self, procedure: Procedure[Any], on_done: Callable[[Any], None]) -> None:
        """`on_done` gets the result or the `CarpoolError`, unless `close` comes first."""
        self._inbox.put(partial(self._advance, _Job(procedure, on_done)))
        if self._unstarted.acquire(blocking=False):
            threading.Thread(target=self._serve, name="carpool-map-retry", daemon=True).start()

    def close(self) -> None:
        """The garbage collector may call it, on any thread."""
        self._inbox.put(None)

    def _serve(self) -> None:
        pausing = self._pausing
        while True:
            while pausing and pausing[0][0] <= time.monotonic():
                self._advance(heapq.heappop(pausing)[2])
            seconds = max(0.0, pausing[0][0] - time.monotonic()) if pausing else None
            try:
                work = self._inbox.get(timeout=seconds)
            except Empty:
                continue
            if work is None:
                break
            work()
        for call in self._calls:
            call.cancel()

    def _advance(self, job: _Job, reply: Any = None) -> None:
        try:
            failed = isinstance(reply, CarpoolError)
            action = job.procedure.throw(reply) if failed else job.procedure.send(reply)
        except StopIteration as stop:
            job.on_done(stop.value)
        except CarpoolError as error:
            job.on_done(error.with_traceback(None))
        except Exception as error:  # The element must end, whatever came back.
            job.on_done(error_for(grpc.StatusCode.UNKNOWN, repr(error)))
        else:
            if isinstance(action, Pause):
                due = time.monotonic() + action.seconds
                heapq.heappush(self._pausing, (due, next(self._tie_breaker), job))
            else:
                self._call(job, action)

    def _call(self, job: _Job, rpc: Rpc) -> None:
        stub = self._channels.stubs[rpc.replica][rpc.method]
        try:
            call = stub.future(rpc.request, timeout=rpc.timeout, metadata=self._channels.metadata)
        except ValueError:  # The client has just been closed.
            self._advance(job, error_for(grpc.StatusCode.CANCELLED, None))
            return
        self._calls.add(call)
        call.add_done_callback(lambda done: self._inbox.put(partial(self._on_reply, job, done)))

    def _on_reply(self, job: _Job, call: Any) -> None:
        self._calls.discard(call)
        succeeded = call.code() is grpc.StatusCode.OK
        self._advance(job, call.result() if succeeded else error_of(call))
