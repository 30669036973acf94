"""The client's side of one `RunStream` call, without threads or I/O. Both maps are built on it.

Outcomes are asked for as they are ready, and the map puts them in order.
"""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Generic, TypeAlias, TypeVar

import grpc

from carpool_client.errors import CarpoolError, Unavailable, error_for
from carpool_client.requests import Feeds, RequestEncoder
from carpool_client.results import Outputs, read_outputs
from carpool_client.servers import Deadline, Procedure, Servers
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.wire import field_start

Call = TypeVar("Call")
Outcome: TypeAlias = Outputs | CarpoolError

# Past this, a larger message saves nothing and only holds back its first request.
_PACKED_BYTES = 2**20
# The most that a message takes beside its requests.
_OPTIONS_BYTES = pb.RunStreamRequest(timeout_seconds=1, unordered=True).ByteSize()
_CODES = {status.value[0]: status for status in grpc.StatusCode}


@dataclass(frozen=True)
class MapPlan:
    """What the elements of a map have in common."""

    encoder: RequestEncoder
    max_request_bytes: int
    timeout: float

    def encode(self, feeds: Feeds) -> bytes:
        """Returns a `RunStreamRequest` with one request in it. Such messages can be joined."""
        request = self.encoder.encode(feeds)
        message = field_start(pb.RunStreamRequest.REQUESTS_FIELD_NUMBER, len(request)) + request
        # The server would end the stream, and fail the element's neighbours too.
        if (size := len(message) + _OPTIONS_BYTES) > self.max_request_bytes:
            raise error_for(
                grpc.StatusCode.RESOURCE_EXHAUSTED,
                f"the request is {size} bytes, and the server's limit is {self.max_request_bytes}",
                may_have_run=False,
            )
        return message


def resend(
    replicas: Servers,
    plan: MapPlan,
    failed: int,
    error: Unavailable,
    message: bytes,
    deadline: Deadline,
) -> Procedure[Outputs]:
    """Retries an element as a call of its own, so that it keeps its own deadline and pauses."""
    replicas.shun(failed)
    request = pb.RunStreamRequest.FromString(message).requests[0].SerializeToString()
    retry = replicas.retry(failed, error, "Run", request, deadline, plan.encoder.has_effects)
    return read_outputs((yield from retry))


class Exchange(Generic[Call]):
    """Each call that is added comes back once with an outcome, from `receive`, `expire` or `end`.

    Its owner uses it from one thread, or under a lock.
    """

    def __init__(self, plan: MapPlan) -> None:
        self.ended = False
        self._timeout = plan.timeout
        self._room = min(_PACKED_BYTES, plan.max_request_bytes) - _OPTIONS_BYTES
        # Both are oldest first, which is also the order of the deadlines.
        self._unsent: deque[tuple[Call, float, bytes]] = deque()
        self._sent: dict[int, tuple[Call, float]] = {}  # By index in the stream.
        self._next_index = 0

    def add(self, call: Call, request: bytes) -> None:
        self._unsent.append((call, time.monotonic() + self._timeout, request))

    def next_message(self) -> bytes:
        """Packs what is waiting. It is empty if nothing is."""
        unsent, requests, room = self._unsent, list[bytes](), self._room
        while unsent and len(requests) < pb.LIMIT_REQUESTS_PER_MESSAGE:
            room -= len(unsent[0][2])
            if requests and room < 0:
                break
            call, deadline, request = unsent.popleft()
            self._sent[self._next_index] = call, deadline
            self._next_index += 1
            requests.append(request)
        if not requests:
            return b""
        # The newest request's, so that the server never gives up before we would. 0 means none.
        left = max(deadline - time.monotonic(), 1e-9) if deadline < math.inf else 0
        options = pb.RunStreamRequest(timeout_seconds=left, unordered=True)
        return b"".join([*requests, options.SerializeToString()])

    def seconds_to_expiry(self) -> float:
        """For how long `expire` has nothing to do, whatever is added in the meantime."""
        oldest = next(iter(self._sent.values()), None) or next(iter(self._unsent), None)
        return max(1e-3, self._timeout if oldest is None else oldest[1] - time.monotonic())

    def receive(self, message: pb.RunStreamResponse) -> list[tuple[Call, Outcome]]:
        # A call that is missing has expired.
        return [
            (sent[0], _read(outcome))
            for outcome in message.outcomes
            if (sent := self._sent.pop(outcome.index, None))
        ]

    def expire(self) -> list[tuple[Call, Outcome]]:
        """The server cannot be relied on for this: it may be stuck, or the model may be."""
        now = time.monotonic()
        late = [index for index, (_, deadline) in self._sent.items() if deadline <= now]
        calls = [self._sent.pop(index)[0] for index in late]
        while self._unsent and self._unsent[0][1] <= now:
            calls.append(self._unsent.popleft()[0])
        message = f"there was no answer within {self._timeout:g} s"
        return [(call, error_for(grpc.StatusCode.DEADLINE_EXCEEDED, message)) for call in calls]

    def end(
        self, code: grpc.StatusCode, details: str | None, may_have_run: bool = True
    ) -> list[tuple[Call, Outcome]]:
        """Takes the status that the stream ended with. Nothing may be added afterwards."""
        self.ended = True
        calls = [(call, may_have_run) for call, _ in self._sent.values()]
        calls += [(call, False) for call, _, _ in self._unsent]
        self._sent.clear()
        self._unsent.clear()
        # A model's errors come as outcomes, so these are faults of the connection.
        if code in (grpc.StatusCode.OK, grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN):
            code, details = grpc.StatusCode.UNAVAILABLE, f"the stream broke: {details or code.name}"
        return [(call, error_for(code, details, ran)) for call, ran in calls]


def _read(outcome: pb.RunOutcome) -> Outcome:
    if outcome.HasField("response"):
        return read_outputs(outcome.response)
    error = outcome.error
    return error_for(
        _CODES.get(error.code, grpc.StatusCode.UNKNOWN), error.message, not error.not_started
    )
