"""Serves the steps of sequences over gRPC, with the replies and errors of the ordinary method."""

from collections.abc import Sequence
from time import monotonic

from carpool_batching import CancellationToken, SessionError
from carpool_batching.core.layout import Buffer
from carpool_batching.core.task import Outcome
from carpool_server.protocols.common.question import GrpcQuestion
from carpool_server.serving.sequences import Sequences, StepRequest
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import BundleHandler, Call


class StepQuestion(GrpcQuestion):
    """Comes before a protocol's own question among the bases of a class."""

    sequences: Sequences
    only_closes = False

    @property
    def bundle_handler(self) -> BundleHandler | None:
        return None

    def deadline(self, call: Call) -> float:
        return call.deadline

    def submit(self, call: Call, buffers: Sequence[Buffer], request_id: bytes) -> CancellationToken:
        request = _CallersStep(self.header, buffers, self.deadline(call), request_id)
        request.question, request.call, request.began = self, call, monotonic()
        request.only_closes = self.only_closes
        self.sequences.submit(request, call.header)
        return request


def is_no_step(question: GrpcQuestion) -> bool:
    """Each sequence has a skeleton of its own, and they would crowd out those that recur."""
    return question.header.step is None


class _CallersStep(StepRequest):
    question: GrpcQuestion
    call: Call
    began: float
    id: bytes

    def answer(self, outcome: Outcome, version: ServedVersion | None) -> None:
        if version is not None:
            self.question.answer(self.call, self.id, self.began, outcome, version)
        else:
            assert isinstance(outcome, SessionError)
            self.call.fail(self.question.told(outcome, False))
