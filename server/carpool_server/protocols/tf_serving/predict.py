"""`PredictRequest` to a header and buffers, and a result to `PredictResponse`."""

from collections.abc import Sequence
from functools import lru_cache, partial

from carpool_batching import CancellationToken, Result
from carpool_batching.core.layout import Buffer, Layout, TensorInfo
from carpool_server.protocols.common import lending, wire
from carpool_server.protocols.common.limits import check_names
from carpool_server.protocols.common.question import named_outputs, starts_of, with_buffers
from carpool_server.protocols.common.templates import Decoded, TemplateCache
from carpool_server.protocols.tf_serving import tensors
from carpool_server.protocols.tf_serving.apis import PREDICT, header_for, model_spec, unnamed
from carpool_server.protocols.tf_serving.messages import PredictRequest, PredictResponse
from carpool_server.protocols.tf_serving.shared import ANY_METHOD, Shared, TfQuestion
from carpool_server.serving.served import ServedVersion
from carpool_server.transports.calls import BundleHandler, Call, ReplyPart

# On the wire a map is a list of messages with these two fields.
_KEY, _VALUE = 1, 2
_CONTENT = (PredictRequest.INPUTS_FIELD_NUMBER, _VALUE, tensors.CONTENT_FIELD)
_FLOATS = (PredictRequest.INPUTS_FIELD_NUMBER, _VALUE, tensors.FLOATS_FIELD)


class PredictDecoder:
    def __init__(self, shared: Shared) -> None:
        self._shared = shared
        # Python clients send `tensor_content`. Most others send `float_val`, which is raw data too.
        self.decode = TemplateCache(self._parse, [_CONTENT, _FLOATS]).decode

    def _parse(self, payload: bytes) -> Decoded["PredictQuestion"]:
        header = unnamed(PREDICT)
        with self._shared.arrival(header) as arrival:
            request, redeem = lending.parse(PredictRequest, payload, _CONTENT)
            arrival.header = header = header_for(PREDICT, request)
            check_names("output filters", request.output_filter)
            limit = self._shared.options.max_request_bytes
            layout, buffers = tensors.read_tensors(request.inputs, limit, redeem)
        header = header._replace(layout=layout, fetches=tuple(request.output_filter))
        return PredictQuestion(self._shared, header), buffers, b""


class PredictQuestion(TfQuestion):
    """A packed field of floats is their buffer as it is, so most replies are only joined."""

    __slots__ = ()

    @property
    def bundle_handler(self) -> BundleHandler | None:
        return None if self.shared.options.check_method_names else self.take_bundle

    def submit(self, call: Call, buffers: Sequence[Buffer], request_id: bytes) -> CancellationToken:
        shared, header = self.shared, self.header
        if shared.options.check_method_names:
            with shared.arrival(header):
                shared.check_method(shared.resolve(header), header.signature, *ANY_METHOD)
        return super().submit(call, buffers, request_id)

    def parts(self, result: Result, version: ServedVersion) -> Sequence[ReplyPart] | None:
        starts = _starts(result.layout, result.names, self.shared.options.as_tensor_content)
        return [*with_buffers(starts, result), self._ending(version)] if starts else None

    def built(self, result: Result, version: ServedVersion) -> Sequence[Buffer]:
        pieces: list[Buffer] = []
        for info, buffer in named_outputs(result):
            if start := _output_start(info, self.shared.options.as_tensor_content):
                pieces += (start, buffer)
            else:
                tensor = tensors.with_typed_data(info, buffer).SerializeToString()
                pieces += (_entry_start(info.name, len(tensor)), tensor)
        return [*pieces, self._ending(version)]

    def _ending(self, version: ServedVersion) -> bytes:
        signature = self.header.signature or version.default_signature
        return _spec_field(version.name, version.number, signature)


@lru_cache(maxsize=1024)
def _starts(
    layout: Layout, names: tuple[str, ...], as_content: bool
) -> list[tuple[bytes, int]] | None:
    return starts_of(layout, names, partial(_output_start, as_content=as_content))


@lru_cache(maxsize=1024)
def _spec_field(model: str, number: int, signature: str) -> bytes:
    field: bytes = PredictResponse(
        model_spec=model_spec(model, number, signature)
    ).SerializeToString()
    return field


def _output_start(info: TensorInfo, as_content: bool) -> bytes:
    field = tensors.raw_field(info.dtype, as_content)
    if field is None:
        return b""
    head: bytes = tensors.without_data(info).SerializeToString()
    head += wire.field_start(field, info.length)
    return _entry_start(info.name, len(head) + info.length) + head


def _entry_start(name: str, tensor_length: int) -> bytes:
    """All of an entry of `outputs` but its tensor."""
    key = name.encode()
    head = wire.field_start(_KEY, len(key)) + key + wire.field_start(_VALUE, tensor_length)
    return wire.field_start(PredictResponse.OUTPUTS_FIELD_NUMBER, len(head) + tensor_length) + head
