"""Serves methods through grpcio's public API, which takes a thread for each call in progress.

Cold methods always come this way. Hot ones and streams do where the fast lane cannot be had.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

import grpc

from carpool_batching import SessionError
from carpool_server.common.text import bounded_text
from carpool_server.transports.calls import (
    FOREVER_SECONDS,
    Call,
    ColdHandler,
    Endpoints,
    Stream,
    StreamHandler,
    StreamListener,
    UnaryHandler,
)
from carpool_server.transports.errors import for_the_caller, trailers

_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}


class OrdinaryHandlers(grpc.GenericRpcHandler):
    def __init__(self, endpoints: Endpoints, after_turn: Callable[[], None]) -> None:
        self._after_turn = after_turn
        self._streams: dict[grpc.ServicerContext, _ThreadStream] = {}
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.stream_stream_rpc_method_handler
        self._methods: dict[str, grpc.RpcMethodHandler[bytes, bytes]] = {
            **{path: unary(partial(_cold, h)) for path, h in endpoints.cold.items()},
            **{path: unary(partial(self._hot, h)) for path, h in endpoints.hot.items()},
            **{path: stream(partial(self._stream, h)) for path, h in endpoints.streams.items()},
        }

    def service(
        self, handler_call_details: grpc.HandlerCallDetails
    ) -> "grpc.RpcMethodHandler[bytes, bytes] | None":
        return self._methods.get(handler_call_details.method)

    def drain_streams(self) -> None:
        for stream in self._streams.copy().values():
            stream.tell(lambda listener: listener.on_drain())

    def end_stream(self, context: grpc.ServicerContext, error: SessionError) -> None:
        if stream := self._streams.get(context):
            stream.finish(error)
        else:
            context.cancel()  # Such as reflection's. Only its own thread could give another status.

    def _hot(self, handler: UnaryHandler, payload: bytes, context: grpc.ServicerContext) -> bytes:
        call = _ThreadCall(_deadline(context))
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
        self, handler: StreamHandler, messages: Iterator[bytes], context: grpc.ServicerContext
    ) -> Iterator[bytes]:
        stream = _ThreadStream(_deadline(context), self._after_turn)
        try:
            stream.listener = handler(stream)
        except Exception as error:
            abort(context, for_the_caller(error))
        self._streams[context] = stream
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
            del self._streams[context]
            stream.close()


class _ThreadCall(Call):
    def __init__(self, deadline: float) -> None:
        self.deadline = deadline
        self.answer: SimpleQueue[bytes | SessionError] = SimpleQueue()

    def reply(self, payload: bytes) -> None:
        self.answer.put(payload)

    def fail(self, error: SessionError) -> None:
        self.answer.put(error)


class _ThreadStream(Stream):
    def __init__(self, deadline: float, after_turn: Callable[[], None]) -> None:
        self.deadline = deadline
        self.listener: StreamListener | None = None
        self.outgoing: SimpleQueue[bytes | SessionError | None] = SimpleQueue()
        self._after_turn = after_turn
        self._may_read: SimpleQueue[bool] = SimpleQueue()
        self._finished = False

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
    return time.monotonic() + remaining if remaining < FOREVER_SECONDS else math.inf


def abort(context: grpc.ServicerContext, error: SessionError) -> NoReturn:
    context.set_trailing_metadata(trailers(error))
    context.abort(_STATUS_CODES[error.code.value], bounded_text(error.message))
