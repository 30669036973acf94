"""`RunRequest` to a header and buffers, and a result to `RunResponse`."""

import struct
from collections.abc import Sequence
from functools import lru_cache

from carpool_batching import Code, InvalidInput, Result, SessionError
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.layout import Buffer, Layout, TensorInfo
from carpool_batching.core.session import Step
from carpool_protos.tensors import DTYPE_NAMES, DTYPE_NUMBERS, tensor_start
from carpool_protos.v1.inference_pb2 import RunRequest, RunResponse, SequenceStep, Tensor
from carpool_server.protocols.common import lending, wire
from carpool_server.protocols.common.arrival import Arrival
from carpool_server.protocols.common.buffers import arrange, encoded_strings, strings_buffer
from carpool_server.protocols.common.limits import STRING_OVERHEAD_BYTES, check_names
from carpool_server.protocols.common.question import (
    GrpcQuestion,
    named_outputs,
    starts_of,
    with_buffers,
)
from carpool_server.protocols.common.replies import StreamedQuestion
from carpool_server.protocols.common.steps import StepQuestion, caching
from carpool_server.protocols.common.templates import Decoded
from carpool_server.serving.gateway import Gateway, Header
from carpool_server.serving.sequences import Sequences, checked_step
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import ReplyPart
from carpool_server.transports.errors import NotStarted

# `RunMetadata` has only fields of fixed width, so one call encodes it: each tag, then its value.
_pack_metadata = struct.Struct("<2s Bd Bd Bd BI BI BI BB").pack
_METADATA_START = wire.field_start(RunResponse.METADATA_FIELD_NUMBER, 44)
_DATA_FIELD = (RunRequest.FEEDS_FIELD_NUMBER, Tensor.DATA_FIELD_NUMBER)


class RunDecoder:
    """Counts the requests that it refuses, since they never reach the gateway."""

    def __init__(
        self, gateway: Gateway, api: str, max_request_bytes: int, sequences: Sequences | None = None
    ) -> None:
        self._sequences = sequences or Sequences(gateway)
        self._gateway = gateway
        self._api = api
        self._max_request_bytes = max_request_bytes
        self.decode = caching(self.parse, _DATA_FIELD, RunRequest.ID_FIELD_NUMBER).decode

    def parse(self, payload: bytes) -> Decoded["RunQuestion"]:
        """What `decode` does with a request that is like none before it."""
        with Arrival(self._gateway, Header(self._api, "", ())) as arrival:
            request, redeem = lending.parse(RunRequest, payload, _DATA_FIELD)
            version = request.version if request.HasField("version") else None
            arrival.names(request.model, version, request.label)
            arrival.request_id = request.id
            _check_size(request, len(payload), self._max_request_bytes)
            layout, buffers = arrange([_read(tensor, redeem) for tensor in request.feeds])
            step = _step(request.sequence) if request.HasField("sequence") else None
        header = Header(
            self._api,
            request.model,
            layout,
            version,
            request.label,
            request.signature,
            tuple(request.fetches),
            tuple(request.targets),
            request.priority,
            request.repeat,
            step=step,
            streamed=self._api == "Stream",
        )
        question: RunQuestion
        if step:
            question = stepping = _RunStep(self._gateway, header)
            stepping.sequences, stepping.only_closes = self._sequences, request.sequence.close
        else:
            question = (_StreamedRun if header.streamed else RunQuestion)(self._gateway, header)
        return question, buffers, request.id.encode()


class RunQuestion(GrpcQuestion):
    __slots__ = ()
    id_field = RunResponse.ID_FIELD_NUMBER

    def parts(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        starts = _starts(result.layout, result.names)
        return [*with_buffers(starts, result), _ending(result, version)] if starts else None

    def built(self, result: Result, version: ServedVersion) -> Sequence[Buffer]:
        pieces: list[Buffer] = []
        for tensor, buffer in named_outputs(result):
            start = _output_start(tensor)
            pieces += (start, buffer) if start else (_strings_output(tensor, buffer),)
        return [*pieces, _ending(result, version)]

    def told(self, error: SessionError, has_started: bool) -> SessionError:
        return error if has_started else NotStarted(error.code, error.message)


class _StreamedRun(StreamedQuestion, RunQuestion):
    __slots__ = ()

    def message(
        self, reply: bytes | SessionError | None, is_last: bool, version: ServedVersion, id: bytes
    ) -> bytes:
        return reply if isinstance(reply, bytes) else b""


class _RunStep(StepQuestion, _StreamedRun):
    pass


def _step(given: SequenceStep) -> Step:
    if step := checked_step(given.number or given.text, given.start, given.end):
        return step
    raise InvalidInput("the request's `sequence` has no id")


def _ending(result: Result, version: ServedVersion) -> bytes:
    queue, compute, cost, rows, padding, reruns, reason = result.metadata
    return _version_field(version.number) + _pack_metadata(
        *(_METADATA_START, 0x09, queue, 0x11, compute, 0x19, cost),
        *(0x25, rows, 0x2D, padding, 0x35, reruns, 0x38, reason),
    )


def _check_size(request: RunRequest, sent_bytes: int, max_bytes: int) -> None:
    for field in ("feeds", "fetches", "targets"):
        check_names(field, getattr(request, field))
    size = sent_bytes + STRING_OVERHEAD_BYTES * sum(len(tensor.strings) for tensor in request.feeds)
    if size > max_bytes:
        message = f"the request is {size} bytes once decoded, and the limit is {max_bytes}"
        raise SessionError(Code.RESOURCE_EXHAUSTED, message)


def _read(tensor: Tensor, redeem: lending.Redeem) -> tuple[TensorInfo, Buffer]:
    dtype = DTYPE_NAMES.get(tensor.dtype)
    if dtype is None:
        raise InvalidInput(f"input {tensor.name!r} has dtype {tensor.dtype}, which is no DataType")
    info, data = TensorInfo(tensor.name, dtype, tuple(tensor.shape)), redeem(tensor.data)
    is_strings = dtype in STRING_DTYPES
    if data if is_strings else tensor.strings:
        used, wanted = ("data", "strings") if is_strings else ("strings", "data")
        raise InvalidInput(
            f"input {tensor.name!r} is {dtype} and has `{used}`, expected `{wanted}`"
        )
    return info, strings_buffer(tensor.strings) if is_strings else data


@lru_cache(maxsize=1024)
def _version_field(version: int) -> bytes:
    return RunResponse(version=version).SerializeToString()


@lru_cache(maxsize=1024)
def _starts(layout: Layout, names: tuple[str, ...]) -> list[tuple[bytes, int]] | None:
    return starts_of(layout, names, _output_start)


def _output_start(tensor: TensorInfo) -> bytes:
    name, dtype, shape = tensor
    if dtype in STRING_DTYPES:
        return b""
    field = RunResponse.OUTPUTS_FIELD_NUMBER
    return tensor_start(field, name, DTYPE_NUMBERS[dtype], shape, tensor.length)


def _strings_output(tensor: TensorInfo, buffer: Buffer) -> bytes:
    name, dtype, shape = tensor
    response = RunResponse()
    output = response.outputs.add(name=name, dtype=DTYPE_NUMBERS[dtype], shape=shape)
    output.strings.extend(encoded_strings(buffer))
    return response.SerializeToString()
