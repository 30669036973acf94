"""The names that callers give their requests. They are carried as they came until one is shown."""

from collections.abc import Sequence
from typing import TypeAlias

from carpool_batching.core.task import CallbackTask, Task
from carpool_batching.graph.traversal import caller_of
from carpool_server.common.text import bounded_text

RequestId: TypeAlias = bytes | str

HTTP_HEADER = "x-request-id"
_MAX_SHOWN_BYTES = 128


def shown_id(request_id: RequestId) -> str:
    """Valid Unicode of bounded length. It is still a caller's text, to be escaped where it goes."""
    return bounded_text(request_id, _MAX_SHOWN_BYTES)


def ids_behind(task: Task) -> Sequence[RequestId]:
    """A step, a stream, a trial and a node each queue a task of their own for the caller's."""
    behind: object = task
    while True:
        if isinstance(behind, CallbackTask):
            behind = behind.token
        elif isinstance(behind, Task) and (run := caller_of(behind)):
            behind = run.request
        else:
            return behind.ids() if hasattr(behind, "ids") else [""] * task.count
