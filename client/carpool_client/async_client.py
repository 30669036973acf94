"""The asyncio client."""

import asyncio
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any, Self

import grpc

from carpool_client import channel
from carpool_client.async_mapping import AsyncMap
from carpool_client.errors import error_for
from carpool_client.exchange import MapPlan
from carpool_client.requests import Feeds, Header, Version
from carpool_client.results import ModelInfo, ModelStatus, Outputs
from carpool_client.steps import Methods, Pause, Steps, T


class AsyncClient:
    """`Client` for asyncio, with the same methods. Make it inside the loop that will use it.

    Cancelling a task cancels its request.
    """

    def __init__(self, address: str = "localhost:8500") -> None:
        self._channel = grpc.aio.insecure_channel(address, channel.OPTIONS)
        self._stubs = channel.stubs(self._channel)
        self._methods = Methods()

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
    ) -> Outputs:
        header = Header(model, version, signature, fetches, targets, priority)
        return await self._do(self._methods.run(header, feeds, timeout))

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
    ) -> AsyncMap:
        """An unknown model is raised by `async with`, or else by the first `anext`."""
        header = Header(model, version, signature, fetches, (), priority)

        async def make_plan() -> MapPlan:
            return await self._do(self._methods.plan_map(header, timeout))

        return AsyncMap(self._stubs["RunStream"], make_plan, inputs, num_parallel_calls, ordered)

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
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _do(self, steps: Steps[T]) -> T:
        try:
            step = next(steps)
            while True:
                if isinstance(step, Pause):
                    await asyncio.sleep(step.seconds)
                    step = next(steps)
                    continue
                try:
                    reply: Any = await self._stubs[step.method](step.request, timeout=step.timeout)
                except grpc.aio.AioRpcError as error:
                    failure = error_for(error.code(), error.details())
                else:
                    step = steps.send(reply)
                    continue
                step = steps.throw(failure)
        except StopIteration as stop:
            result: T = stop.value
            return result
