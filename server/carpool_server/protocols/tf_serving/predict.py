"""`PredictRequest` to a header and buffers, and a result to `PredictResponse`."""

from functools import lru_cache
from typing import Any

from carpool_batching import Result
from carpool_batching.core.layout import Buffer, Layout, TensorInfo
from carpool_server.protocols.common import wire
from carpool_server.protocols.common.limits import check_names
from carpool_server.protocols.common.templates import Decoded, TemplateCache
from carpool_server.protocols.tf_serving import tensors
from carpool_server.protocols.tf_serving.apis import PREDICT, header_for, model_spec, unnamed
from carpool_server.protocols.tf_serving.front import Front
from carpool_server.protocols.tf_serving.messages import PredictRequest, PredictResponse
from carpool_server.serving.gateway import Header
from carpool_server.serving.served import ServedVersion

# On the wire a map is a list of messages with these two fields.
_KEY, _VALUE = 1, 2


class PredictDecoder:
    def __init__(self, front: Front) -> None:
        self._front = front
        tensor = (PredictRequest.INPUTS_FIELD_NUMBER, _VALUE)
        # Python clients send `tensor_content`. Most others send `float_val`, which is raw data too.
        as_floats = TemplateCache(self._parse, (*tensor, tensors.FLOATS_FIELD)).decode
        self.decode = TemplateCache(as_floats, (*tensor, tensors.CONTENT_FIELD)).decode

    def _parse(self, payload: bytes) -> Decoded[Header]:
        header = unnamed(PREDICT)
        with self._front.arrival(header) as arrival:
            request: Any = wire.parse(PredictRequest, payload)
            arrival.header = header = header_for(PREDICT, request)
            check_names("output filters", request.output_filter)
            limit = self._front.options.max_request_bytes
            layout, buffers = tensors.read_tensors(request.inputs, limit)
        return header._replace(layout=layout, fetches=tuple(request.output_filter)), buffers, b""


def encode_response(
    as_content: bool, result: Result, version: ServedVersion, signature: str
) -> bytes:
    """A packed field of floats is their buffer as it is, so most replies are only joined."""
    outputs, spec_field = _reply_pieces(
        result.layout,
        result.names,
        as_content,
        version.name,
        version.number,
        signature or version.default_signature,
    )
    buffers = result.buffers
    pieces: list[Buffer] = []
    for index, start in outputs:
        if start:
            pieces += (start, buffers[index])
        else:
            info = result.layout[index]
            tensor = tensors.with_typed_data(info, buffers[index]).SerializeToString()
            pieces += (_entry_start(info.name, len(tensor)), tensor)
    pieces.append(spec_field)
    return b"".join(pieces)


@lru_cache(maxsize=1024)
def _reply_pieces(
    layout: Layout,
    names: tuple[str, ...],
    as_content: bool,
    model: str,
    number: int,
    signature: str,
) -> tuple[list[tuple[int, bytes]], bytes]:
    """For each output, its place in the layout and what goes before its buffer, if that is sent."""
    places = {tensor.name: index for index, tensor in enumerate(layout)}
    outputs = [(places[name], _output_start(layout[places[name]], as_content)) for name in names]
    spec = model_spec(model, number, signature)
    return outputs, PredictResponse(model_spec=spec).SerializeToString()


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
