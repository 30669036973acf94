"""Requests of different lengths share a batch, and each gets what it would get alone."""

import numpy as np
import pytest

from carpool_batching import BatchingOptions, BatchingSession, SessionSpec, TensorSpec
from support.sessions import RecordingSession, Rig

PAD = {"ids": 9, "mask": 0}


def encoder(ids, mask):
    kept = ids * mask
    return {"hidden": np.stack([kept, -kept], axis=-1), "total": kept.sum(axis=1)}


def encoder_spec(length="length"):
    tokens = TensorSpec("int64", (None, length))
    outputs = {
        "hidden": TensorSpec("int64", (None, length, 2)),
        "total": TensorSpec("int64", (None,)),
    }
    return SessionSpec({"ids": tokens, "mask": tokens}, outputs)


def sentence(length, rows=1):
    ids = np.arange(1, rows * length + 1).reshape(rows, length)
    return {"ids": ids, "mask": np.ones_like(ids)}


def assert_as_alone(rig, requests):
    for feeds, caller in zip(requests, rig.serve(*requests), strict=True):
        alone = rig.model.function(**feeds)
        assert caller.result.keys() == alone.keys()
        for name, expected in alone.items():
            np.testing.assert_array_equal(caller.result[name], expected, strict=True)


@pytest.mark.parametrize(
    ("spec", "trim"),
    [
        pytest.param(encoder_spec(), {}, id="named dimensions"),
        pytest.param(encoder_spec(), {"hidden": "ids"}, id="named and listed"),
        pytest.param(encoder_spec(None), {"hidden": "ids"}, id="unnamed"),
        pytest.param(None, {"hidden": "ids"}, id="no spec"),
    ],
)
def test_each_caller_gets_its_own_shape_and_values(spec, trim):
    rig = Rig(encoder, spec, pad=PAD, trim=trim, max_batch_size=8, allowed_batch_sizes=[8])
    assert_as_alone(rig, [sentence(2), sentence(5, rows=2), sentence(0), sentence(3, rows=3)])
    assert rig.model.sizes == [8]


def test_the_model_sees_the_chosen_values_and_the_observer_counts_them():
    rig = Rig(encoder, encoder_spec(), pad=PAD)
    rig.serve(sentence(1), sentence(3))
    assert rig.model.fed("ids") == [[[1, 9, 9], [1, 2, 3]]]
    assert rig.model.fed("mask") == [[[1, 0, 0], [1, 1, 1]]]
    assert (rig.observer.runs[0].elements, rig.observer.runs[0].padding_elements) == (8, 4)


@pytest.mark.parametrize("trim", [{}, {"y": "a"}])
def test_an_output_is_cut_in_every_padded_dimension(trim):
    spec = SessionSpec(
        {"a": TensorSpec("int64", (None, "m")), "b": TensorSpec("int64", (None, "n"))},
        {"y": TensorSpec("int64", (None, "m", "n"))},
    )
    rig = Rig(
        lambda a, b: {"y": a[:, :, None] * b[:, None, :]}, spec, pad={"a": 0, "b": 0}, trim=trim
    )
    lengths = [(1, 3), (2, 1)]
    assert_as_alone(rig, [{"a": sentence(m)["ids"], "b": sentence(n)["ids"]} for m, n in lengths])
    assert rig.model.sizes == [2]


def test_a_length_may_move_to_another_axis():
    spec = SessionSpec(
        {"x": TensorSpec("int64", (None, None))}, {"y": TensorSpec("int64", (None, 2, None))}
    )
    rig = Rig(lambda x: {"y": np.stack([x, -x], axis=1)}, spec, pad={"x": 0}, trim={"y": "x"})
    assert_as_alone(rig, [{"x": sentence(length)["ids"]} for length in (1, 4)])
    assert rig.model.sizes == [2]


def test_strings_are_padded_too():
    rig = Rig(lambda x: {"y": x + "!"}, pad={"x": "<pad>"}, trim={"y": "x"})
    short, _ = rig.serve({"x": [["a"]]}, {"x": [["b", "c"]]})
    assert (short.y, rig.model.fed()) == ([["a!"]], [[["a", "<pad>"], ["b", "c"]]])


def test_padding_does_not_hide_inputs_that_disagree_on_their_length():
    rig = Rig(encoder, encoder_spec(), pad=PAD)
    wrong, right = rig.serve({**sentence(3), "mask": sentence(2)["mask"]}, sentence(4))
    assert "could not be broadcast" in wrong.error.message
    assert right.result["total"] == 10


def test_an_output_that_cannot_be_trimmed_makes_requests_run_apart():
    rig = Rig(lambda x: {"y": x[:, ::2]}, pad={"x": 0}, trim={"y": "x"})
    assert_as_alone(rig, [{"x": sentence(length)["ids"]} for length in (2, 6)])


def test_bytes_are_bounded_as_padded():
    rig = Rig(encoder, encoder_spec(), pad=PAD, max_batch_bytes=1000)
    assert_as_alone(rig, [*[sentence(1)] * 10, sentence(20), *[sentence(1)] * 10])
    fed = [sum(x.nbytes for x in call.feeds.values()) for call in rig.model.calls]
    assert max(fed) <= 1000
    assert len(fed) <= 5


def test_a_full_batch_takes_similar_lengths_but_always_the_oldest():
    rig = Rig(encoder, encoder_spec(), pad=PAD, max_batch_size=2)
    rig.serve(*map(sentence, [50, 2, 3, 49]))
    assert [call.feeds["mask"].sum(axis=1).tolist() for call in rig.model.calls] == [
        [50, 49],
        [2, 3],
    ]


def test_a_split_request_is_padded_piece_by_piece():
    rig = Rig(encoder, encoder_spec(), pad=PAD, max_batch_size=2)
    assert_as_alone(rig, [sentence(2, rows=3), sentence(4)])
    assert rig.model.sizes == [2, 2]


FIXED = SessionSpec({"ids": TensorSpec("int64", (None, 8))}, {})


@pytest.mark.parametrize(
    ("spec", "pad", "trim", "message"),
    [
        (encoder_spec(), {"ids": 0}, {}, "'ids' is padded but 'mask' is not"),
        (encoder_spec(None), {"mask": 0}, {}, "'mask' is padded but 'ids' is not"),
        (encoder_spec(), {**PAD, "idz": 0}, {}, "cannot pad 'idz'; the inputs are ids, mask"),
        (encoder_spec(), {**PAD, "ids": 0.5}, {}, "with 0.5"),
        (encoder_spec(), PAD, {"hiden": "ids"}, "cannot trim 'hiden'"),
        (encoder_spec(), PAD, {"total": "ids"}, "only its rows can vary"),
        (FIXED, {"ids": 0}, {}, "only its rows can vary"),
        (None, {}, {"hidden": "ids"}, "'ids', which is not padded"),
    ],
)
def test_a_table_that_does_not_fit_the_model_is_refused(spec, pad, trim, message):
    with pytest.raises(ValueError, match=message):
        BatchingSession(RecordingSession(encoder, spec), BatchingOptions(pad=pad, trim=trim))
