"""The walker of the wire format, against protobuf's own encoder."""

import contextlib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_protos.v1.inference_pb2 import RunRequest
from carpool_protos.wire import delimited_fields, read_varint, varint, walk

seeded = settings(derandomize=True, database=None, deadline=None)


@seeded
@given(st.integers(0, 2**64 - 1))
def test_a_varint_is_read_as_it_was_written(value):
    data = b"\xff" + varint(value)
    assert read_varint(data + b"\xff", 1) == (value, len(data))


@seeded
@given(st.text(min_size=1, max_size=300), st.integers(0, 2**63 - 1))
def test_a_string_is_found_among_other_fields(model, version):
    data = RunRequest(model=model, version=version).SerializeToString()
    found = [
        (number, data[start:end]) for number, start, end in delimited_fields(data, 0, len(data))
    ]
    assert found == [(RunRequest.MODEL_FIELD_NUMBER, model.encode())]


@seeded
@given(st.binary(max_size=24), st.booleans())
def test_any_bytes_are_walked_to_their_end_or_refused(data, groups):
    with contextlib.suppress(ValueError):
        ends = [0, *(end for *_, end in walk(data, 0, len(data), groups=groups))]
        assert ends == sorted(set(ends))
        assert ends[-1] == len(data)


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"\x0a\x05ab", "3 bytes early"),
        (b"\x09abc", "5 bytes early"),
        (b"\x08\x80", "middle of a number"),
        (b"\x08" + b"\x80" * 10 + b"\x01", "middle of a number"),
        (b"\x00\x00", "not a protobuf"),
        (b"\x0f", "not a protobuf"),
        (b"\x0b\x0c", "not a protobuf"),
    ],
)
def test_damage_is_named(data, words):
    with pytest.raises(ValueError, match=words):
        list(walk(data, 0, len(data)))


def test_a_group_is_walked_through_when_asked():
    assert [kind for _, kind, *_ in walk(b"\x0b\x08\x01\x0c", 0, 4, groups=True)] == [3, 0, 4]
