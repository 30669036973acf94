"""`AsyncClient.map`: a parallel map whose calls share one `RunStream`.

The event loop's thread owns all state. No task knows the iterator, so dropping it ends the stream.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterable, AsyncIterator, Awaitable, Callable, Iterable
from typing import Any, TypeAlias

import grpc

from carpool_batching import AsyncParallelMap
from carpool_client.exchange import Exchange, MapPlan, Outcome
from carpool_client.requests import Feeds, check_many
from carpool_client.results import Outputs

_Call: TypeAlias = asyncio.Future[Outputs]


class _Stream:
    def __init__(self, run_stream: Any, plan: MapPlan) -> None:
        self.exchange = Exchange[_Call](plan)
        self._has_news = asyncio.Event()
        self._timer: asyncio.TimerHandle | None = None
        self.rpc = run_stream(self._messages())
        self.receiver = asyncio.create_task(self._receive(), name="carpool-map-receive")
        if plan.timeout < math.inf:
            self._expire()

    def send(self, request: bytes) -> _Call:
        call: _Call = self.receiver.get_loop().create_future()
        self.exchange.add(call, request)
        self._has_news.set()
        return call

    async def _messages(self) -> AsyncIterator[bytes]:
        while not self.exchange.ended:
            if message := self.exchange.next_message():
                yield message
            else:
                self._has_news.clear()
                await self._has_news.wait()

    async def _receive(self) -> None:
        # gRPC tells of a closed channel by raising `CancelledError`.
        status: tuple[grpc.StatusCode, str | None] = (
            grpc.StatusCode.CANCELLED,
            "the call was closed",
        )
        try:
            async for message in self.rpc:
                _settle(self.exchange.receive(message))
            status = await self.rpc.code(), await self.rpc.details()
        except grpc.aio.AioRpcError as error:
            status = error.code(), error.details()
        except Exception as error:
            status = grpc.StatusCode.UNKNOWN, repr(error)
        finally:
            self.rpc.cancel()
            _settle(self.exchange.end(*status))
            self._has_news.set()
            if self._timer is not None:
                self._timer.cancel()

    def _expire(self) -> None:
        _settle(self.exchange.expire())
        loop = self.receiver.get_loop()
        self._timer = loop.call_later(self.exchange.seconds_to_expiry(), self._expire)


class _Sender:
    """Opens a stream for the first element, and another for the first after one has ended."""

    _plan: MapPlan

    def __init__(self, run_stream: Any, make_plan: Callable[[], Awaitable[MapPlan]]) -> None:
        self._run_stream = run_stream
        self._make_plan = make_plan
        self.stream: _Stream | None = None

    async def prepare(self) -> None:
        self._plan = await self._make_plan()

    def encode(self, feeds: Feeds) -> bytes:
        return self._plan.encode(feeds)

    def submit(self, feeds: Feeds) -> _Call:
        return self.send(self.encode(feeds))

    def send(self, request: bytes) -> _Call:
        if self.stream is None or self.stream.exchange.ended:
            self.stream = _Stream(self._run_stream, self._plan)
        return self.stream.send(request)


class AsyncMap(AsyncParallelMap[Outputs]):
    """The iterator that `AsyncClient.map` returns."""

    def __init__(
        self,
        run_stream: Any,
        make_plan: Callable[[], Awaitable[MapPlan]],
        inputs: Iterable[Feeds] | AsyncIterable[Feeds],
        num_parallel_calls: int,
        ordered: bool,
    ) -> None:
        self._sender = sender = _Sender(run_stream, make_plan)
        check_many(inputs)
        start: Callable[[Any], _Call] = sender.submit
        elements: Iterable[Any] | AsyncIterable[Any] = inputs
        if not isinstance(inputs, AsyncIterable):
            # A thread reads it ahead, and the input may reuse an array. So that thread encodes.
            start, elements = sender.send, map(sender.encode, inputs)
        super().__init__(start, elements, num_parallel_calls, ordered=ordered, init=sender.prepare)

    async def __anext__(self) -> Outputs:
        try:
            return await super().__anext__()
        except StopAsyncIteration:
            await self.aclose()
            raise
        finally:
            del self  # An error's traceback must not keep a dropped map open.

    async def aclose(self) -> None:
        await super().aclose()
        if stream := self._sender.stream:
            stream.rpc.cancel()
            await asyncio.wait([stream.receiver])

    def __del__(self) -> None:
        super().__del__()
        if stream := self._sender.stream:
            with contextlib.suppress(RuntimeError):  # The loop is closed, and the stream with it.
                stream.receiver.get_loop().call_soon_threadsafe(stream.rpc.cancel)


def _settle(outcomes: Iterable[tuple[_Call, Outcome]]) -> None:
    for call, outcome in outcomes:
        if call.cancelled():
            continue
        if isinstance(outcome, Outputs):
            call.set_result(outcome)
        else:
            call.set_exception(outcome)
