import numpy as np
import pytest

from carpool_batching import CloseReason
from carpool_protos.tensors import DTYPE_NUMBERS, encode_tensor, from_tensor, to_tensor
from carpool_protos.v1 import inference_pb2 as pb
from carpool_protos.wire import field_start, varint
from support.tensors import DTYPES, SHAPES, assert_identical, awkward


def joined(array):
    pieces = encode_tensor(pb.RunRequest.FEEDS_FIELD_NUMBER, "x", array)
    (tensor,) = pb.RunRequest.FromString(b"".join(pieces)).feeds
    return tensor


def test_the_protocol_and_the_library_have_the_same_dtypes_and_reasons():
    assert sorted(DTYPE_NUMBERS) == sorted(DTYPES)
    assert dict(pb.CloseReason.items()) == {f"CLOSE_REASON_{r.name}": r.value for r in CloseReason}


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_shape_comes_back_unchanged(dtype):
    for shape in SHAPES:
        array = awkward(dtype, shape)
        tensor = to_tensor("x", array)
        assert joined(array) == tensor
        assert_identical(from_tensor(tensor), array)


@pytest.mark.parametrize(
    "array",
    [
        np.array([[1, 2], [3, 4]], ">i2"),
        np.array([[1, 3], [2, 4]], np.int16).T,
        np.array([[1, 0, 2, 0], [3, 0, 4, 0]], np.int16)[:, ::2],
        np.array([4, 3, 2, 1], np.int16)[::-1].reshape(2, 2),
    ],
    ids=["big-endian", "column-major", "strided", "reversed"],
)
def test_data_is_row_major_and_little_endian(array):
    expected = pb.Tensor(name="x", dtype="DATA_TYPE_INT16", shape=[2, 2], data=b"\1\0\2\0\3\0\4\0")
    assert to_tensor("x", array) == joined(array) == expected


@pytest.mark.parametrize(
    ("array", "dtype"),
    [
        (np.array(["a", "é"]), pb.DATA_TYPE_STRING),
        (np.array(["a", "é"], np.dtypes.StringDType()), pb.DATA_TYPE_STRING),
        (np.array([b"a", "é".encode()]), pb.DATA_TYPE_BYTES),
        (np.array([b"a", "é"], object), pb.DATA_TYPE_BYTES),
    ],
)
def test_numpys_kinds_of_strings(array, dtype):
    assert joined(array) == pb.Tensor(name="x", dtype=dtype, shape=[2], strings=[b"a", b"\xc3\xa9"])


@pytest.mark.parametrize(
    "array",
    [np.array(["2020"], "datetime64[D]"), np.array([None, "a"]), np.array(["\ud800"], object)],
)
def test_what_cannot_be_sent_is_named(array):
    with pytest.raises(ValueError, match="tensor 'x'"):
        joined(array)


def test_a_received_array_can_be_written_to():
    array = from_tensor(to_tensor("x", np.ones(2)))
    array += 1
    assert array.tolist() == [2, 2]


def test_an_unknown_dtype_is_named():
    with pytest.raises(ValueError, match="'x' has unknown dtype 99"):
        from_tensor(pb.Tensor(name="x", dtype=99))


@pytest.mark.parametrize("number", [1, 127, 128, 16383, 16384, 2**21])
def test_wire_pieces_agree_with_protobuf(number):
    assert b"\x10" + varint(number) == pb.RunResponse(version=number).SerializeToString()
    data = bytes(number)
    assert field_start(4, number) + data == pb.Tensor(data=data).SerializeToString()
