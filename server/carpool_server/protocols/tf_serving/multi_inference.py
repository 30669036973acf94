"""`MultiInference`: the same examples through several signatures of one version."""

import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from carpool_batching import CancellationToken, Code, InvalidInput, SessionError
from carpool_batching.core.task import Outcome
from carpool_server.backends import DEFAULT_SIGNATURE
from carpool_server.protocols.common.limits import check_names
from carpool_server.protocols.tf_serving.examples import CLASSIFICATION, REGRESSION, Method
from carpool_server.serving.gateway import Header
from carpool_server.serving.served import ServedVersion

_METHODS = {method.name: method for method in (CLASSIFICATION, REGRESSION)}


class InferenceTask(NamedTuple):
    signature: str
    method: Method


def read_tasks(request: Any) -> list[InferenceTask]:
    if not request.tasks:
        raise InvalidInput("Inference request is empty: it has no tasks")
    check_names("tasks", request.tasks)
    tasks: dict[str, InferenceTask] = {}
    for task in request.tasks:
        if task.model_spec.name != request.tasks[0].model_spec.name:
            raise InvalidInput("All ModelSpecs in a MultiInferenceRequest must name the same model")
        signature = task.model_spec.signature_name
        if (key := signature or DEFAULT_SIGNATURE) in tasks:
            raise InvalidInput(f"Duplicate evaluation of signature: {key}")
        if task.method_name not in _METHODS:
            raise SessionError(
                Code.UNIMPLEMENTED,
                f"Unsupported signature method_name {task.method_name!r}; "
                f"expected {' or '.join(_METHODS)}",
            )
        tasks[key] = InferenceTask(signature, _METHODS[task.method_name])
    return list(tasks.values())


def submit_together(
    submit: Callable[..., CancellationToken],
    headers: Sequence[Header],
    on_done: Callable[[list[Outcome], ServedVersion], None],
) -> CancellationToken:
    """Either raises `SessionError`, or calls `on_done` once with every outcome, in order."""
    outcomes: dict[int, Outcome] = {}
    lock = threading.Lock()

    def note(index: int, outcome: Outcome, version: ServedVersion) -> None:
        with lock:
            outcomes[index] = outcome
            is_last = len(outcomes) == len(headers)
        if is_last:
            on_done([outcomes[i] for i in range(len(headers))], version)

    everything = CancellationToken()
    try:
        for index, header in enumerate(headers):
            everything.on_cancel(submit(header, on_done=partial(note, index)).cancel)
    except SessionError:
        everything.cancel()
        raise
    return everything
