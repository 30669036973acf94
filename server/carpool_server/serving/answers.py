"""For coroutines: the answers to a request that may be a step, or may be answered many times."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Callable, Sequence
from typing import Any

from carpool_batching import CancellationToken, Result, SessionError
from carpool_batching.core.layout import Buffer
from carpool_batching.core.replies import Opening, Replies
from carpool_batching.core.task import Outcome
from carpool_server.serving.gateway import Gateway, Header, OnDone
from carpool_server.serving.request_ids import RequestId
from carpool_server.serving.sequences import Sequences, StepRequest
from carpool_server.serving.served import ServedVersion


async def answers(
    gateway: Gateway,
    sequences: Sequences,
    header: Header,
    buffers: Sequence[Buffer],
    deadline: float,
    request_id: RequestId,
    caller_header: Callable[[str], str],
    note: OnDone,
) -> AsyncGenerator[tuple[Result, ServedVersion], None]:
    """Closing it cancels the request. `deadline` is for the first run to start.

    `note` is told of each outcome first, as by `Gateway.run`.
    """
    loop, inbox = asyncio.get_running_loop(), asyncio.Queue[Any]()
    work: CancellationToken
    closing = CancellationToken()

    def post(*message: object) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed, and nobody is waiting.
            loop.call_soon_threadsafe(inbox.put_nowait, message)

    def on_done(outcome: Outcome, version: ServedVersion | None) -> None:
        if isinstance(outcome, Opening):
            closing.on_cancel((replies := outcome.take()).close)
            post(replies, version)
        else:
            post(outcome, version)

    if header.step:
        work = step = _AwaitedStep(header, buffers, deadline, request_id)
        step.on_done = on_done
        sequences.submit(step, caller_header)
    else:
        work = gateway.submit(header, buffers, deadline, on_done, request_id)
    gateway.wake()
    try:
        first, version = await inbox.get()
    except asyncio.CancelledError:
        work.cancel()
        closing.cancel()
        raise
    try:
        outcome, is_last = (None, False) if isinstance(first, Replies) else (first, True)
        while True:
            if outcome is not None and version is not None:
                note(outcome, version)
            if isinstance(outcome, SessionError):
                raise outcome
            if outcome is not None:
                yield outcome, version
            if is_last:
                return
            first.next(post)
            outcome, is_last = await inbox.get()
            if isinstance(outcome, SessionError):
                gateway.count_late_failure(header, outcome, version, request_id)
    finally:
        closing.cancel()


class _AwaitedStep(StepRequest):
    on_done: Callable[[Outcome, ServedVersion | None], object]

    def answer(self, outcome: Outcome, version: ServedVersion | None) -> None:
        self.on_done(outcome, version)
