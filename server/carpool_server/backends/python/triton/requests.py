"""The requests of `triton_python_backend_utils`: those that a model gets, and makes."""

import asyncio
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

from carpool_batching import SessionError
from carpool_server.backends.python.triton.link import Link
from carpool_server.backends.python.triton.messages import Answer, Entry, parameters_of
from carpool_server.backends.python.triton.values import (
    InferenceResponse,
    Tensor,
    TritonError,
    TritonModelException,
    arrays_of,
    as_json,
    unsupported,
)

FINAL = 1

_DROPPED = (
    "the model dropped its response sender before TRITONSERVER_RESPONSE_COMPLETE_FINAL, as when "
    "one of its threads raises"
)


class PreferredMemory:
    """Every tensor is in the CPU's memory, which a preference allows."""

    def __init__(self, preferred_memory_type: int = 0, preferred_device_id: int = 0) -> None:
        pass


class InferenceRequest:
    _sender: "ResponseSender | None" = None
    _make_sender: "Callable[[int], ResponseSender] | None" = None
    _number = -1

    def __init__(
        self,
        request_id: str = "",
        correlation_id: int | str = 0,
        inputs: Sequence[Tensor] = (),
        requested_output_names: Sequence[str] = (),
        model_name: str = "",
        model_version: int = -1,
        flags: int = 0,
        timeout: int = 0,
        preferred_memory: PreferredMemory | None = None,
        trace: object = None,
        parameters: dict[str, Any] | None = None,
    ) -> None:
        text = as_json(parameters) if parameters else ""
        fetches = list(requested_output_names)
        self._entry = Entry(-1, [request_id], None, fetches, text, timeout, correlation_id, flags)
        self._id, self._inputs = request_id, list(inputs)
        self._callee = {"model": model_name, "version": model_version}

    def inputs(self) -> list[Tensor]:
        return self._inputs

    def request_id(self) -> str:
        return self._id

    def correlation_id(self) -> int | str:
        return self._entry.sequence_id

    def flags(self) -> int:
        return self._entry.flags

    def set_flags(self, flags: int) -> None:
        self._entry = self._entry._replace(flags=flags)

    def timeout(self) -> int:
        return self._entry.timeout_microseconds

    def parameters(self) -> str:
        return self._entry.parameters or "{}"

    def requested_output_names(self) -> set[str]:
        return set(self._entry.fetches)

    def trace(self) -> "_Trace":
        return _Trace()

    def is_cancelled(self) -> bool:
        return self._number in Link.current.cancelled

    def set_release_flags(self, flags: int) -> None:
        if flags != 1:
            raise unsupported("Rescheduling by InferenceRequest.set_release_flags")

    def get_response_sender(self) -> "ResponseSender":
        if self._sender is None:
            if self._make_sender is None:
                raise TritonModelException("only a request that was received can be responded to")
            self._sender = self._make_sender(self._number)
        return self._sender

    def exec(self, decoupled: bool = False) -> InferenceResponse | Iterator[InferenceResponse]:
        return _responses(self._call(decoupled), decoupled)

    def async_exec(self, decoupled: bool = False) -> "asyncio.Future[Any]":
        """It starts now, so that several made in a row can share a batch."""
        answers, done = self._call(decoupled), Future[Any]()
        done.set_running_or_notify_cancel()
        threading.Thread(
            target=lambda: done.set_result(_responses(answers, decoupled)), daemon=True
        ).start()
        return asyncio.wrap_future(done)

    def _call(self, decoupled: bool) -> Iterator[tuple[Answer, bool]]:
        request = {**self._callee, "entry": self._entry, "streamed": decoupled}
        return Link.current.call(request, arrays_of(self._inputs))


class _Trace:
    def get_context(self, mode: str = "opentelemetry") -> None:
        """As in a Triton that is not tracing."""


def received(
    entry: Entry,
    number: int,
    request_id: str,
    inputs: list[Tensor],
    make_sender: Callable[[int], "ResponseSender"],
) -> InferenceRequest:
    request = object.__new__(InferenceRequest)
    request._entry, request._number, request._id = entry, number, request_id
    request._inputs, request._make_sender = inputs, make_sender
    return request


class ResponseSender:
    """`deliver` gets each response or None, and whether it is the last."""

    def __init__(
        self, number: int, deliver: Callable[[InferenceResponse | None, bool], object]
    ) -> None:
        self._number, self._deliver = number, deliver
        self.is_closed = False

    def send(self, response: InferenceResponse | None = None, flags: int = 0) -> None:
        if self.is_closed:
            raise TritonModelException("Unable to send response. Response sender has been closed.")
        if flags not in (0, FINAL):
            raise TritonModelException(f"Unable to send response. Unsupported flag {flags}.")
        if response is None and not flags:
            raise TritonModelException(
                "a response is needed, unless the flags say that it is final"
            )
        self._deliver(response, bool(flags))
        self.is_closed = bool(flags)

    def is_cancelled(self) -> bool:
        return self._number in Link.current.cancelled

    def __del__(self) -> None:
        """Whatever stopped the model may have been swallowed, so this is never a clean end."""
        if not self.is_closed:  # On a thread, since the collector may get here amid another send.
            last = InferenceResponse(error=TritonError(_DROPPED))
            threading.Thread(target=self._deliver, args=(last, True), daemon=True).start()


def _responses(
    answers: Iterator[tuple[Answer, bool]], decoupled: bool
) -> InferenceResponse | Iterator[InferenceResponse]:
    responses = (_response(answer) for answer, _ in answers)
    return responses if decoupled else next(responses)


def _response(answer: Answer) -> InferenceResponse:
    if isinstance(answer, SessionError):
        return InferenceResponse(error=TritonError(answer.message))
    response = InferenceResponse([Tensor(name, array) for name, array in (answer or {}).items()])
    response._parameters = parameters_of(answer)
    return response
