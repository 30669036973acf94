"""`Run` with its template cache, and `RunStream`, against protobuf's own parser."""

from carpool_protos.v1 import inference_pb2 as pb
from carpool_server.protocols.common import wire
from carpool_server.protocols.native.codec import RunDecoder
from carpool_server.protocols.native.stream import RUN_STREAM
from fuzz.targets import common

_FLOATS = {"name": "x", "dtype": "DATA_TYPE_FLOAT32", "shape": [1, 2], "data": b"12345678"}
_BYTES = {"name": "a", "dtype": "DATA_TYPE_UINT8", "shape": [3], "data": b"abc"}
_EMPTY = {"name": "e", "dtype": "DATA_TYPE_INT64", "shape": [0, 4]}
_TEXT = {"name": "s", "dtype": "DATA_TYPE_STRING", "shape": [2], "strings": [b"a", b""]}
_LARGE = {"name": "l", "dtype": "DATA_TYPE_INT8", "shape": [1100], "data": bytes(1100)}
_REQUESTS = [
    pb.RunRequest(model="m", feeds=[_FLOATS]),
    pb.RunRequest(model="m", version=3, feeds=[_FLOATS, _EMPTY, _BYTES], fetches=["y"], id="é1"),
    pb.RunRequest(model="m", label="new", signature="s", feeds=[_TEXT], targets=["t"], priority=-1),
    pb.RunRequest(model="m", feeds=[_LARGE, _BYTES], id="7"),
]
SEEDS = common.with_siblings(
    *_REQUESTS,
    pb.RunStreamRequest(requests=_REQUESTS[:2], timeout_seconds=1, num_parallel_calls=2),
)


def check(data):
    as_stream = _check_stream(data[:-2])
    decoded = common.decode_through_templates(_new_decoder, data)
    if not decoded:
        return as_stream
    question, buffers, request_id = decoded
    reply = question.reply(common.echo(question.header.layout, buffers), common.VERSION, request_id)
    request, response = pb.RunRequest.FromString(data[:-2]), pb.RunResponse.FromString(reply)
    request.DiscardUnknownFields()
    assert list(response.outputs) == sorted(request.feeds, key=lambda tensor: tensor.name)
    assert response.id == request.id
    return True


def _new_decoder():
    return RunDecoder(common.GATEWAY, "Run", common.LIMIT)


def _check_stream(message):
    """The requests are cut out unparsed, so a bad one is refused later, by itself."""
    unpacked = common.attempt(RUN_STREAM.unpack, message)
    parsed = common.attempt(wire.parse, pb.RunStreamRequest, message)
    if not (unpacked and parsed):
        return False
    assert list(map(pb.RunRequest.FromString, unpacked[0])) == list(parsed.requests)
    return bool(parsed.requests)
