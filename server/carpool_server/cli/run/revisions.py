"""Notices a model that is replaced under the same version number while a job runs."""

import contextlib
from dataclasses import replace

from carpool_client import CarpoolError, Client
from carpool_server.cli.common.connecting import ANSWER_SECONDS, Target


def revisions(target: Target) -> dict[int, int]:
    """The revision of the target's version on each server that answers, by the server's id."""
    found = {}
    for address in target.connection.address.split(","):
        connection = replace(target.connection, address=address, retries=0)
        with connection.open(Client) as client, contextlib.suppress(CarpoolError):
            info = client.describe(target.model, target.version, ANSWER_SECONDS)
            found[info.server_id] = info.revision
    return found


def any_changed(before: dict[int, int], after: dict[int, int]) -> bool:
    return any(before[server] != after[server] for server in before.keys() & after.keys())
