"""Refuses the calls that would hang in a forked process.

gRPC survives a fork only while it is idle. Otherwise the child has its locks and queues without
the threads that work them, for old channels and new ones alike.
"""

import os
from weakref import WeakSet

import grpc

from carpool_client.errors import CarpoolError

busy: set[object] = set()
"""A token for each blocking call and each map under way. Any thread may add or discard one."""
async_clients: WeakSet[object] = WeakSet()
"""gRPC has one thread for them all, until the last has been freed."""
forked_while_busy = forked_with_asyncio = False


def refusal() -> CarpoolError:
    return CarpoolError(
        grpc.StatusCode.FAILED_PRECONDITION,
        "this process was forked while a client was in use, which gRPC does not survive; start "
        'processes with multiprocessing.get_context("spawn") or fork before using a client, and '
        "make a new client in each process",
        may_have_run=False,
    )


def _after_fork() -> None:
    global forked_while_busy, forked_with_asyncio
    forked_while_busy |= bool(busy)
    forked_with_asyncio |= forked_while_busy or bool(async_clients)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
