import numpy as np
import pytest

from support.loading import PythonModel, served
from support.servers import metric

UNCHECKED = "batching.safety_check = false\n"


def test_every_copy_is_warmed_at_every_allowed_size_unseen_by_metrics(tmp_path):
    model = PythonModel(tmp_path)
    with served(
        model.folder, "batching.allowed_batch_sizes = [2, 8]\nexecution.instances = 3"
    ) as m:
        warmed = {(call["copy"], len(call["x"])) for call in model.calls()}
        assert sorted(size for _, size in warmed) == [2, 2, 2, 8, 8, 8]
        assert metric(m.server, "carpool_batch_size_count") == 0
        assert metric(m.server, "carpool_pool_busy_seconds_total") == 0
        assert m.signature.session.cost_curves() == {}
        m.run(x=[[1, 2]])
        assert metric(m.server, "carpool_batch_size_count") == 1


@pytest.mark.parametrize(
    ("toml", "sizes"),
    [
        (UNCHECKED, [1]),
        ('batching.mode = "map"\nexecution.instances = 1', [1]),
        ('batching.mode = "off"', []),
        (UNCHECKED + "warmup.enabled = false", []),
    ],
)
def test_made_up_inputs(tmp_path, toml, sizes):
    model = PythonModel(tmp_path)
    with served(model.folder, toml) as m:
        assert (m.error, model.sizes()) == ("", sizes)


def test_samples_are_run_on_every_copy_as_requests_are(tmp_path):
    model = PythonModel(tmp_path)
    np.save(model.folder / "x.npy", np.full((5, 2), 7))
    toml = (
        'batching.allowed_batch_sizes = [1, 4]\nexecution.instances = 2\nwarmup.samples = "x.npy"'
    )
    with served(model.folder, UNCHECKED + toml):
        assert sorted(model.sizes()) == sorted([4, 1, 1, 4] * 2)
        assert len({call["copy"] for call in model.calls()}) == 2
        assert {value for call in model.calls() for row in call["x"] for value in row} == {7}


def test_a_mapped_models_samples_have_rows(tmp_path):
    one = ("float32", (2,))
    model = PythonModel(tmp_path, x=one, y=one)
    (model.folder / "x.json").write_text('{"x": [[1, 2], [3, 4]]}')
    toml = 'batching.mode = "map"\nexecution.instances = 1\nwarmup.samples = "x.json"'
    with served(model.folder, toml):
        assert [call["x"] for call in model.calls()] == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("body", "sample", "cause"),
    [
        ("raise ValueError('too cold')", '{"x": [[1, 2]]}', "with x.json failed: the model raised"),
        ("time.sleep(3600)", '{"x": [[1, 2]]}', "took more than 0.05 s"),
        ("return {'y': x}", '{"x": [[1, 2, 3]]}', "x.json: input 'x' has shape [1, 3]"),
    ],
)
def test_a_rejected_sample_fails_the_load(tmp_path, body, sample, cause):
    model = PythonModel(tmp_path, body)
    (model.folder / "x.json").write_text(sample)
    limit = "execution.run_timeout_s = 0.05" if "sleep" in body else ""
    with served(model.folder, f'warmup.samples = "x.json"\n{limit}') as m:
        assert cause in m.error


def request(x, count=1):
    return f"{UNCHECKED}[[warmup.requests]]\ncount = {count}\ninputs.x = {{ {x} }}"


def test_requests_by_shape(tmp_path):
    model = PythonModel(tmp_path)
    with served(model.folder, request("shape = [3, 2]", count=2)):
        assert [call["x"] for call in model.calls()] == [[[0, 0]] * 3] * 2


def test_a_raw_file_of_strings_is_repeated_to_fill_the_shape(tmp_path):
    text = ("string", (None, 2))
    model = PythonModel(tmp_path, "return {'y': x}", text, text)
    (model.folder / "raw").write_bytes(b"\x02\0\0\0\xc3\xa9\0\0\0\0")
    with served(model.folder, request('shape = [2, 2], file = "raw"')):
        assert [call["x"] for call in model.calls()] == [[["é", ""]] * 2]


@pytest.mark.parametrize(
    ("x", "raw", "cause"),
    [
        ("shape = [2000000000, 2000000000]", b"", "at most 128 MiB"),
        ('shape = [1, 2], file = "gone"', b"", "No such file"),
        ('shape = [1, 2], file = "raw"', b"", "has 0 values"),
        ('shape = [2, 2], file = "raw"', bytes(12), "has 3 values, which do not fill [2, 2]"),
        ('shape = [1, 2], file = "raw"', bytes(7), "in the middle of a float32"),
    ],
)
def test_a_faulty_request_names_its_cause(tmp_path, x, raw, cause):
    model = PythonModel(tmp_path)
    (model.folder / "raw").write_bytes(raw)
    with served(model.folder, request(x)) as m:
        assert "warmup.requests[0]" in m.error
        assert cause in m.error
