"""Requests as no encoder would write them, though protobuf allows it, and bytes that are none."""

from unittest import mock

import grpc
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import Scheduler, SessionError
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.wire import field_start, varint
from carpool_server.protocols.common import wire
from carpool_server.protocols.native.codec import RunDecoder
from carpool_server.serving.gateway import Gateway
from carpool_server.serving.registry import Registry
from support import models
from support.scripted import OpenStream, request
from support.servers import serving

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def new_decoder():
    return RunDecoder(Gateway(Registry(), Scheduler()), "Run", 2**20)


def field(number, content):
    return field_start(number, len(content)) + content


def meaning(decode, payload):
    try:
        question, buffers, request_id = decode(payload)
    except SessionError as error:
        return error.code
    contents = [b.tolist() if isinstance(b, np.ndarray) else bytes(b) for b in buffers]
    return question.header, contents, request_id


# A varint, two fixed-width fields, a string, a group, and known numbers with the wrong type.
unknown = st.sampled_from(
    [
        b"\x78\x01",
        b"\x7d\1\2\3\4",
        b"\x79" + bytes(8),
        b"\x7a\2\x4a\0",
        b"\x7b\x22\1a\x7c",
        b"\x48\1",
    ]
)


@st.composite
def tensor_fields(draw, name):
    size = draw(st.sampled_from([0, 1, 2, 2, 1100]))
    data = st.binary(min_size=2, max_size=2).map(lambda seed: field(4, (seed * size)[:size]))
    parts = [
        field(1, name),
        b"\x10" + bytes([draw(st.sampled_from([pb.DATA_TYPE_UINT8, pb.DATA_TYPE_INT8]))]),
        draw(st.sampled_from([b"\x18" + varint(size), field(3, varint(size))])),
        draw(data),
        *draw(st.lists(st.one_of(unknown, data, st.just(field(4, b""))), max_size=1)),
    ]
    return field(5, b"".join(draw(st.permutations(parts))))


@st.composite
def odd_requests(draw):
    names = draw(st.lists(st.sampled_from([b"a", b"b", b"c"]), max_size=3, unique=True))
    text = st.builds(field, st.sampled_from([1, 3, 4, 6, 7, 9, 9]), st.sampled_from([b"", b"mn"]))
    strings = st.just(field(5, field(1, b"s") + b"\x10\x11" + field(5, b"mn")))
    parts = [draw(tensor_fields(name)) for name in names]
    parts += draw(st.lists(st.one_of(text, text, text, unknown, strings), max_size=4))
    return b"".join(draw(st.permutations(parts)))


def edited(payload, edits):
    """The same length, and often another meaning. A negative place counts from the end."""
    changed = bytearray(payload)
    for place, byte in edits if payload else ():
        changed[place % len(payload)] = byte
    return bytes(changed)


edits = st.lists(st.tuples(st.integers(-40, 60), st.integers(0, 255)), min_size=1, max_size=2)


@seeded
@given(st.lists(odd_requests(), min_size=1, max_size=3), st.lists(edits, max_size=4))
def test_the_template_cache_agrees_with_the_parser(requests, changes):
    decoder = new_decoder()
    payloads = [edited(payload, change) for payload in requests for change in [[], *changes]]
    for payload in payloads * 3:
        assert meaning(decoder.decode, payload) == meaning(decoder.parse, payload)


def test_the_cache_agrees_whichever_byte_differs_from_a_template():
    decoder, payload = new_decoder(), request(1, load=4, id="ab", version=3).SerializeToString()
    for _ in range(2):
        decoder.decode(payload)
    for place in range(len(payload)):
        for byte in (0, 1, 4, 0x22, 0x2A, 0x4A, 0x80, 0xFF):
            changed = edited(payload, [(place, byte)])
            assert meaning(decoder.decode, changed) == meaning(decoder.parse, changed)


def test_requests_that_differ_in_data_and_id_are_not_parsed_again():
    decoder = new_decoder()
    payloads = [request(n, id=f"{n:03}").SerializeToString() for n in range(100)]
    with mock.patch.object(wire, "parse", wraps=wire.parse) as parse:
        decoded = [meaning(decoder.decode, payload) for payload in payloads]
    assert decoded == [meaning(decoder.parse, payload) for payload in payloads]
    assert parse.call_count == 3


@pytest.fixture(scope="module")
def channel(tmp_path_factory):
    model = models.identity(tmp_path_factory.mktemp("any") / "m.onnx", "float32", (None,))
    with serving(model) as server, grpc.insecure_channel(server.grpc_address) as opened:
        yield opened


VALID = request(1, 2, id="a", fetches=["y"], version=1, priority=1).SerializeToString()
any_bytes = st.one_of(st.binary(max_size=40), edits.map(lambda change: edited(VALID, change)))
THE_CALLERS_FAULT = {
    grpc.StatusCode.INVALID_ARGUMENT,
    grpc.StatusCode.NOT_FOUND,
    grpc.StatusCode.PERMISSION_DENIED,
}


@seeded
@given(st.sampled_from(["Run", "Run", "Run", "DescribeModel", "ListModels"]), any_bytes)
def test_no_bytes_give_an_internal_error(channel, method, payload):
    call = channel.unary_unary(f"/carpool.v1.Inference/{method}").future(payload, timeout=20)
    assert call.code() in {grpc.StatusCode.OK, *THE_CALLERS_FAULT}


@settings(seeded, max_examples=60)
@given(st.lists(any_bytes, max_size=3), st.one_of(st.just([]), edits))
def test_no_stream_message_gives_an_internal_error(channel, requests, change):
    with OpenStream(channel) as stream:
        stream.send_bytes(edited(b"".join(field(1, payload) for payload in requests), change))
        stream.half_close()
        outcomes, code = stream.rest()
    assert code in (grpc.StatusCode.OK, grpc.StatusCode.INVALID_ARGUMENT)
    assert change or len(outcomes) == len(requests)
    assert all(isinstance(one, list) or one in THE_CALLERS_FAULT for _, one in outcomes)
