"""`ModelInferRequest` to an inference and buffers, and a result to `ModelInferResponse`."""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from carpool_batching import CancellationToken, InvalidInput, Result, SessionError
from carpool_batching.core.dtypes import STRING_DTYPES
from carpool_batching.core.layout import Buffer, Layout, TensorInfo, buffer_of, make_layout
from carpool_server.common.text import bounded_text
from carpool_server.protocols.common import lending, wire
from carpool_server.protocols.common.arrival import Arrival
from carpool_server.protocols.common.buffers import arrange, encoded_strings, strings_buffer
from carpool_server.protocols.common.limits import check_decoded_size, check_names
from carpool_server.protocols.common.question import GrpcQuestion, starts_of, with_buffers
from carpool_server.protocols.common.replies import StreamedQuestion
from carpool_server.protocols.common.steps import StepQuestion, caching, is_no_step
from carpool_server.protocols.common.templates import Decoded
from carpool_server.protocols.common.typed_fields import read_field, write_field
from carpool_server.protocols.kserve import tensors
from carpool_server.protocols.kserve.errors import for_grpc
from carpool_server.protocols.kserve.inference import (
    Inference,
    Parameters,
    interpret,
    refuse_shared_memory,
    target,
)
from carpool_server.protocols.kserve.messages import InferRequest, InferResponse, StreamResponse
from carpool_server.protocols.kserve.outputs import (
    reply_layout,
    reply_parameters,
    requested_outputs,
)
from carpool_server.serving.gateway import Gateway, Header, OnDone
from carpool_server.serving.punctual import submit_punctually
from carpool_server.serving.sequences import Sequences
from carpool_server.serving.served import ServedVersion
from carpool_server.settings import ServerSettings
from carpool_server.transports.calls import BundleHandler, Call, ReplyPart

_TYPED_FIELDS = {
    dtype: f"{field}_contents"
    for field, dtypes in {
        "bool": ["bool"],
        "int": ["int8", "int16", "int32"],
        "int64": ["int64"],
        "uint": ["uint8", "uint16", "uint32"],
        "uint64": ["uint64"],
        "fp32": ["float32"],
        "fp64": ["float64"],
        "bytes": ["bytes", "string"],
    }.items()
    for dtype in dtypes
}
_PARAMETER_FIELDS = {
    bool: "bool_param",
    int: "int64_param",
    float: "double_param",
    str: "string_param",
}
_SMALL_BYTES, _MAX_HEADS = 8192, 256
_RAW_INPUT: tuple[int] = (InferRequest.RAW_INPUT_CONTENTS_FIELD_NUMBER,)
_RAW_OUTPUT: int = InferResponse.RAW_OUTPUT_CONTENTS_FIELD_NUMBER
_INFER_RESPONSE: int = StreamResponse.INFER_RESPONSE_FIELD_NUMBER
_FINAL_FLAGS: list[bytes] = [
    InferResponse(parameters={"triton_final_response": {"bool_param": flag}}).SerializeToString()
    for flag in (False, True)
]


