"""Templates of JSON bodies, however the bodies are written."""

import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_server.protocols.common.json_templates import pieces_of
from fuzz.targets.json_templates import check, is_learned, kserve_meaning, tf_serving_meaning

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
styles = st.sampled_from([{}, {"separators": (",", ":")}, {"indent": "\t"}, {"sort_keys": True}])
shapes = st.lists(st.integers(1, 3), min_size=1, max_size=3)
# Each looks like a part of a body.
words = st.sampled_from(["x", "id", "data", '"data": [1]', "\\", "?", "é", "shape", "[0]"])


def numbers(shape, first):
    return ((first + np.arange(np.prod(shape))) % 128).reshape(shape).tolist()


@st.composite
def kserve_inputs(draw):
    inputs = []
    for name in draw(st.lists(words, min_size=1, max_size=3, unique=True)):
        shape, datatype = draw(shapes), draw(st.sampled_from(["FP32", "FP64", "INT8", "UINT64"]))
        data = numbers(draw(st.sampled_from([shape, [np.prod(shape)]])), draw(st.integers(0, 3)))
        inputs.append({"name": name, "datatype": datatype, "shape": shape, "data": data})
    return inputs


@seeded
@given(kserve_inputs(), st.sampled_from([{}, {"id": "7"}, {"id": "?"}, {"id": "data"}]), styles)
def test_a_plain_kserve_body_is_learned(inputs, members, style):
    body = json.dumps({**members, "inputs": inputs}, **style).encode()
    assert is_learned(body, kserve_meaning, b"data")


@seeded
@given(shapes, shapes, st.integers(0, 3), styles)
def test_a_plain_tf_serving_body_is_learned(one, other, first, style):
    inputs = {"x": numbers(one, first), "id": numbers(other, 0)}
    assert is_learned(json.dumps({"inputs": inputs}, **style).encode(), tf_serving_meaning)


@seeded
@given(
    st.sampled_from(["id", "data", "priority", "d\\u0061ta", "\\u0069d"]),
    st.sampled_from(["[0]", "[1]", "0", "1", '"?"', '"a"', '""']),
    st.sampled_from(["data", "d\\u0061ta"]),
    st.sampled_from(['"id": "a"', '"id": "?"', '"\\u0069d": "?"', '"id": "\\u003f"', '"id": ""']),
    st.integers(0, 1),
    st.booleans(),
)
def test_a_decoy_is_never_taken_for_a_hole(key, value, data_key, request_id, number, is_first):
    tensor = f'{{"name": "x", "datatype": "INT8", "shape": [1], "{data_key}": [{number}]}}'
    members = [request_id, f'"inputs": [{tensor}]', f'"parameters": {{"{key}": {value}}}']
    body = f"{{{', '.join(members[::-1] if is_first else members)}}}".encode()
    assert check(body) in (True, False)  # It raises if the template is wrong.


@pytest.mark.parametrize(
    ("members", "data_key"),
    [
        ('"parameters": {"data": [5]}', "d\\u0061ta"),
        ('"parameters": {"id": "a"}, "\\u0069d": "?"', "data"),
        ('"parameters": {"id": "a"}, "id": "a"', "data"),
    ],
)
def test_a_hole_that_has_no_effect_is_not_learned(members, data_key):
    tensor = f'{{"name": "x", "datatype": "INT8", "shape": [1], "{data_key}": [0]}}'
    body = f'{{"inputs": [{tensor}], {members}}}'.encode()
    assert kserve_meaning(body).layout
    assert pieces_of(body, kserve_meaning, b"data") is None
