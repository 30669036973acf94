import re

import numpy as np
import pytest

from carpool_batching import SessionSpec, TensorSpec
from carpool_server.feeds import reading
from carpool_server.models.loading.samples import samples_by_signature
from carpool_server.settings import SettingsError

SPEC = SessionSpec(
    {"x": TensorSpec("float32", (None, 2)), "tag": TensorSpec("string", (None,), optional=True)},
    {},
)


def read_samples(path, spec):
    return [sample.feeds for sample in samples_by_signature([path], {"only": spec})["only"]]


def plain(requests):
    return [{name: (a.dtype.name, a.tolist()) for name, a in feeds.items()} for feeds in requests]


def test_json_holds_one_request_or_several(tmp_path):
    path = tmp_path / "a.json"
    path.write_text('{"x": [[1, 2]], "tag": ["é"]}', "utf-8-sig")
    assert plain(read_samples(path, SPEC)) == [
        {"x": ("float32", [[1, 2]]), "tag": ("object", ["é"])}
    ]
    path.write_text('[{"x": [[1, 2]]}, {"x": [[3, 4], [5, 6]]}]')
    assert [feeds["x"].shape for feeds in read_samples(path, SPEC)] == [(1, 2), (2, 2)]


def test_numpy_files_are_cast_too(tmp_path):
    np.save(tmp_path / "a.npy", [[1.5, 2]])
    np.savez_compressed(tmp_path / "a.npz", x=[[1.5, 2]], tag=["a"])
    x = {"x": ("float32", [[1.5, 2]])}
    assert plain(read_samples(tmp_path / "a.npy", SPEC)) == [x]
    assert plain(read_samples(tmp_path / "a.npz", SPEC)) == [{**x, "tag": ("object", ["a"])}]


@pytest.mark.parametrize(
    "value", [np.float32(3), np.zeros((0, 2)), np.asfortranarray(np.arange(6.0).reshape(2, 3))]
)
def test_an_array_is_read_whole_whatever_its_shape_or_order(tmp_path, value):
    np.savez(tmp_path / "a.npz", value)
    [feeds] = read_samples(tmp_path / "a.npz", SessionSpec({"x": TensorSpec("float32", None)}, {}))
    np.testing.assert_array_equal(feeds["x"], value.astype(np.float32), strict=True)


@pytest.mark.parametrize("text", ["/wA=", "/wA", "/w\\nA=\\n"])
def test_bytes_in_json_need_no_padding_and_may_have_line_breaks(tmp_path, text):
    (tmp_path / "a.json").write_text(f'{{"x": {{"b64": "{text}"}}}}')
    [feeds] = read_samples(tmp_path / "a.json", SessionSpec({"x": TensorSpec("bytes", ())}, {}))
    assert feeds["x"].item() == b"\xff\0"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.json", '{"z": 1}', "unknown input 'z'"),
        ("a.json", "{}", "the model needs 'x'"),
        ("a.json", '{"x": [1, 2]}', "input 'x' has shape [2]"),
        ("a.json", '{"x": [["a", "b"]]}', "input 'x' holds text"),
        ("a.json", '{"x": 1, "x": 2}', "given twice"),
        ("a.json", "[[1, 2]]", "expected inputs by name"),
        ("a.json", '{"x": ', "line 1"),
        ("a.json", '{"x": [[1, 2]]}\n{"x": [[3, 4]]}', "put several requests in a list"),
        pytest.param("a.json", "[" * 10**5, "nested too deeply", id="deep"),
        ("a.npy", "1, 2", "did not write it"),
        ("a.npz", "PK\3\4 cut short", "not a whole numpy file"),
        ("a.npz", None, "No such file"),
    ],
)
def test_a_fault_names_the_file(tmp_path, name, content, message):
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(SettingsError, match=f"{name}: .*{re.escape(message)}"):
        read_samples(tmp_path / name, SPEC)


def test_pickled_arrays_are_refused(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.array([[1, 2]], object))
    with pytest.raises(SettingsError, match="pickled Python objects"):
        read_samples(tmp_path / "a.npz", SPEC)


def test_an_npy_file_cannot_feed_two_inputs(tmp_path):
    np.save(tmp_path / "a.npy", [[1, 2]])
    with pytest.raises(SettingsError, match=r"save them by name in a \.npz"):
        read_samples(tmp_path / "a.npy", SessionSpec(dict.fromkeys("ab", SPEC.inputs["x"]), {}))


def test_the_size_limit_counts_inflated_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "MAX_SAMPLE_BYTES", 10_000)
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((1000, 2)))
    with pytest.raises(SettingsError, match="at most"):
        read_samples(tmp_path / "a.npz", SPEC)
