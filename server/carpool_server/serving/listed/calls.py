"""The calls that one worker makes to other models. Each joins its model's queue and batches."""

import math
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from time import monotonic
from typing import Any

import numpy as np

from carpool_batching import (
    CancellationToken,
    Code,
    Result,
    RunOptions,
    SessionClosed,
    SessionError,
    Tensors,
)
from carpool_batching.core.dtypes import as_strings
from carpool_batching.core.errors import as_outcome
from carpool_batching.core.replies import Opening, Replies
from carpool_batching.core.task import Outcome
from carpool_server.backends.python.triton import messages
from carpool_server.serving.gateway import Header
from carpool_server.serving.joining import JoiningSession
from carpool_server.serving.meters import PYTHON_API
from carpool_server.serving.registry import Registry, Unopened
from carpool_server.serving.sequences import checked_step
from carpool_server.serving.served import ServedVersion

_lock = threading.Lock()  # Guards the next, and the calls of each.
_workers: "weakref.WeakSet[Calls]" = weakref.WeakSet()


class _Call(CancellationToken):
    def __init__(self, number: int, request: Mapping[str, Any], feeds: Tensors) -> None:
        super().__init__()
        self.number, self.request, self.feeds = number, request, feeds
        self.model: str = request["model"]
        self.replies: Replies | None = None
        self.started = monotonic()
        self.is_counted = False
        """Whether it goes through the gateway, which counts it."""

    def ids(self) -> Sequence[str]:
        return messages.Entry(*self.request["entry"]).ids


class Calls:
    """`send` takes a message for the worker, and never blocks."""

    def __init__(self, model: str, registry: Registry, send: Callable[[bytes], object]) -> None:
        self._model = model
        self._registry = registry
        self._send = send
        self._open: dict[int, _Call] = {}
        with _lock:
            _workers.add(self)

    def start(self, number: int, request: Mapping[str, Any], feeds: Tensors) -> None:
        call = _Call(number, request, feeds)
        with _lock:
            self._open[number] = call
            is_stuck = request["entry"] and self._waits_for_itself(call.model, {self})
        if is_stuck:
            message = f"every instance of model {call.model!r} is waiting for this call's own model"
            self._answer(call, SessionError(Code.UNAVAILABLE, message), True)
        else:
            self._submit(call, None)

    def measure(self, number: int, action: str, name: str, given: Sequence[Any]) -> None:
        try:
            value = self._registry.model_metrics.do(self, action, name, given)
        except SessionError as error:
            self._tell(number, error, True)
        else:
            self._tell(number, {"value": np.asarray(value)}, True)

    def ask(self, number: int) -> None:
        if (call := self._open.get(number)) and call.replies:
            call.replies.next(partial(self._answer, call))

    def drop(self, number: int) -> None:
        with _lock:
            call = self._open.pop(number, None)
        if call:
            call.cancel()

    def close(self) -> None:
        with _lock:
            _workers.discard(self)
        self._registry.model_metrics.release(self)
        for number in list(self._open):
            self.drop(number)

    def _waits_for_itself(self, model: str, waiting: set["Calls"]) -> bool:
        workers = [w for w in _workers if (w._model, w._registry) == (model, self._registry)]
        return bool(workers) and all(
            worker in waiting
            or any(
                self._waits_for_itself(call.model, waiting | {worker})
                for call in worker._open.values()
            )
            for worker in workers
        )

    def _submit(self, call: _Call, closed: ServedVersion | None) -> None:
        """It goes past the gateway, so that a request that was accepted ends while that drains."""
        registry, request = self._registry, call.request
        number = None if request["version"] < 0 else request["version"]
        try:
            if request["entry"] is None:
                registry.resolve_ready(call.model, number)
                self._answer(call, None, True)
                return
            entry = messages.Entry(*request["entry"])
            step = checked_step(entry.sequence_id, bool(entry.flags & 1), bool(entry.flags & 2))
            if (version := registry.resolve(call.model, number)) is closed:
                raise SessionClosed(f"model {call.model!r} is being unloaded")
            session = version.signature().session
            if version.signature().has_sequences:
                session = JoiningSession(
                    registry, version, Header(PYTHON_API, call.model, (), number)
                )
                call.is_counted = True
            elif tryout := registry.tryout(version, number, ""):
                session = tryout.session(version, "", registry.is_stateful)
        except Unopened as error:
            threading.Thread(
                target=self._open_first, args=(call, error.version), daemon=True
            ).start()
            return
        except SessionError as error:
            self._answer(call, as_outcome(error), True)
            return
        deadline = call.started + (entry.timeout_microseconds / 1e6 or math.inf)
        options = RunOptions(
            step=step,
            deadline=deadline,
            cancellation=call,
            streamed=request["streamed"],
            caller_parameters=entry.parameters,
        )
        done = partial(self._done, call, version)
        session.submit(call.feeds, entry.fetches, (), options, on_done=done)

    def _open_first(self, call: _Call, unopened: ServedVersion) -> None:
        try:
            self._registry.open(call.model)
        except SessionError as error:
            self._answer(call, as_outcome(error), True)
        else:
            self._submit(call, unopened)

    def _done(self, call: _Call, version: ServedVersion, outcome: Outcome) -> None:
        if isinstance(outcome, SessionClosed):
            self._submit(call, version)
            return
        if not call.is_counted:
            version.count_call(PYTHON_API, "", outcome, monotonic() - call.started)
        if isinstance(outcome, Opening):
            call.replies = outcome.take()
            call.on_cancel(call.replies.close)
            self.ask(call.number)
        else:
            self._answer(call, outcome, True)

    def _answer(self, call: _Call, outcome: Outcome | None, is_last: bool) -> None:
        if is_last:
            with _lock:
                self._open.pop(call.number, None)
        if not isinstance(outcome, Result):
            self._tell(call.number, outcome, is_last)
            return
        outputs = {
            name: as_strings(name, x, "bytes") if x.dtype.hasobject else x
            for name, x in outcome.items()
        }
        self._tell(call.number, messages.annotated(outputs, outcome.parameters), is_last)

    def _tell(self, number: int, answer: messages.Answer, is_last: bool) -> None:
        head = "answer", number, is_last, messages.remark_on(answer)
        self._send(messages.aside(head, messages.tensors_of(answer)))
