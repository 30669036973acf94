"""Serves methods through grpcio's public API, which takes a thread for each call in progress."""

import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import Any, NoReturn

import grpc

from carpool_batching import SessionError
from carpool_server.transports.admission import Admission
from carpool_server.transports.calls import (
    Call,
    ColdHandler,
    Endpoints,
    Stream,
    StreamHandler,
    StreamListener,
    UnaryHandler,
)
from carpool_server.transports.errors import NO_MESSAGE, as_status, for_the_caller

# A deadline further off than this is grpcio's way to say that there is none.
_FOREVER_SECONDS = 1e9
_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}


class Handlers(grpc.GenericRpcHandler):
    """grpcio would wait for ever for a unary call's message, so those are taken as streams."""

    def __init__(
        self, endpoints: Endpoints, admission: Admission, after_turn: Callable[[], None]
    ) -> None:
        self._admission = admission
        self._after_turn = after_turn
        self._streams: set[_ThreadStream] = set()
        self._unheard: dict[grpc.ServicerContext, float] = {}
        unary, stream = grpc.stream_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        hear = self._hear
        self._methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            **{path: unary(partial(hear, _cold, h)) for path, h in endpoints.cold.items()},
            **{path: unary(partial(hear, self._hot, h)) for path, h in endpoints.hot.items()},
            **{p: stream(partial(self._stream, p, h)) for p, h in endpoints.streams.items()},
        }

    def service(
        self, handler_call_details: grpc.HandlerCallDetails
    ) -> "grpc.RpcMethodHandler[bytes, bytes] | None":
        method, metadata = handler_call_details.method, handler_call_details.invocation_metadata
        if refusal := self._admission.refusal(method, _header(metadata, "authorization")):
            return grpc.stream_unary_rpc_method_handler(lambda _, context: abort(context, refusal))
        return self._methods.get(method)

    def drain_streams(self) -> None:
        for stream in self._streams.copy():
            stream.tell(lambda listener: listener.on_drain())

    def end_silent_calls(self, began_before: float) -> None:
        for context, began in self._unheard.copy().items():
            if began < began_before:
                context.cancel()  # Only the handler's own thread could give another status.

    def _hear(
        self,
        serve: Callable[[Any, bytes, grpc.ServicerContext], bytes],
        handler: object,
        messages: Iterator[bytes],
        context: grpc.ServicerContext,
    ) -> bytes:
        self._unheard[context] = time.monotonic()
        try:
            payload = next(messages, None)
        finally:
            del self._unheard[context]
        if payload is None:
            abort(context, NO_MESSAGE)
        return serve(handler, payload, context)

    def _hot(self, handler: UnaryHandler, payload: bytes, context: grpc.ServicerContext) -> bytes:
        call = _ThreadCall(context)
        try:
            work = handler(call, payload)
        except Exception as error:
            abort(context, for_the_caller(error))
        self._after_turn()
        if work is not None and not context.add_callback(work.cancel):
            work.cancel()
        answer = call.answer.get()
        if isinstance(answer, SessionError):
            abort(context, answer)
        return answer

    def _stream(
        self,
        path: str,
        handler: StreamHandler,
        messages: Iterator[bytes],
        context: grpc.ServicerContext,
    ) -> Iterator[bytes]:
        stream = _ThreadStream(context, self._after_turn)
        stream.budgets, token = self._admission.budgets, stream.header("authorization")
        if refusal := self._admission.open_stream(stream, path, token, stream.finish):
            abort(context, refusal)
        self._streams.add(stream)
        try:
            stream.listener = handler(stream)
        except Exception as error:
            stream.finish(for_the_caller(error))
        if not context.add_callback(stream.finish):
            stream.finish()
        threading.Thread(target=stream.pump, args=(messages,), daemon=True).start()
        try:
            while isinstance(outgoing := stream.outgoing.get(), bytes):
                yield outgoing
                stream.tell(lambda listener: listener.on_written())
            if outgoing is not None:
                abort(context, outgoing)
        finally:
            self._streams.discard(stream)
            self._admission.close_stream(stream)
            stream.close()


class _ThreadCall(Call):
    def __init__(self, context: grpc.ServicerContext) -> None:
        self._context = context
        self.deadline = _deadline(context)
        self.answer: SimpleQueue[bytes | SessionError] = SimpleQueue()

    def header(self, name: str) -> str:
        return _header(self._context.invocation_metadata(), name)

    def reply(self, payload: bytes) -> None:
        self.answer.put(payload)

    def fail(self, error: SessionError) -> None:
        self.answer.put(error)


class _ThreadStream(Stream):
    def __init__(self, context: grpc.ServicerContext, after_turn: Callable[[], None]) -> None:
        self._metadata = context.invocation_metadata()
        self.deadline = _deadline(context)
        self.listener: StreamListener | None = None
        self.outgoing: SimpleQueue[bytes | SessionError | None] = SimpleQueue()
        self._after_turn = after_turn
        self._may_read: SimpleQueue[bool] = SimpleQueue()
        self._finished = False

    def header(self, name: str) -> str:
        return _header(self._metadata, name)

    def read(self) -> None:
        self._may_read.put(True)

    def write(self, payload: bytes) -> None:
        self.outgoing.put(payload)

    def finish(self, error: SessionError | None = None) -> None:
        self._finished = True
        self.outgoing.put(error)

    def pump(self, messages: Iterator[bytes]) -> None:
        """Reads on a thread of its own, since the handler's thread is busy writing."""
        try:
            for payload in messages:
                if self._finished:
                    return
                self.tell(partial(_deliver, payload))
                if not self._may_read.get():
                    return
        except grpc.RpcError:
            return  # The call is over, which the handler's thread learns too.
        self.tell(lambda listener: listener.on_end())

    def tell(self, tell: Callable[[StreamListener], None]) -> None:
        try:
            if (listener := self.listener) is not None:
                tell(listener)
        except Exception as error:
            self.finish(for_the_caller(error))
        self._after_turn()

    def close(self) -> None:
        self._may_read.put(False)
        self.tell(lambda listener: listener.on_closed())
        self.listener = None


def _deliver(payload: bytes, listener: StreamListener) -> None:
    listener.on_message(payload)


def _cold(handler: ColdHandler, payload: bytes, context: grpc.ServicerContext) -> bytes:
    try:
        return handler(payload)
    except Exception as error:
        abort(context, for_the_caller(error))


def _deadline(context: grpc.ServicerContext) -> float:
    remaining = context.time_remaining()
    return time.monotonic() + remaining if remaining < _FOREVER_SECONDS else math.inf


def _header(metadata: Any, name: str) -> str:
    return next((str(value) for key, value in metadata or () if key == name), "")


def abort(context: grpc.ServicerContext, error: SessionError) -> NoReturn:
    code, message, trailers = as_status(error)
    context.set_trailing_metadata(trailers)
    context.abort(_STATUS_CODES[code], message)
