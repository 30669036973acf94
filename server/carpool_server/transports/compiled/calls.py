"""The crate's callers and streams, as protocols know them."""

from collections.abc import Callable, Sequence

from carpool_batching import SessionError
from carpool_batching.core.layout import Buffer
from carpool_server.transports.calls import Call, Stream, StreamListener, Teach
from carpool_server.transports.compiled import _front
from carpool_server.transports.errors import as_status, for_the_caller


class CompiledCall(Call):
    """It is in `waiting` from when its handler has returned until it is answered."""

    __slots__ = ("_waiting", "answered", "callers", "deadline", "teach")

    def __init__(
        self,
        callers: _front.Callers,
        deadline: float,
        teach: Teach,
        waiting: dict["CompiledCall", object],
    ) -> None:
        self.callers = callers
        self.deadline = deadline
        self.teach = teach
        self.answered = False
        self._waiting = waiting

    def header(self, name: str) -> str:
        return "".join(self.callers.headers(name))

    def reply(self, payload: bytes) -> None:
        self.reply_with([payload])

    def reply_with(self, pieces: Sequence[Buffer]) -> None:
        self.callers.reply([piece if isinstance(piece, bytes) else (piece,) for piece in pieces])
        self._end()

    def fail(self, error: SessionError) -> None:
        self.callers.fail(*as_status(error))
        self._end()

    def _end(self) -> None:
        self.answered = True
        self._waiting.pop(self, None)


class CompiledStream(Stream):
    def __init__(self, stream: _front.Stream, deadline: float) -> None:
        self._stream = stream
        self.deadline = deadline
        self.listener: StreamListener | None = None
        self.is_finished = False

    def header(self, name: str) -> str:
        return self._stream.header(name)

    def read(self) -> None:
        self._stream.read()

    def write(self, payload: bytes) -> None:
        self._stream.write(payload)

    def finish(self, error: SessionError | None = None) -> None:
        self.is_finished = True
        self._stream.finish(*as_status(error))

    def tell(self, tell: Callable[[StreamListener], None]) -> None:
        try:
            if (listener := self.listener) is not None:
                tell(listener)
        except Exception as error:
            self.finish(for_the_caller(error))
