"""How `RunStream` wraps the messages of `Run`."""

import math
import struct
from functools import lru_cache

from carpool_batching import Code, InvalidInput, SessionError
from carpool_protos.v1.inference_pb2 import (
    LIMIT_REQUESTS_PER_MESSAGE,
    Error,
    RunOutcome,
    RunStreamRequest,
    RunStreamResponse,
)
from carpool_protos.wire import read_varint
from carpool_server.common.text import bounded_text
from carpool_server.protocols.common import wire
from carpool_server.protocols.common.streaming import MAX_PARALLEL_CALLS, StreamFormat, Unpacked
from carpool_server.transports.errors import NotStarted

_REQUEST_TAG = wire.field_start(RunStreamRequest.REQUESTS_FIELD_NUMBER, 0)[0]
_INDEX = struct.Struct("<BQ")
_INDEX_TAG = 0x09


def _unpack(message: bytes) -> Unpacked:
    requests, end = _leading_requests(message)
    rest = wire.parse(RunStreamRequest, message[end:])
    if len(requests) + len(rest.requests) > LIMIT_REQUESTS_PER_MESSAGE:
        raise _too_many()
    if not rest.timeout_seconds >= 0:
        raise InvalidInput(f"timeout_seconds is {rest.timeout_seconds}, expected 0 or more")
    return Unpacked(
        requests + [request.SerializeToString() for request in rest.requests],
        rest.timeout_seconds or math.inf,
        rest.num_parallel_calls or MAX_PARALLEL_CALLS,
        not rest.unordered,
    )


def _leading_requests(message: bytes) -> tuple[list[bytes], int]:
    """Cuts out the requests unparsed, for the template cache. Encoders put them all first.

    It also returns where it stopped. What is malformed is left for the parser to refuse.
    """
    requests: list[bytes] = []
    position, size = 0, len(message)
    while position < size and message[position] == _REQUEST_TAG:
        if len(requests) == LIMIT_REQUESTS_PER_MESSAGE:
            raise _too_many()
        try:
            length, start = read_varint(message[position + 1 : position + 6], 0)
        except IndexError:
            break
        start += position + 1
        if start + length > size:
            break
        position = start + length
        requests.append(message[start:position])
    return requests, position


def _too_many() -> SessionError:
    return SessionError(
        Code.RESOURCE_EXHAUSTED, f"a message may hold at most {LIMIT_REQUESTS_PER_MESSAGE} requests"
    )


def _success(index: int, response: bytes) -> bytes:
    return b"".join((_outcome_start(len(response)), response, _INDEX.pack(_INDEX_TAG, index)))


@lru_cache(maxsize=1024)
def _outcome_start(response_length: int) -> bytes:
    start = wire.field_start(RunOutcome.RESPONSE_FIELD_NUMBER, response_length)
    length = len(start) + response_length + _INDEX.size
    return wire.field_start(RunStreamResponse.OUTCOMES_FIELD_NUMBER, length) + start


def _failure(index: int, request: bytes, error: SessionError) -> bytes:
    told = Error(
        code=error.code.value,
        message=bounded_text(error.message),
        not_started=isinstance(error, NotStarted),
    )
    return RunStreamResponse(outcomes=[RunOutcome(index=index, error=told)]).SerializeToString()


RUN_STREAM = StreamFormat(unpack=_unpack, success=_success, failure=_failure, packs=True)
STREAM = StreamFormat(
    unpack=lambda payload: Unpacked((payload,)),
    success=lambda index, response: response,
    failure=lambda index, request, error: b"",
    single=True,
)
