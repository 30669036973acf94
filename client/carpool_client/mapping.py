"""`Client.map`: a parallel map whose calls share one `RunStream` for each address.

The map's thread encodes, one of gRPC's sends, and one of ours receives. None of them knows the
iterator, so dropping it closes the stream.
"""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeAlias

import grpc

from carpool_batching import ParallelMap
from carpool_client import forking
from carpool_client.background import Background
from carpool_client.channel import Channels
from carpool_client.errors import Unavailable, error_of
from carpool_client.exchange import Exchange, MapPlan, Outcome, resend
from carpool_client.requests import Feeds, check_many
from carpool_client.results import Outputs
from carpool_client.servers import Deadline, Servers


class _Call:
    """All of a future that the map needs. `concurrent.futures.Future` costs several times more."""

    __slots__ = ("_callback", "_outcome", "deadline", "request")

    def __init__(self, request: bytes, deadline: Deadline) -> None:
        self.request = request
        self.deadline = deadline
        self._callback: Callable[[Any], Any] | None = None
        self._outcome: Outcome | None = None

    # Each of the next two writes before it reads, so at least one of them calls back. If both do,
    # the map ignores the second.

    def add_done_callback(self, callback: Callable[[Any], Any]) -> None:
        self._callback = callback
        if self._outcome is not None:
            self._callback = None
            callback(self)

    def settle(self, outcome: Outcome) -> None:
        self.request = b""
        self._outcome = outcome
        if (callback := self._callback) is not None:
            self._callback = None
            callback(self)

    def result(self) -> Outputs:
        if isinstance(self._outcome, Outputs):
            return self._outcome
        try:
            raise self._outcome or AssertionError("the call has not ended")
        finally:
            self._outcome = None  # Or the error and its traceback would keep each other alive.

    def cancel(self) -> None:
        """The map cancels only when it closes, and then the whole stream is cancelled."""


_Outcomes: TypeAlias = list[tuple[_Call, Outcome]]


class _Stream:
    def __init__(
        self, run_stream: Any, plan: MapPlan, settle: Callable[[_Outcomes], None], first: _Call
    ) -> None:
        self._settle = settle
        self._exchange = Exchange[_Call](plan)
        self._exchange.add(first, first.request)  # Now, since the stream may end as it begins.
        self._lock = threading.Lock()  # Guards the exchange.
        self._doorbell: SimpleQueue[None] = SimpleQueue()
        self._ended = threading.Event()
        self.rpc = run_stream(self._messages())
        threading.Thread(target=self._receive, name="carpool-map-receive", daemon=True).start()
        if plan.timeout < math.inf:
            threading.Thread(target=self._expire, name="carpool-map-expire", daemon=True).start()

    def send(self, call: _Call) -> bool:
        """False if the stream has ended."""
        with self._lock:
            if self._exchange.ended:
                return False
            self._exchange.add(call, call.request)
        if self._doorbell.empty():
            self._doorbell.put(None)
        return True

    def _messages(self) -> Iterator[bytes]:
        """gRPC asks for the next when it has sent the last, so requests gather while it is busy."""
        while not self._ended.is_set():
            with self._lock:
                message = self._exchange.next_message()
            if message:
                yield message
            else:
                self._doorbell.get()

    def _receive(self) -> None:
        try:
            for message in self.rpc:
                with self._lock:
                    outcomes = self._exchange.receive(message)
                self._settle(outcomes)
            status = self.rpc.code(), self.rpc.details(), True
        except grpc.RpcError as error:
            failure = error_of(error)
            status = failure.code, failure.message, failure.may_have_run
        except Exception as error:
            self.rpc.cancel()
            status = grpc.StatusCode.UNKNOWN, repr(error), True
        with self._lock:
            outcomes = self._exchange.end(*status)
        self._ended.set()
        self._doorbell.put(None)
        self._settle(outcomes)

    def _expire(self) -> None:
        seconds = 0.0
        while not self._ended.wait(min(seconds, threading.TIMEOUT_MAX)):
            with self._lock:
                outcomes, seconds = self._exchange.expire(), self._exchange.seconds_to_expiry()
            self._settle(outcomes)


class _Sender:
    """Opens a stream for an address's first element, and another after that has ended."""

    def __init__(self, channels: Channels, replicas: Servers, plan: MapPlan) -> None:
        self._channels = channels
        self._replicas = replicas
        self._plan = plan
        self._streams: list[_Stream | None] = [None] * replicas.count
        self._retries = Background(channels)
        self._closed = False

    def submit(self, feeds: Feeds) -> _Call:
        call = _Call(self._plan.encode(feeds), Deadline(self._plan.timeout))
        replica = self._replicas.pick()
        stream = self._streams[replica]
        if stream is None or not stream.send(call):
            run_stream = partial(self._channels.call, replica, "RunStream")
            settle = partial(self._settle, replica)
            self._streams[replica] = _Stream(run_stream, self._plan, settle, call)
            if self._closed:
                self.close()
        return call

    def close(self) -> None:
        """It takes no lock of ours, since the garbage collector may call it on any thread."""
        self._closed = True
        self._retries.close()
        for stream in self._streams:
            if stream is not None:
                stream.rpc.cancel()

    def _settle(self, replica: int, outcomes: _Outcomes) -> None:
        for call, outcome in outcomes:
            if isinstance(outcome, Unavailable) and not self._closed:
                procedure = resend(
                    self._replicas, self._plan, replica, outcome, call.request, call.deadline
                )
                self._retries.start(procedure, call.settle)
            else:
                call.settle(outcome)
        # The caller keeps the list while it waits, and an error will hold the frames of its reader.
        outcomes.clear()


class Map(ParallelMap[Outputs]):
    """The iterator that `Client.map` returns."""

    def __init__(
        self,
        channels: Channels,
        replicas: Servers,
        plan: MapPlan,
        inputs: Iterable[Feeds],
        num_parallel_calls: int,
        ordered: bool,
    ) -> None:
        self._sender = _Sender(channels, replicas, plan)
        check_many(inputs)
        super().__init__(self._sender.submit, inputs, num_parallel_calls, ordered=ordered)
        forking.busy.add(self._sender)

    def __next__(self) -> Outputs:
        if forking.forked_while_busy:
            if self._sender not in forking.busy:
                raise StopIteration
            self.close()  # Or a loop that goes on after each error would never end.
            raise forking.refusal()
        try:
            return super().__next__()
        except StopIteration:
            self.close()
            raise
        finally:
            del self  # An error's traceback must not keep a dropped map open.

    def close(self) -> None:
        if not forking.forked_while_busy:
            super().close()
            self._sender.close()
        forking.busy.discard(self._sender)
