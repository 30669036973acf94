import re

import numpy as np
import pytest

from carpool_batching import InvalidInput, SessionSpec, TensorSpec
from carpool_batching.core.layout import TensorInfo

ROWS = TensorSpec("float32", (None, 2))
INPUTS = {
    "ids": TensorSpec("int64", ("batch", "length"), max_shape=(-1, 4)),
    "note": TensorSpec("string", None, optional=True),
}
SPEC = SessionSpec(INPUTS, {"z": ROWS, "a": ROWS})


def ids(*shape, dtype="int64"):
    return TensorInfo("ids", dtype, shape)


@pytest.mark.parametrize(
    ("dtype", "shape", "text"),
    [
        (np.float32, [-1, 3], "float32[?, 3]"),
        (str, (), "string[]"),
        (bytes, None, "bytes[...]"),
        ("bfloat16", ("batch", None, np.int64(0)), "bfloat16[batch, ?, 0]"),
    ],
)
def test_a_tensor_is_declared_in_any_usual_way(dtype, shape, text):
    assert str(TensorSpec(dtype, shape)) == text


@pytest.mark.parametrize(
    ("dtype", "shape", "max_shape", "message"),
    [
        ("float", (1,), None, "unknown dtype 'float'"),
        ("int8", 16, None, "write (16,)"),
        ("int8", "batch", None, "write ('batch',)"),
        ("int8", (-2,), None, "-2 in the shape"),
        ("int8", (1.5,), None, "1.5 in the shape"),
        ("int8", (None, None), (4,), "one entry for each dimension"),
    ],
)
def test_a_bad_declaration_is_refused(dtype, shape, max_shape, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        TensorSpec(dtype, shape, max_shape=max_shape)


@pytest.mark.parametrize(
    ("layout", "message"),
    [
        ([ids(1, 1, dtype="int32")], "input 'ids' has dtype int32, expected int64"),
        ([ids(1)], "input 'ids' has shape [1], expected [batch, length]"),
        ([ids(1, 5)], "input 'ids' has shape [1, 5], expected at most 4 in dimension 1"),
        ([], "input 'ids' (int64[batch, length]) is missing; got none"),
        ([TensorInfo("idz", "int64", ())], "unknown input 'idz'; expected 'ids', 'note'"),
    ],
)
def test_feeds_are_checked_up_to_the_bound(layout, message):
    SPEC.check_feeds((ids(999, 4), TensorInfo("note", "bytes", (1, 2, 3))))
    with pytest.raises(InvalidInput) as raised:
        SPEC.check_feeds(tuple(layout))
    assert raised.value.message == message


def test_loose_shapes_are_hints_but_bounds_still_hold():
    loose = SessionSpec(INPUTS, {}, strict_shapes=False)
    loose.check_feeds((ids(3),))
    with pytest.raises(InvalidInput, match="at most 4"):
        loose.check_feeds((ids(1, 5),))


def test_no_fetches_means_all_in_the_declared_order():
    assert SPEC.resolve_fetches(None) == SPEC.resolve_fetches([]) == ("z", "a")
    assert SPEC.resolve_fetches(["a"]) == ("a",)


@pytest.mark.parametrize(
    ("spec", "reason"),
    [
        (SPEC, None),
        (SessionSpec({"x": ROWS}, {"y": TensorSpec("int8", None)}), None),
        (SessionSpec({"x": ROWS}, {}, stateful=True), "it is stateful"),
        (SessionSpec({}, {"y": ROWS}), "it has no inputs"),
        (
            SessionSpec({"x": TensorSpec("int8", (1, 2))}, {}),
            "input 'x' (int8[1, 2]) has no free leading dimension",
        ),
        (
            SessionSpec({"x": ROWS}, {"y": TensorSpec("int8", ())}),
            "output 'y' (int8[]) has no free leading dimension",
        ),
    ],
)
def test_it_says_why_requests_cannot_be_merged(spec, reason):
    assert spec.why_not_batchable() == reason
