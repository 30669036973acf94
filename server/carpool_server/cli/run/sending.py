"""Sends rows through a model in order, with an outcome for each."""

import math
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

from carpool_batching import InvalidInput, Tensors
from carpool_client import CarpoolError, Client, DeadlineExceeded, NotFound, Outputs, Unavailable
from carpool_server.cli.common.connecting import ANSWER_SECONDS, Target
from carpool_server.cli.common.errors import UserError
from carpool_server.cli.run.blocks import Pace, resized
from carpool_server.feeds.form import Block

# A block that fails is sent again in this many parts, and so on down to the rows at fault.
_PARTS = 16


class Outcome(NamedTuple):
    block: Block
    outputs: Outputs | str
    """Or why the block, which is then one row, failed."""


def send_rows(
    target: Target, blocks: Iterator[Block], pace: Pace, timeout: float | None
) -> Generator[Outcome, None, None]:
    """Raises `UserError` once the server or the model is gone, as no later row could succeed."""
    try:
        with target.connection.open(Client) as client:
            yield from _Sender(client, target, pace, timeout).send(resized(blocks, pace), True)
    except CarpoolError as error:
        raise _lost(target, error) from None


@dataclass
class _Sender:
    client: Client
    target: Target
    pace: Pace
    timeout: float | None

    def send(self, blocks: Iterator[Block], is_first_try: bool) -> Iterator[Outcome]:
        # The map's thread adds each block before the map can give its outcome.
        unanswered: deque[Block] = deque()

        def request(block: Block) -> Tensors:
            if is_first_try:
                self.pace.send(block.rows)
            unanswered.append(block)
            if isinstance(block.feeds, InvalidInput):
                raise block.feeds
            return block.feeds

        # Unlike a generator, the built-in map goes on after `request` has raised.
        requests, how = map(request, blocks), {"timeout": self.timeout, **self.target.choices}
        answers = self.client.map(
            self.target.model, requests, num_parallel_calls=self.pace.calls, **how
        )
        with answers, closing(self.pace) if is_first_try else nullcontext():
            while (outputs := self._next(answers, unanswered)) is not None:
                block = unanswered.popleft()
                if isinstance(outputs, str) and block.rows > 1:
                    yield from self.send(block.parts(math.ceil(block.rows / _PARTS)), False)
                else:
                    yield Outcome(block, outputs)
                if is_first_try:
                    seconds = None if isinstance(outputs, str) else outputs.metadata.compute_seconds
                    self.pace.settle(block.rows, seconds)

    def _next(self, answers: Iterator[Outputs], unanswered: deque[Block]) -> Outputs | str | None:
        try:
            try:
                return next(answers, None)
            except DeadlineExceeded:
                self.pace.slow_down(unanswered[0].rows)
                raise
            except Unavailable as error:
                self.pace.slow_down(unanswered[0].rows)
                # The map has retried it as often as is safe if it may have run.
                if error.may_have_run or not self.target.connection.retries:
                    _check_still_served(self.client, self.target)
                    return error.message
                return self._try_alone(unanswered[0])
        except NotFound:
            raise
        except (CarpoolError, InvalidInput) as error:
            return error.message

    def _try_alone(self, block: Block) -> Outputs:
        """The queue may have been full of the block's own neighbours, which now wait for it."""
        assert not isinstance(block.feeds, InvalidInput)
        target = self.target
        try:
            return self.client.run(
                target.model, block.feeds, timeout=self.timeout, **target.choices
            )
        except Unavailable:
            _check_still_served(self.client, target)
            raise


def _check_still_served(client: Client, target: Target) -> None:
    try:
        client.describe(target.model, target.version, ANSWER_SECONDS)
    except CarpoolError as error:
        raise _lost(target, error) from None


def _lost(target: Target, error: CarpoolError) -> UserError:
    if isinstance(error, NotFound):
        return UserError(
            f"version {target.number} of model {target.model!r} went away during the job, so "
            "nothing was written; run again, or have the model's [versions] keep it served "
            f"({error.message})"
        )
    return UserError(
        f"model {target.model!r} at {target.connection.address} stopped answering, so nothing was "
        f"written; run again once it is back ({error.message})"
    )
