import contextlib
import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import InvalidInput
from carpool_batching.core.dtypes import NUMPY_DTYPES
from carpool_server.common.json_arrays import array_json, to_array
from carpool_server.protocols.common.json_body import dumps, parse_object

seeded = settings(derandomize=True, database=None, deadline=None)


def parse(text):
    return parse_object(b'{"a": %s}' % text.encode())["a"]


@seeded
@given(
    st.from_regex(
        r"-?(0|[1-9][0-9]{0,25})\.[0-9]{1,40}(e-[0-9]{1,12}|e[0-9]{1,2})?", fullmatch=True
    )
)
def test_floats_are_correctly_rounded(text):
    assert parse(text) == float(text)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b'{"secret": 1e400}', "too big"),
        (b'{"secret": 1e99999999999999999999}', "too big"),
        (b'{"secret": ' + b"9" * 5000 + b"}", "not valid JSON"),
        (b'{"secret": "\\ud800"}', "surrogate"),
        (b'{"secret": "\xff"}', "not UTF-8"),
        ('{"secret": 1}'.encode("utf-16-le"), "UTF-8"),
        (b'{"secret": 1}\0more', "zero byte"),
        (b'{"secret": 1,}', "offset 13"),
        (b'["secret"]', "is a list, expected a JSON object"),
        (b'{"secret": ' + b"[" * 10**6, "nested too deeply"),
    ],
    ids=range(10),
)
def test_errors_name_the_cause_and_never_quote_the_body(body, words):
    with pytest.raises(InvalidInput, match=words) as caught:
        parse_object(body)
    assert "secret" not in caught.value.message


def test_characters_survive_being_read_in_pieces():
    assert parse('"%s"' % ("é😀" * 50_000)) == "é😀" * 50_000


def test_one_long_string_among_numbers_is_not_widened_to_them_all():
    with pytest.raises(InvalidInput, match="'x' holds text"):
        to_array("x", ["a" * 10**6] + [0] * 10**6, "float32")


def test_rank_is_bounded():
    with pytest.raises(InvalidInput, match="nested more than 32 deep"):
        to_array("x", parse("[" * 33 + "]" * 33), "float32")


def test_large_integers_stay_exact_beside_a_float():
    assert to_array("x", parse("[9007199254740993, 1.0]"), "int64").tolist() == [2**53 + 1, 1]


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3), (9000,), (2, 5000), (3000, 3)])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64", "uint64"])
def test_any_bits_survive_the_way_there_and_back(shape, dtype):
    data = np.random.default_rng(0).bytes(int(np.prod(shape)) * NUMPY_DTYPES[dtype].itemsize)
    array = np.ndarray(shape, NUMPY_DTYPES[dtype], data)
    back = to_array("x", json.loads(dumps(array_json("x", array))), dtype)
    assert (back.shape, back.dtype) == (shape, array.dtype)
    with np.errstate(invalid="ignore"):
        assert np.array_equal(back, array, equal_nan=True)


@seeded
@given(
    st.recursive(
        st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=2) | st.just({}),
        st.lists,
        max_leaves=8,
    ),
    st.sampled_from(sorted(NUMPY_DTYPES)),
)
def test_any_value_is_an_array_or_the_callers_fault(value, dtype):
    with contextlib.suppress(InvalidInput):
        array = to_array("x", value, dtype)
        assert (array.dtype, array.shape) == (NUMPY_DTYPES[dtype], np.shape(value))
