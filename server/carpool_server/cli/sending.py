"""Sends rows through a model in order, with an outcome for each."""

import time
from collections import deque
from collections.abc import Generator, Iterator
from typing import NamedTuple

from carpool_batching import InvalidInput, Tensors
from carpool_client import CarpoolError, Client, NotFound, Outputs, Unavailable
from carpool_server.cli.connecting import Target
from carpool_server.cli.errors import UserError
from carpool_server.cli.files.form import Row

PATIENCE_SECONDS = 10.0
"""How long a server that has gone away, as for a restart, has to come back."""
_RETRY_PAUSES = (0.01, 0.1, 0.5, 2.0)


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
            except Unavailable:
                return _retry(client, target, unanswered[0], timeout)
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


def _retry(client: Client, target: Target, row: Row, timeout: float | None) -> Outputs:
    """A full queue is no fault of the row, and neither is a restart."""
    assert not isinstance(row.feeds, InvalidInput)
    pauses = iter(_RETRY_PAUSES)
    while True:
        try:
            client.wait_until_ready(target.model, target.version, PATIENCE_SECONDS)
        except CarpoolError as error:
            raise _lost(target, error) from None
        try:
            return client.run(target.model, row.feeds, timeout=timeout, **target.choices)
        except Unavailable:
            if (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)


def _lost(target: Target, error: CarpoolError) -> UserError:
    return UserError(
        f"model {target.model!r} at {target.connection.address} stopped answering, so nothing was "
        f"written; run again once it is back ({error.message})"
    )
