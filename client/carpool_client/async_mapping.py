"""`AsyncClient.map`: a parallel map whose calls share one `RunStream` for each address.

The event loop's thread owns all state. No task knows the iterator, so dropping it ends the stream.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import grpc

from carpool_batching import AsyncParallelMap
from carpool_client import forking
from carpool_client.channel import Channels
from carpool_client.errors import CarpoolError, Unavailable, error_for, error_of
from carpool_client.exchange import Exchange, MapPlan, Outcome, resend
from carpool_client.requests import Feeds, check_many
from carpool_client.results import Outputs
from carpool_client.servers import Deadline, Procedure, Servers


class _Call(NamedTuple):
    future: asyncio.Future[Outputs]
    request: bytes
    deadline: Deadline


_Outcomes: TypeAlias = list[tuple[_Call, Outcome]]


class _Stream:
    def __init__(self, run_stream: Any, plan: MapPlan, settle: Callable[[_Outcomes], None]) -> None:
        self._settle = settle
        self.exchange = Exchange[_Call](plan)
        self._has_news = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self.rpc = run_stream(self._messages())
        self.receiver = asyncio.create_task(self._receive(), name="carpool-map-receive")
        if plan.timeout < math.inf:
            self._expire()

    def send(self, call: _Call) -> None:
        self.exchange.add(call, call.request)
        self._has_news.set()

    async def _messages(self) -> AsyncIterator[bytes]:
        while not self.exchange.ended:
            if message := self.exchange.next_message():
                yield message
            else:
                self._has_news.clear()
                await self._has_news.wait()

    async def _receive(self) -> None:
        # gRPC tells of a closed channel by raising `CancelledError`.
        status = grpc.StatusCode.CANCELLED, "the call was closed", True
        try:
            async for message in self.rpc:
                self._settle(self.exchange.receive(message))
            status = await self.rpc.code(), await self.rpc.details(), True
        except grpc.aio.AioRpcError as error:
            failure = error_of(error)
            status = failure.code, failure.message, failure.may_have_run
        except Exception as error:
            status = grpc.StatusCode.UNKNOWN, repr(error), True
        finally:
            self.rpc.cancel()
            self._settle(self.exchange.end(*status))
            self._has_news.set()
            if self._timer is not None:
                self._timer.cancel()

    def _expire(self) -> None:
        self._settle(self.exchange.expire())
        loop = self.receiver.get_loop()
        self._timer = loop.call_later(self.exchange.seconds_to_expiry(), self._expire)


class Sender:
    """Opens a stream for an address's first element, and another after that has ended."""

    _plan: MapPlan

    def __init__(
        self,
        channels: Channels,
        replicas: Servers,
        make_plan: Callable[[], Awaitable[MapPlan]],
        do: Callable[[Procedure[Outputs]], Coroutine[Any, Any, Outputs]],
    ) -> None:
        self._channels = channels
        self._replicas = replicas
        self._make_plan = make_plan
        self._do = do
        self._streams: dict[int, _Stream] = {}
        self._retries: set[asyncio.Task[None]] = set()
        self._cancelled = False
        self.loop: asyncio.AbstractEventLoop | None = None

    async def prepare(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._plan = await self._make_plan()

    def encode(self, feeds: Feeds) -> bytes:
        return self._plan.encode(feeds)

    def submit(self, feeds: Feeds) -> asyncio.Future[Outputs]:
        return self.send(self.encode(feeds))

    def send(self, request: bytes) -> asyncio.Future[Outputs]:
        replica = self._replicas.pick()
        stream = self._streams.get(replica)
        if stream is None or stream.exchange.ended:
            run_stream = partial(self._channels.call, replica, "RunStream")
            settle = partial(self._settle, replica)
            stream = self._streams[replica] = _Stream(run_stream, self._plan, settle)
        call = _Call(asyncio.Future(loop=self.loop), request, Deadline(self._plan.timeout))
        stream.send(call)
        return call.future

    def cancel(self) -> list[asyncio.Task[None]]:
        """Returns the tasks that are ending."""
        self._cancelled = True
        for stream in self._streams.values():
            stream.rpc.cancel()
        for task in self._retries:
            task.cancel()
        return [*self._retries, *(stream.receiver for stream in self._streams.values())]

    def _settle(self, replica: int, outcomes: _Outcomes) -> None:
        for call, outcome in outcomes:
            if isinstance(outcome, Unavailable) and not self._cancelled:
                procedure = resend(
                    self._replicas, self._plan, replica, outcome, call.request, call.deadline
                )
                task = asyncio.create_task(self._retry(call, procedure), name="carpool-map-retry")
                self._retries.add(task)
                task.add_done_callback(self._retries.discard)
            else:
                _resolve(call, outcome)

    async def _retry(self, call: _Call, procedure: Procedure[Outputs]) -> None:
        # gRPC tells of a closed channel by raising `CancelledError`.
        outcome: Outcome = error_for(grpc.StatusCode.CANCELLED, None)
        try:
            outcome = await self._do(procedure)
        except CarpoolError as error:
            outcome = error.with_traceback(None)
        finally:
            _resolve(call, outcome)


class AsyncMap(AsyncParallelMap[Outputs]):
    """The iterator that `AsyncClient.map` returns."""

    _has_refused = False

    def __init__(
        self,
        sender: Sender,
        inputs: Iterable[Feeds] | AsyncIterable[Feeds],
        num_parallel_calls: int,
        ordered: bool,
    ) -> None:
        self._sender = sender
        check_many(inputs)
        start: Callable[[Any], asyncio.Future[Outputs]] = sender.submit
        elements: Iterable[Any] | AsyncIterable[Any] = inputs
        if not isinstance(inputs, AsyncIterable):
            # A thread reads it ahead, and the input may reuse an array. So that thread encodes.
            start, elements = sender.send, map(sender.encode, inputs)
        super().__init__(start, elements, num_parallel_calls, ordered=ordered, init=sender.prepare)

    async def __anext__(self) -> Outputs:
        if forking.forked_with_asyncio:
            if self._has_refused:  # Or a loop that goes on after each error would never end.
                raise StopAsyncIteration
            self._has_refused = True
            raise forking.refusal()
        try:
            return await super().__anext__()
        except StopAsyncIteration:
            await self.aclose()
            raise
        finally:
            del self  # An error's traceback must not keep a dropped map open.

    async def aclose(self) -> None:
        if forking.forked_with_asyncio:
            return
        await super().aclose()
        if tasks := self._sender.cancel():
            await asyncio.wait(tasks)

    def __del__(self) -> None:
        if forking.forked_with_asyncio:
            return
        super().__del__()
        if loop := self._sender.loop:
            with contextlib.suppress(RuntimeError):  # The loop is closed, and the streams with it.
                loop.call_soon_threadsafe(self._sender.cancel)


def _resolve(call: _Call, outcome: Outcome) -> None:
    if call.future.cancelled():
        return
    if isinstance(outcome, Outputs):
        call.future.set_result(outcome)
    else:
        call.future.set_exception(outcome)
