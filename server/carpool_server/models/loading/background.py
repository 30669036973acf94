"""Runs a model's code on threads that can be given up on.

They are daemons, unlike an executor's, so a model that never returns cannot keep the server from
exiting.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_background(function: Callable[[], T]) -> Future[T]:
    future: Future[T] = Future()

    def work() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, name="carpool-loading", daemon=True).start()
    return future