class InferDecoder:
    """Counts the requests that it refuses, since they never reach the gateway."""

    def __init__(
        self,
        gateway: Gateway,
        settings: ServerSettings,
        api: str,
        sequences: Sequences | None = None,
    ) -> None:
        self._sequences = sequences or Sequences(gateway)
        self._gateway = gateway
        self._settings = settings
        self._api = api
        self._heads: dict[bytes, tuple[InferQuestion, list[int]]] = {}
        self.decode = caching(self._parse, _RAW_INPUT, InferRequest.ID_FIELD_NUMBER).decode

    def _parse(self, payload: bytes) -> Decoded["InferQuestion"]:
        if self._heads and len(payload) <= _SMALL_BYTES and (known := self._recall(payload)):
            return known
        with Arrival(self._gateway, Header(self._api, "", ())) as arrival:
            request, redeem = lending.parse(InferRequest, payload, _RAW_INPUT)
            arrival.request_id = request.id
            arrival.names(*(to := target(request.model_name, request.model_version)))
            check_names("inputs", request.inputs)
            check_names("outputs", request.outputs)
            layout, buffers = arrange(_inputs(request, self._settings.max_request_bytes, redeem))
            outputs = [(output.name, _plain(output.parameters)) for output in request.outputs]
            inference = interpret(self._api, to, layout, _plain(request.parameters), outputs)
        if layout and not (request.raw_input_contents or self._settings.triton.always_raw):
            inference = inference._replace(typed_reply=True)
        question, request_id = self._question(inference), request.id.encode()
        has_strings = any(tensor.dtype in STRING_DTYPES for tensor in layout)
        is_small = request.raw_input_contents and len(payload) <= _SMALL_BYTES
        if has_strings and is_small and is_no_step(question):
            if len(self._heads) >= _MAX_HEADS:
                self._heads = {}
            places = {given.name: place for place, given in enumerate(request.inputs)}
            self._heads[_head(request)] = question, [places[tensor.name] for tensor in layout]
        return question, buffers, request_id

    def _recall(self, payload: bytes) -> Decoded["InferQuestion"] | None:
        """No template fits strings, which differ in length, but all else of a record repeats.

        Whatever is amiss is left to the full parse, which names it.
        """
        try:
            request = wire.parse(InferRequest, payload)
            raw, request_id = request.raw_input_contents[:], request.id
            question, places = self._heads[_head(request)]
            layout = question.header.layout
            if len(raw) != len(places):
                return None
            buffers = [tensors.from_raw(t, raw[at]) for t, at in zip(layout, places, strict=True)]
        except (SessionError, KeyError):
            return None
        is_whole = tuple(map(len, buffers)) == question.lengths
        return (question, buffers, request_id.encode()) if is_whole else None

    def _question(self, inference: Inference) -> "InferQuestion":
        if is_streamed := self._api == "ModelStreamInfer":
            inference = inference._replace(header=inference.header._replace(streamed=True))
        if inference.header.step is None:
            return (_StreamedInfer if is_streamed else InferQuestion)(self._gateway, inference)
        question = _InferStep(self._gateway, inference)
        question.sequences = self._sequences
        return question


