"""Sends rows through a model in order, with an outcome for each."""

from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

from carpool_batching import InvalidInput, Tensors
from carpool_client import CarpoolError, Client, NotFound, Outputs, Unavailable
from carpool_server.cli.common.connecting import ANSWER_SECONDS, Target
from carpool_server.cli.common.errors import UserError
from carpool_server.feeds.form import Row


class Outcome(NamedTuple):
    outputs: Outputs | str
    """Or why the row failed."""
    line: int | None


def send_rows(
    target: Target, rows: Iterator[Row], in_flight: int, timeout: float | None
) -> Generator[Outcome, None, None]:
    """Raises `UserError` once the server or the model is gone, as no later row could succeed."""
    # The map's thread adds each row before the map can give its outcome.
    unanswered: deque[Row] = deque()

    def request(row: Row) -> Tensors:
        unanswered.append(row)
        if isinstance(row.feeds, InvalidInput):
            raise row.feeds
        return row.feeds

    def outputs_of(answers: Iterator[Outputs]) -> Outputs | str | None:
        try:
            try:
                return next(answers, None)
            except Unavailable as error:
                # The map has retried it as often as is safe if it may have run.
                if error.may_have_run or not target.connection.retries:
                    _check_still_served(client, target)
                    return error.message
                return _try_alone(client, target, unanswered[0], timeout)
        except NotFound:
            raise
        except (CarpoolError, InvalidInput) as error:
            return error.message

    try:
        with target.connection.open(Client) as client:
            # Unlike a generator, the built-in map goes on after `request` has raised.
            requests, how = map(request, rows), {"timeout": timeout, **target.choices}
            with client.map(target.model, requests, num_parallel_calls=in_flight, **how) as answers:
                while (outputs := outputs_of(answers)) is not None:
                    yield Outcome(outputs, unanswered.popleft().line)
    except CarpoolError as error:
        raise _lost(target, error) from None


def _try_alone(client: Client, target: Target, row: Row, timeout: float | None) -> Outputs:
    """The queue may have been full of the row's own neighbours, which now wait for it."""
    assert not isinstance(row.feeds, InvalidInput)
    try:
        return client.run(target.model, row.feeds, timeout=timeout, **target.choices)
    except Unavailable:
        _check_still_served(client, target)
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
