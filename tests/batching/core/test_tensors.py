"""Dtypes, layouts and casts."""

import re

import numpy as np
import pytest

from carpool_batching import FunctionSession, InvalidInput
from carpool_batching.core.casting import cast
from carpool_batching.core.dtypes import NUMPY_DTYPES, STRING_DTYPES, as_strings, dtype_name
from carpool_batching.core.layout import TensorInfo, flatten, make_layout, unflatten

GRID = np.arange(6).reshape(2, 3)


def round_trip(value):
    return unflatten(*flatten({"x": value}))["x"]


class TestFlatten:
    @pytest.mark.parametrize("dtype", sorted(NUMPY_DTYPES.keys() - STRING_DTYPES))
    def test_every_numeric_dtype_survives_in_any_shape(self, dtype):
        for shape in [(), (0,), (2, 0), (2, 3)]:
            array = np.ones(shape, NUMPY_DTYPES[dtype])
            (tensor,), (buffer,) = flatten({"x": array})
            assert (tensor, tensor.length) == (TensorInfo("x", dtype, shape), len(buffer))
            np.testing.assert_array_equal(tensor.view(buffer), array, strict=True)

    @pytest.mark.parametrize(
        "array",
        [
            GRID.T,
            GRID[:, ::2],
            GRID[0, ::-1],
            GRID.astype(">i8"),
            GRID.astype(np.longlong),
            np.broadcast_to(7, (2, 3)),
        ],
    )
    def test_any_order_in_memory_gives_the_same_values(self, array):
        assert round_trip(array).tolist() == array.tolist()
        assert flatten({"x": array})[0][0].dtype == "int64"

    @pytest.mark.parametrize("strings", [["é\0", ""], [b"\xff\0", b"\0"], "one\0", [["a"], ["b"]]])
    def test_strings_keep_trailing_nuls(self, strings):
        assert round_trip(strings).tolist() == strings
        assert FunctionSession(lambda: {"y": strings}).run({})["y"].tolist() == strings

    @pytest.mark.parametrize("dtype", ["U2", "T", object])
    def test_numpys_kinds_of_text_become_plain_strings(self, dtype):
        array = np.array(["ab", "c"], dtype)
        assert dtype_name(array) == "string"
        assert [(type(x), x) for x in round_trip(array)] == [(str, "ab"), (str, "c")]

    def test_tensors_are_sorted_by_name_and_not_copied(self):
        layout, buffers = flatten({"b": GRID, "a": 1.0})
        assert [tensor.name for tensor in layout] == ["a", "b"]
        assert np.shares_memory(unflatten(layout, buffers)["b"], GRID)

    @pytest.mark.parametrize(
        "value", [[[1], [1, 2]], ["a", 1], [None], np.zeros(1, "M8[s]"), np.zeros(1, "i1,i1")]
    )
    def test_what_is_no_tensor_is_refused_by_name(self, value):
        with pytest.raises(InvalidInput, match="'x'"):
            flatten({"x": value})

    def test_text_and_bytes_convert_through_utf8(self):
        mixed = np.array(["é", "é".encode()], object)
        assert as_strings("x", mixed, "string").tolist() == ["é", "é"]
        assert as_strings("x", mixed, "bytes").tolist() == [b"\xc3\xa9"] * 2
        with pytest.raises(InvalidInput, match="not valid UTF-8"):
            as_strings("x", np.array(["\ud800"], object), "bytes")


class TestMakeLayout:
    def test_it_sorts_by_name(self):
        a, b = TensorInfo("a", "bool", (0, 3)), TensorInfo("b", "int8", (1,) * 32)
        assert make_layout([b, a]) == (a, b)

    @pytest.mark.parametrize(
        ("shapes", "message"),
        [
            ([(1,), (2,)], "given twice"),
            ([(1,) * 33], "33 dimensions"),
            ([(-1, -1)], "negative"),
            ([(0, 2**40, 2**40)], "impossibly large"),
        ],
    )
    def test_impossible_tensors_are_refused(self, shapes, message):
        with pytest.raises(InvalidInput, match=message):
            make_layout(TensorInfo("x", "int8", shape) for shape in shapes)


class TestCast:
    @pytest.mark.parametrize(
        ("value", "dtype", "expected"),
        [
            ([[1, 2]], "float32", [[1, 2]]),
            ([0.1], "float32", [float(np.float32(0.1))]),
            ([1.5, -np.inf], "bfloat16", [1.5, -np.inf]),
            (np.array([3], NUMPY_DTYPES["bfloat16"]), "int8", [3]),
            ([-128.0, 127.0], "int8", [-128, 127]),
            ([2**63 - 1, 1.0], "int64", [2**63 - 1, 1]),
            ([2**64 - 1, 0], "uint64", [2**64 - 1, 0]),
            ([2**70], "float64", [2.0**70]),
            ([1, 0], "bool", [True, False]),
            (np.array([np.True_, 2], object), "uint8", [1, 2]),
            ([1, 2j], "complex64", [1, 2j]),
            ([], "int32", []),
            (3, "float16", 3),
            (["é\0"], "bytes", [b"\xc3\xa9\0"]),
            (b"ab", "string", "ab"),
        ],
    )
    def test_meaning_is_kept(self, value, dtype, expected):
        array = cast("x", value, dtype)
        assert (array.dtype, array.tolist()) == (NUMPY_DTYPES[dtype], expected)

    @pytest.mark.parametrize(
        ("value", "dtype", "message"),
        [
            ([1.5], "int64", "holds 1.5, which does not fit int64"),
            ([np.nan], "int64", "holds nan"),
            ([128], "int8", "holds 128"),
            ([-1], "uint64", "holds -1"),
            ([2**63], "int64", f"holds {2**63}"),
            ([2.0**63], "int64", f"holds {2**63}"),
            ([2**64], "uint64", f"holds {2**64}"),
            ([10**400], "float64", "does not fit float64"),
            ([2], "bool", "holds 2"),
            ([1e39], "float32", "holds 1e+39"),
            ([1e39], "bfloat16", "holds 1e+39"),
            ([70000], "float16", "holds 70000"),
            ([1j], "float32", "holds complex128"),
            (np.array([np.complex64(1j)], object), "float32", "holds complex64"),
            (np.zeros(1, "i1,i1"), "bfloat16", "holds void16"),
            (["1"], "int32", "holds text"),
            ([1, None], "int32", "holds NoneType"),
            ([1], "string", "holds int"),
            ([[1], [1, 2]], "int32", "is ragged"),
        ],
    )
    def test_a_loss_is_refused(self, value, dtype, message):
        with pytest.raises(InvalidInput, match=f"'x' .*{re.escape(message)}"):
            cast("x", value, dtype)

    def test_the_right_dtype_is_not_copied(self):
        assert cast("x", GRID, "int64") is GRID
