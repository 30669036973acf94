import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from carpool_batching import InvalidInput
from carpool_server.protocols.common.typed_fields import read_field, write_field
from carpool_server.protocols.kserve.messages import message

Contents = message("InferTensorContents")
FIELDS = {
    "bool": "bool",
    "int8": "int",
    "int64": "int64",
    "uint16": "uint",
    "uint64": "uint64",
    "float32": "fp32",
    "float64": "fp64",
}


@settings(derandomize=True, database=None, deadline=None)
@given(st.sampled_from(sorted(FIELDS)).flatmap(lambda dtype: arrays(dtype, st.integers(0, 40))))
def test_arrays_agree_with_protobufs_own_view_of_the_field(array):
    contents, field = (
        Contents(bytes_contents=[b"another field"]),
        f"{FIELDS[array.dtype.name]}_contents",
    )
    write_field(contents, field, array)
    np.testing.assert_array_equal(np.array(list(getattr(contents, field)), array.dtype), array)
    assert read_field("x", contents, field, array.dtype.name).tobytes() == array.tobytes()


def test_floats_that_came_unpacked_and_beside_a_group():
    one, two, group = b"\x35\0\0\x80\x3f", b"\x35\0\0\0\x40", b"\x7b\x7c"
    contents = Contents.FromString(one + group + two)
    assert read_field("x", contents, "fp32_contents", "float32").tolist() == [1, 2]


@pytest.mark.parametrize(("value", "dtype"), [(128, "int8"), (-32769, "int16"), (-1, "uint8")])
def test_narrow_integers_are_range_checked(value, dtype):
    with pytest.raises(InvalidInput, match=f"'x' holds {value}, which does not fit {dtype}"):
        read_field("x", Contents(int_contents=[0, value]), "int_contents", dtype)
