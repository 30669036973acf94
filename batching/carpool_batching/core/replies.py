"""The one kind of request that is answered more than once.

Its task still completes once, with an `Opening`, so queues, swaps and trials treat it as any other.
The replies are then asked for one at a time, which is what lets a slow reader hold back its model.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from typing import TypeAlias

from carpool_batching.core.errors import Code, SessionError
from carpool_batching.core.result import Result, RunMetadata
from carpool_batching.core.task import Outcome, Task

# Gets a reply, an error, or None for an end without a reply; and whether nothing will follow.
OnReply: TypeAlias = Callable[[Outcome | None, bool], object]


class Replies(ABC):
    def __init__(self) -> None:
        self.settled: Future[None] = Future()
        """Done when a later step of the same sequence may start, and overtake none of these."""

    def settle(self) -> None:
        with suppress(InvalidStateError):
            self.settled.set_result(None)

    @abstractmethod
    def next(self, on_reply: OnReply) -> None:
        """Calls `on_reply` once, on any thread, even this one. Ask again only after that."""

    @abstractmethod
    def close(self) -> None:
        """Stops the model's work for it. Any thread may, at any time, and more than once."""


class _Watched(Replies):
    def __init__(self, replies: Replies, on_end: Callable[[Code | None], object]) -> None:
        self._replies = replies
        self._untold = [on_end]  # Whichever thread pops it tells.

    def next(self, on_reply: OnReply) -> None:
        def pass_on(outcome: Outcome | None, is_last: bool) -> None:
            if is_last:
                self._end(outcome.code if isinstance(outcome, SessionError) else None)
            on_reply(outcome, is_last)

        self._replies.next(pass_on)

    def close(self) -> None:
        self._end(Code.CANCELLED)
        self._replies.close()

    def _end(self, code: Code | None) -> None:
        try:
            on_end = self._untold.pop()
        except IndexError:
            return
        on_end(code)


class Opening(Result):
    """It has no outputs. Whoever is completed with it must `take` its replies before returning."""

    __slots__ = ("_replies", "settled")

    def __init__(self, replies: Replies, metadata: RunMetadata) -> None:
        super().__init__((), (), (), metadata)
        self._replies: Replies | None = replies
        self.settled = replies.settled

    def take(self) -> Replies:
        replies, self._replies = self._replies, None
        assert replies is not None, "the replies have one reader"
        return replies

    def watch(self, on_end: Callable[[Code | None], object]) -> None:
        """`on_end` is told once how the replies ended: `None` if they all were given."""
        self._replies = _Watched(self.take(), on_end)

    def offer_to(self, task: Task) -> None:
        """Completes the task, and closes the replies if nobody wanted them."""
        try:
            task.complete(self)
        finally:
            if self._replies is not None:
                self.take().close()
