"""The steps of one sequence, which all go to one replica."""

import secrets
from collections.abc import AsyncGenerator, Awaitable, Callable, Generator, Sequence
from contextlib import aclosing, suppress
from typing import Any, Self

from carpool_client.errors import CarpoolError, Unavailable
from carpool_client.methods import Methods
from carpool_client.replies import async_replies, replies
from carpool_client.requests import Feeds, Header, RequestEncoder, invalid
from carpool_client.results import ModelInfo, Outputs, read_outputs
from carpool_client.servers import Deadline, Procedure, Rpc, Servers
from carpool_protos.v1 import inference_pb2 as pb

_CLOSE_SECONDS = 2.0


class _Sequence:
    def __init__(
        self, methods: Methods, replicas: Servers, header: Header, do: Callable[[Any], Any]
    ) -> None:
        self.id = secrets.randbelow(2**63 - 1) + 1
        """A number, since that is what any model can be given."""
        self._methods = methods
        self._replicas = replicas
        self._header = header
        self._do = do
        self._replica: int | None = None
        self._info: ModelInfo | None = None
        self._has_started = self._is_closed = False
        self._streaming: Any = None

    def _step(
        self,
        method: str,
        feeds: Feeds,
        fetches: Sequence[str] | None,
        timeout: float | None,
        end: bool,
    ) -> Procedure[Any]:
        if self._is_closed or self._replicas.closed:
            raise invalid(f"sequence {self.id} has ended")
        deadline, header = Deadline(timeout), self._header._replace(fetches=fetches)
        if not self._has_started:  # It then keeps its version, whatever replaces that.
            self._info = yield from self._methods.describe_for_casting(header, deadline, retry=True)
        encoder = RequestEncoder(header, self._info)
        request = encoder.encode(feeds) + self._place(start=not self._has_started, end=end)
        if not self._has_started or self._replica is None:
            self._replica = self._replicas.pick()
        try:
            reply = yield Rpc(self._replica, method, request, deadline.left())
        except Unavailable:
            self._replicas.shun(self._replica)
            raise
        self._has_started, self._is_closed = True, end
        return reply

    def _close(self) -> Procedure[None]:
        """If the server cannot be told, the sequence expires there."""
        if self._streaming is not None:
            self._streaming.cancel()
        was_closed, self._is_closed = self._is_closed, True
        if self._replica is not None and not (was_closed or self._replicas.closed):
            request = pb.RunRequest(model=self._header.model).SerializeToString()
            with suppress(CarpoolError):
                yield Rpc(self._replica, "Step", request + self._place(close=True), _CLOSE_SECONDS)

    def _place(self, **flags: Any) -> bytes:
        """Messages merge when they are joined."""
        return pb.RunRequest(sequence=pb.SequenceStep(number=self.id, **flags)).SerializeToString()


class SequenceCall(_Sequence):
    """Make one step at a time. It starts with the first that succeeds, and none is ever retried."""

    def run(
        self,
        feeds: Feeds,
        fetches: Sequence[str] | None = None,
        timeout: float | None = None,
        *,
        end: bool = False,
    ) -> Outputs:
        """`end` tells the model that this step is the last."""
        return read_outputs(self._do(self._step("Step", feeds, fetches, timeout, end)))

    def stream(
        self,
        feeds: Feeds,
        fetches: Sequence[str] | None = None,
        timeout: float | None = None,
        *,
        end: bool = False,
    ) -> Generator[Outputs, None, None]:
        """A step of a model that yields. Read it to its end, or close it, before the next."""
        reply, self._streaming = self._do(self._step("StreamedStep", feeds, fetches, timeout, end))
        yield from replies(reply, self._streaming)

    def close(self) -> None:
        """Frees its state on the server."""
        self._do(self._close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncSequenceCall(_Sequence):
    """`SequenceCall` for asyncio."""

    _do: Callable[[Any], Awaitable[Any]]

    async def run(
        self,
        feeds: Feeds,
        fetches: Sequence[str] | None = None,
        timeout: float | None = None,
        *,
        end: bool = False,
    ) -> Outputs:
        return read_outputs(await self._do(self._step("Step", feeds, fetches, timeout, end)))

    async def stream(
        self,
        feeds: Feeds,
        fetches: Sequence[str] | None = None,
        timeout: float | None = None,
        *,
        end: bool = False,
    ) -> AsyncGenerator[Outputs, None]:
        step = self._step("StreamedStep", feeds, fetches, timeout, end)
        first, self._streaming = await self._do(step)
        async with aclosing(async_replies(first, self._streaming)) as each:
            async for reply in each:
                yield reply

    async def close(self) -> None:
        await self._do(self._close())

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
