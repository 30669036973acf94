"""What every gRPC call passes before its handler sees it, on the lane and off it."""

import threading
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NoReturn, TypeAlias

import grpc

from carpool_batching import Code, SessionError
from carpool_server.settings import ServerSettings
from carpool_server.transports.calls import Guard
from carpool_server.transports.errors import NotStarted
from carpool_server.transports.grpcio.handlers import abort

NO_MESSAGE = SessionError(Code.INVALID_ARGUMENT, "the call ended without a request message")

Metadata: TypeAlias = Iterable[tuple[str, Any]]
EndStream: TypeAlias = Callable[[SessionError], None]


class Admission:
    def __init__(
        self, settings: ServerSettings, guard: Guard | None, on_full: Callable[[], None]
    ) -> None:
        self.guard = guard
        self._on_full = on_full
        self.read_timeout_s = settings.read_timeout_s
        self._max_streams = settings.max_open_streams
        self._streams_lock = threading.Lock()
        self._streams: dict[object, tuple[str, Metadata, EndStream]] = {}

    def refusal(self, method: str, metadata: Metadata) -> SessionError | None:
        if self.guard is None:
            return None
        for key, value in metadata:
            if key == "authorization":
                return self.guard(method, value)
        return self.guard(method, "")

    def open_stream(
        self, stream: object, method: str, metadata: Metadata, end: EndStream
    ) -> SessionError | None:
        """Unless it returns a refusal, `close_stream` must follow. Any thread may call `end`."""
        with self._streams_lock:
            # Again, for a token that was revoked since the call was let in.
            if refusal := self.refusal(method, metadata):
                return refusal
            if len(self._streams) < self._max_streams:
                self._streams[stream] = method, metadata, end
                return None
        self._on_full()
        message = f"the server has {self._max_streams} streams open, which is its max_open_streams"
        return NotStarted(Code.UNAVAILABLE, message)

    def close_stream(self, stream: object) -> None:
        with self._streams_lock:
            del self._streams[stream]

    def recheck_streams(self) -> None:
        """Ends those that would not be let in now."""
        with self._streams_lock:
            streams = list(self._streams.values())
        for method, metadata, end in streams:
            if refusal := self.refusal(method, metadata):
                end(refusal)


class AdmissionInterceptor(grpc.ServerInterceptor):
    """Applies an `Admission` to all that the lane does not serve, health and reflection too."""

    def __init__(
        self, admission: Admission, end_stream: Callable[[grpc.ServicerContext, SessionError], None]
    ) -> None:
        self._admission = admission
        self._end_stream = end_stream
        self._unheard: dict[grpc.ServicerContext, float] = {}
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._end_silent_calls, name="carpool-silent-calls")
        self._thread.daemon = True

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def intercept_service(self, continuation: Callable[[Any], Any], details: Any) -> Any:
        if refusal := self._admission.refusal(details.method, details.invocation_metadata):
            return grpc.stream_unary_rpc_method_handler(partial(_refuse, refusal))
        if (handler := continuation(details)) is None:
            return None
        codecs = handler.request_deserializer, handler.response_serializer
        if handler.stream_stream:
            counted = partial(self._counted, details, handler.stream_stream)
            return grpc.stream_stream_rpc_method_handler(counted, *codecs)
        # grpcio would wait for a unary request's message for ever, holding a thread. Taken as a
        # stream, the wait is ours.
        if handler.unary_unary:
            timed = partial(self._timed, handler.unary_unary)
            return grpc.stream_unary_rpc_method_handler(timed, *codecs)
        timed = partial(self._timed, handler.unary_stream)
        vars(timed).update(vars(handler.unary_stream))  # They say that a watch holds no thread.
        return grpc.stream_stream_rpc_method_handler(timed, *codecs)

    def _counted(
        self, details: Any, behaviour: Any, messages: Any, context: grpc.ServicerContext
    ) -> Any:
        method, metadata = details.method, details.invocation_metadata
        end = partial(self._end_stream, context)
        if refusal := self._admission.open_stream(context, method, metadata, end):
            abort(context, refusal)
        try:
            yield from behaviour(messages, context)
        finally:
            self._admission.close_stream(context)

    def _timed(
        self, behaviour: Any, messages: Iterator[Any], context: grpc.ServicerContext, *more: Any
    ) -> Any:
        self._unheard[context] = time.monotonic()
        try:
            request = next(messages, None)
        finally:
            del self._unheard[context]
        if request is None:
            abort(context, NO_MESSAGE)
        return behaviour(request, context, *more)

    def _end_silent_calls(self) -> None:
        timeout = self._admission.read_timeout_s
        while not self._stopped.wait(max(timeout / 4, 0.01)):
            began_before = time.monotonic() - timeout
            for context, began in self._unheard.copy().items():
                if began < began_before:
                    context.cancel()  # Only the handler's own thread could give another status.


def _refuse(refusal: SessionError, _: object, context: grpc.ServicerContext) -> NoReturn:
    abort(context, refusal)