class InferQuestion(GrpcQuestion):
    __slots__ = ("inference", "lengths")
    id_field = InferResponse.ID_FIELD_NUMBER

    def __init__(self, gateway: Gateway, inference: Inference) -> None:
        super().__init__(gateway, inference.header)
        self.inference = inference
        self.lengths = tuple(tensor.length for tensor in inference.header.layout)

    @property
    def bundle_handler(self) -> BundleHandler | None:
        return None if self.inference.timeout_seconds else self.take_bundle

    def enqueue(
        self, buffers: Sequence[Buffer], deadline: float, on_done: OnDone, request_id: bytes
    ) -> CancellationToken:
        if not self.inference.timeout_seconds:
            return super().enqueue(buffers, deadline, on_done, request_id)
        deadline = self.inference.deadline(deadline)
        return submit_punctually(self.gateway, self.header, buffers, deadline, on_done, request_id)

    def parts(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        if self.inference.typed_reply or self.inference.classes or result.parameters:
            return None
        layout = reply_layout(self.header, result.layout, version)
        form = _raw_form(layout, result.names, version.name, version.number)
        return form and [form[0], *with_buffers(form[1], result)]

    def built(self, result: Result, version: ServedVersion) -> Sequence[Buffer]:
        return _built_reply(self.inference, result, version)

    def told(self, error: SessionError, has_started: bool) -> SessionError:
        return for_grpc(error, bool(self.inference.timeout_seconds))


def _head(request: Any) -> bytes:
    """Takes the data and the id out of `request`, and gives the rest."""
    request.ClearField("raw_input_contents")
    request.ClearField("id")
    head: bytes = request.SerializeToString(deterministic=True)
    return head


class _StreamedInfer(StreamedQuestion, InferQuestion):
    __slots__ = ()

    def message(
        self, reply: bytes | SessionError | None, is_last: bool, version: ServedVersion, id: bytes
    ) -> bytes:
        if isinstance(reply, bytes):
            return stream_message(reply, is_last)
        if reply is None and not self.inference.empty_final:
            return b""
        bare = InferResponse(id=id, model_name=version.name, model_version=str(version.number))
        return stream_message(bare.SerializeToString(), is_last, reply)


class _InferStep(StepQuestion, _StreamedInfer):
    def deadline(self, call: Call) -> float:
        return self.inference.deadline(call.deadline)


def stream_message(reply: bytes, is_last: bool = True, error: SessionError | None = None) -> bytes:
    """Messages merge when they are joined, which is how the parameter is added to any response."""
    flag = _FINAL_FLAGS[is_last]
    message = b"".join((wire.field_start(_INFER_RESPONSE, len(reply) + len(flag)), reply, flag))
    if error is None:
        return message
    # Clients take an empty message for a success.
    told = StreamResponse(error_message=bounded_text(error.message) or error.code.name)
    return message + bytes(told.SerializeToString())


def _plain(parameters: Mapping[str, Any]) -> Parameters:
    if not parameters:
        return {}
    check_names("parameters", list(parameters))
    return {name: value for name in parameters for _, value in parameters[name].ListFields()}


def _inputs(request: Any, limit: int, redeem: lending.Redeem) -> list[tuple[TensorInfo, Buffer]]:
    declared = [tensors.declared(i.name, i.datatype, i.shape) for i in request.inputs]
    check_decoded_size(make_layout(declared), limit)
    raw = request.raw_input_contents
    for given in request.inputs:
        refuse_shared_memory(given.name, given.parameters)
        if raw and given.contents.ListFields():
            raise InvalidInput(
                f"input {given.name!r} has `contents`, which cannot go with `raw_input_contents`"
            )
    if not raw:
        return [(t, _typed(t, i.contents)) for t, i in zip(declared, request.inputs, strict=True)]
    if len(raw) != len(declared):
        raise InvalidInput(
            f"`raw_input_contents` has {len(raw)} entries, expected {len(declared)}: one for each "
            "input"
        )
    return [(t, tensors.from_raw(t, redeem(data))) for t, data in zip(declared, raw, strict=True)]


def _typed(tensor: TensorInfo, contents: Any) -> Buffer:
    name, dtype, _ = tensor
    field = _TYPED_FIELDS.get(dtype)
    if field is None:
        raise InvalidInput(f"input {name!r} is {dtype}, which travels in `raw_input_contents` only")
    for used, _ in contents.ListFields():
        if used.name != field:
            raise InvalidInput(
                f"input {name!r} is {dtype} and has `{used.name}`, expected `{field}`"
            )
    tensors.check_count(tensor, len(getattr(contents, field)))
    if dtype in STRING_DTYPES:
        return strings_buffer(contents.bytes_contents)
    return buffer_of(read_field(name, contents, field, dtype))


@lru_cache(maxsize=1024)
def _raw_form(
    layout: Layout, names: tuple[str, ...], model: str, version: int
) -> tuple[bytes, list[tuple[bytes, int]]] | None:
    """All of a raw reply but its data, unless it has strings, whose length is not in the layout."""
    if starts := starts_of(layout, names, _raw_start):
        outputs = (layout[index] for _, index in starts)
        return _described(model, version, outputs).SerializeToString(), starts
    return None


def _raw_start(tensor: TensorInfo) -> bytes:
    return b"" if tensor.dtype in STRING_DTYPES else wire.field_start(_RAW_OUTPUT, tensor.length)


def _built_reply(inference: Inference, result: Result, version: ServedVersion) -> list[Buffer]:
    outputs = requested_outputs(inference, result, version)
    response = _described(version.name, version.number, (tensor for tensor, _ in outputs))
    for name, value in reply_parameters(result).items():
        setattr(response.parameters[name], _PARAMETER_FIELDS[type(value)], value)
    if inference.typed_reply and all(tensor.dtype in _TYPED_FIELDS for tensor, _ in outputs):
        for output, (tensor, buffer) in zip(response.outputs, outputs, strict=True):
            if tensor.dtype in STRING_DTYPES:
                output.contents.bytes_contents.extend(encoded_strings(buffer))
            else:
                write_field(output.contents, _TYPED_FIELDS[tensor.dtype], tensor.view(buffer))
        return [response.SerializeToString()]
    pieces = [response.SerializeToString()]
    for tensor, buffer in outputs:
        data = tensors.to_raw(tensor, buffer)
        pieces += (wire.field_start(_RAW_OUTPUT, len(data)), data)
    return pieces


def _described(model: str, version: int, outputs: Iterable[TensorInfo]) -> Any:
    response = InferResponse(model_name=model, model_version=str(version))
    for name, dtype, shape in outputs:
        response.outputs.add(name=name, datatype=tensors.datatype_of(name, dtype), shape=shape)
    return response
