"""What every inference method does between decoding a request and sending its reply.

A protocol says what its requests mean, and what its replies and errors look like. This serves them
one at a time or in bundles, so neither way is written twice.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from time import monotonic
from typing import ClassVar

from carpool_batching import CancellationToken, Result, RunMetadata, SessionError
from carpool_batching.core.layout import Buffer, Layout, TensorInfo, rows_of, with_rows
from carpool_batching.core.task import Outcome
from carpool_protos.wire import field_start
from carpool_server.protocols.common.reply_headers import noted
from carpool_server.protocols.common.templates import Decoded
from carpool_server.serving.bundles import submit_bundle
from carpool_server.serving.gateway import Gateway, Header, OnDone
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import BundleHandler, Call, Callers, Headers, ReplyPart, Teach
from carpool_server.transports.errors import as_status, for_the_caller

_LENGTH_DELIMITED = 2


class Question(ABC):
    """All of a request but its data and id, and how to answer it. Many requests may share one."""

    __slots__ = ("gateway", "header")

    http: tuple[int, Headers] | None = None
    """The status and headers of a reply, unless it is gRPC's."""

    def __init__(self, gateway: Gateway, header: Header) -> None:
        self.gateway = gateway
        self.header = header

    @abstractmethod
    def shared_reply(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        """Parts that make each caller's reply, if there are such.

        The result has the layout of one caller's outputs, and the buffers of them all.
        """

    @abstractmethod
    def reply(self, result: Result, version: ServedVersion, request_id: bytes) -> bytes:
        """For one caller."""

    @abstractmethod
    def fail(self, callers: Callers, error: SessionError, has_started: bool, more: Headers) -> None:
        """`more` is for an HTTP reply."""

    def late(self) -> tuple[float, int, bytes] | None:
        """For HTTP, if a request has only so long: the seconds, and its status and JSON after."""
        return None

    def succeeded(self, seconds: float, run: RunMetadata, count: int) -> None:  # noqa: B027
        """For a protocol that has metrics of its own."""

    @property
    def bundle_handler(self) -> BundleHandler | None:
        return self.take_bundle

    def take_bundle(
        self, callers: Callers, buffers: Sequence[Buffer], deadlines: Sequence[float] | None
    ) -> None:
        submit_bundle(self.gateway, self.header, callers, buffers, deadlines, self._answer_all)

    def _answer_all(
        self, callers: Callers, outcome: Outcome, version: ServedVersion | None, seconds: float
    ) -> None:
        more = noted(outcome, version).after(seconds) if self.http else ()
        if version is None or not isinstance(outcome, Result):
            assert isinstance(outcome, SessionError)
            self.fail(callers, outcome, version is not None, more)
            return
        count, layout = len(callers), outcome.layout
        if count > 1 and layout:
            layout = _layout_of_one(layout, count)
            outcome = Result(layout, outcome.buffers, outcome.names, outcome.metadata)
        http = self.http and (self.http[0], [*self.http[1], *more])
        try:
            parts = self.shared_reply(outcome, version)
            if parts is not None:
                callers.reply(parts, http)
                self.succeeded(seconds, outcome.metadata, count)
                return
        except Exception as error:
            self.fail(callers, for_the_caller(error), True, more)
            return
        for index, request_id in enumerate(callers.ids()):
            caller = callers.cut(1)
            buffers = [rows_of(buffer, count, index, index + 1) for buffer in outcome.buffers]
            own = Result(layout, buffers, outcome.names, outcome.metadata)
            own = own.annotated(outcome.parameters)
            try:
                caller.reply([self.reply(own, version, request_id)], http)
            except Exception as error:
                self.fail(caller, for_the_caller(error), True, more)
            else:
                self.succeeded(seconds, outcome.metadata, 1)


class GrpcQuestion(Question):
    __slots__ = ()

    id_field: ClassVar[int] = 0
    """Where a reply has its request's id."""

    @abstractmethod
    def parts(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        """Fixed bytes and whole buffers, if the reply is no more than that and its id."""

    @abstractmethod
    def built(self, result: Result, version: ServedVersion) -> Sequence[Buffer]:
        """The pieces of any other reply, without its id."""

    @abstractmethod
    def told(self, error: SessionError, has_started: bool) -> SessionError:
        """The error as this protocol gives it. It is called once for a call, or by `fail`."""

    def submit(self, call: Call, buffers: Sequence[Buffer], request_id: bytes) -> CancellationToken:
        answer = partial(self.answer, call, request_id, monotonic())
        try:
            return self.enqueue(buffers, call.deadline, answer, request_id)
        except SessionError as error:
            raise self.told(error, False) from None

    def enqueue(
        self, buffers: Sequence[Buffer], deadline: float, on_done: OnDone, request_id: bytes
    ) -> CancellationToken:
        return self.gateway.submit(self.header, buffers, deadline, on_done, request_id)

    def shared_reply(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        parts = self.parts(result, version)
        return parts and [*parts, self.id_field << 3 | _LENGTH_DELIMITED]

    def reply(self, result: Result, version: ServedVersion, request_id: bytes) -> bytes:
        return b"".join(self._pieces(result, version, request_id))

    def _pieces(self, result: Result, version: ServedVersion, request_id: bytes) -> list[Buffer]:
        if parts := self.parts(result, version):
            pieces = [part[0] if isinstance(part, tuple) else part for part in parts]
        else:
            pieces = [*self.built(result, version)]
        if request_id:
            pieces += (field_start(self.id_field, len(request_id)), request_id)
        return pieces

    def fail(self, callers: Callers, error: SessionError, has_started: bool, more: Headers) -> None:
        callers.fail(*as_status(self.told(error, has_started)))

    def answer(
        self, call: Call, request_id: bytes, began: float, outcome: Outcome, version: ServedVersion
    ) -> None:
        if not isinstance(outcome, Result):
            call.fail(self.told(outcome, True))
            return
        try:
            pieces = self._pieces(outcome, version, request_id)
        except Exception as error:
            call.fail(self.told(for_the_caller(error), True))
            return
        self.succeeded(monotonic() - began, outcome.metadata, 1)
        call.reply_with(pieces)


def answer_with(
    decode: Callable[[bytes, Teach | None], Decoded[GrpcQuestion]], call: Call, payload: bytes
) -> CancellationToken:
    """With `decode` bound, this is a `UnaryHandler`."""
    question, buffers, request_id = decode(payload, call.teach)
    return question.submit(call, buffers, request_id)


def named_outputs(result: Result) -> list[tuple[TensorInfo, Buffer]]:
    """In the caller's order."""
    outputs = {t.name: (t, buffer) for t, buffer in zip(result.layout, result.buffers, strict=True)}
    return [outputs[name] for name in result.names]


def with_buffers(starts: Sequence[tuple[bytes, int]], result: Result) -> list[ReplyPart]:
    """Each start, followed by the result's buffer at that place."""
    buffers = result.buffers
    return [part for start, index in starts for part in (start, (buffers[index],))]


def starts_of(
    layout: Layout, names: Sequence[str], start: Callable[[TensorInfo], bytes]
) -> list[tuple[bytes, int]] | None:
    """For `with_buffers`. It is `None` if any output has no start, and so is not sent raw."""
    places = {tensor.name: index for index, tensor in enumerate(layout)}
    starts = [(start(layout[places[name]]), places[name]) for name in names]
    return starts if all(each for each, _ in starts) else None


@lru_cache(maxsize=1024)
def _layout_of_one(layout: Layout, count: int) -> Layout:
    return with_rows(layout, layout[0].shape[0] // count)
