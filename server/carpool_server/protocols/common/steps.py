"""Serves the steps of sequences over gRPC, with the replies and errors of the ordinary method."""

from collections.abc import Callable, Sequence
from time import monotonic
from typing import TypeVar

from carpool_batching import CancellationToken, SessionError
from carpool_batching.core.layout import Buffer
from carpool_batching.core.task import Outcome
from carpool_server.protocols.common.question import GrpcQuestion
from carpool_server.protocols.common.templates import Decoded, TemplateCache
from carpool_server.serving.sequences import Sequences, StepRequest
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import BundleHandler, Call

Q = TypeVar("Q", bound=GrpcQuestion)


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


def caching(
    parse: Callable[[bytes], Decoded[Q]], data_field: tuple[int, ...], id_field: int
) -> TemplateCache[Q]:
    """Each sequence has a skeleton of its own, and they would crowd out those that last.

    So steps have a second cache behind the first, which starts afresh as soon as it is full.
    """
    steps = TemplateCache(parse, [data_field], id_field, lambda q: not is_no_step(q), patience=0)
    return TemplateCache(steps.decode, [data_field], id_field, is_no_step)


def is_no_step(question: GrpcQuestion) -> bool:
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
