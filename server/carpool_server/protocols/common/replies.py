"""Serves a model that streams over a gRPC stream, with the replies of the ordinary method."""

from abc import abstractmethod
from functools import partial

from carpool_batching import Result, SessionError
from carpool_batching.core.replies import Opening
from carpool_batching.core.task import Outcome
from carpool_server.protocols.common.question import GrpcQuestion
from carpool_server.protocols.common.streaming import StreamedCall
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import Call


class StreamedQuestion(GrpcQuestion):
    """Comes before a protocol's own question among the bases of a class."""

    __slots__ = ()

    @abstractmethod
    def message(
        self, reply: bytes | SessionError | None, is_last: bool, version: ServedVersion, id: bytes
    ) -> bytes:
        """The stream's message for a reply, an error or a bare end. The last may be empty."""

    def answer(
        self, call: Call, request_id: bytes, began: float, outcome: Outcome, version: ServedVersion
    ) -> None:
        if isinstance(outcome, Opening) and isinstance(call, StreamedCall):
            encode = partial(self._encode, version, request_id)
            call.follow(outcome.take(), encode, self.gateway.wake)
        else:
            super().answer(call, request_id, began, outcome, version)

    def _encode(
        self, version: ServedVersion, request_id: bytes, outcome: Outcome | None, is_last: bool
    ) -> bytes:
        if isinstance(outcome, SessionError):
            self.gateway.count_late_failure(self.header, outcome, version, request_id)
        reply = self.reply(outcome, version, request_id) if isinstance(outcome, Result) else outcome
        return self.message(reply, is_last, version, request_id)
