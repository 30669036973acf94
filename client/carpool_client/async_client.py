"""The asyncio client."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from typing import Any, Self

import grpc

from carpool_client import forking
from carpool_client.async_mapping import AsyncMap, Sender
from carpool_client.channel import Channels, Metadata, Tls
from carpool_client.errors import error_of
from carpool_client.exchange import MapPlan
from carpool_client.methods import Methods
from carpool_client.replies import async_replies
from carpool_client.requests import Feeds, Header, Version
from carpool_client.results import ModelInfo, ModelStatus, Outputs
from carpool_client.sequences import AsyncSequenceCall
from carpool_client.servers import DEFAULT_RETRIES, Pause, Procedure, Servers, T


class AsyncClient:
    """`Client` for asyncio, with the same methods. Make it inside the loop that will use it.

    Cancelling a task cancels its request.
    """

    def __init__(
        self,
        address: str | Sequence[str] = "localhost:8500",
        *,
        tls: Tls | None = None,
        token: str | None = None,
        retries: int = DEFAULT_RETRIES,
    ) -> None:
        if forking.forked_with_asyncio:
            raise forking.refusal()
        self._channels = Channels(grpc.aio, address, tls, token)
        forking.async_clients.add(self._channels)
        self._replicas = Servers(len(self._channels.all), retries)
        self._methods = Methods(self._replicas)

    async def run(
        self,
        model: str,
        feeds: Feeds,
        fetches: Sequence[str] | None = None,
        targets: Sequence[str] = (),
        signature: str | None = None,
        version: Version = None,
        timeout: float | None = None,
        *,
        priority: int = 0,
        request_id: str | None = None,
        metadata: Metadata | None = None,
    ) -> Outputs:
        header = Header(model, version, signature, fetches, targets, priority, request_id)
        channels = self._channels.with_metadata(metadata)
        return await self._do(self._methods.run(header, feeds, timeout), channels)

    def map(
        self,
        model: str,
        inputs: Iterable[Feeds] | AsyncIterable[Feeds],
        fetches: Sequence[str] | None = None,
        *,
        num_parallel_calls: int = 32,
        ordered: bool = True,
        signature: str | None = None,
        version: Version = None,
        timeout: float | None = None,
        priority: int = 0,
        metadata: Metadata | None = None,
    ) -> AsyncMap:
        """An unknown model is raised by `async with`, or else by the first `anext`."""
        header = Header(model, version, signature, fetches, (), priority)
        channels = self._channels.with_metadata(metadata)

        async def make_plan() -> MapPlan:
            return await self._do(self._methods.plan_map(header, timeout), channels)

        sender = Sender(channels, self._replicas, make_plan, partial(self._do, channels=channels))
        return AsyncMap(sender, inputs, num_parallel_calls, ordered)

    async def stream(
        self,
        model: str,
        feeds: Feeds,
        fetches: Sequence[str] | None = None,
        *,
        signature: str | None = None,
        version: Version = None,
        timeout: float | None = None,
        priority: int = 0,
        request_id: str | None = None,
        metadata: Metadata | None = None,
    ) -> AsyncGenerator[Outputs, None]:
        header = Header(model, version, signature, fetches, (), priority, request_id)
        channels = self._channels.with_metadata(metadata)
        opened = await self._do(self._methods.call("Stream", header, feeds, timeout), channels)
        async with aclosing(async_replies(*opened)) as replies:
            async for reply in replies:
                yield reply

    def sequence(
        self,
        model: str,
        *,
        signature: str | None = None,
        version: Version = None,
        priority: int = 0,
        metadata: Metadata | None = None,
    ) -> AsyncSequenceCall:
        header = Header(model, version, signature, None, (), priority)
        do = partial(self._do, channels=self._channels.with_metadata(metadata))
        return AsyncSequenceCall(self._methods, self._replicas, header, do)

    async def describe(
        self, model: str, version: Version = None, timeout: float | None = None
    ) -> ModelInfo:
        return await self._do(self._methods.describe(model, version, timeout))

    async def list_models(self, timeout: float | None = None) -> dict[str, ModelStatus]:
        return await self._do(self._methods.list_models(timeout))

    async def wait_until_ready(
        self, model: str | None = None, version: Version = None, timeout: float | None = 60.0
    ) -> None:
        await self._do(self._methods.wait_until_ready(model, version, timeout))

    async def close(self) -> None:
        self._replicas.closed = True
        if forking.forked_with_asyncio:
            return
        for channel in (*self._channels.all, *self._channels.sticky):
            await channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _do(self, procedure: Procedure[T], channels: Channels | None = None) -> T:
        if forking.forked_with_asyncio:
            raise forking.refusal()
        try:
            action = next(procedure)
            while True:
                if isinstance(action, Pause):
                    await asyncio.sleep(action.seconds)
                    action = next(procedure)
                    continue
                try:
                    reply: Any = await (channels or self._channels).call(*action)
                except grpc.aio.AioRpcError as error:
                    failure = error_of(error)
                else:
                    action = procedure.send(reply)
                    continue
                action = procedure.throw(failure)
        except StopIteration as stop:
            result: T = stop.value
            return result
