"""The batch-safety check, as the server applies it."""

import numpy as np
import pytest
from onnx.helper import make_node

from carpool_batching import Finding
from support.loading import PythonModel, served
from support.models import half_plus_two, save_graph, tensor

TWO_AT_ONCE = "[batching]\nmax_batch_size = 2\nbatch_timeout_ms = 60000\n"
CENTRED = "return {'y': x - x.mean(axis=0)}"
REQUESTS = [{"x": [[1, 2]]}, {"x": [[3, 6]]}]


def onnx_model(root, nodes, **weights):
    x, y = (tensor(name, "float32", (None, 16)) for name in "xy")
    return save_graph(root / "m" / "model.onnx", nodes, [x], [y], weights).parent


@pytest.mark.parametrize(
    ("nodes", "finding"),
    [
        ([make_node("Relu", ["x"], ["y"])], Finding.SAFE),
        ([make_node("Softmax", ["x"], ["y"], axis=0)], Finding.LEAKS),
        ([make_node("CumSum", ["x", "zero"], ["y"])], Finding.LEAKS),
        (
            [
                make_node("DynamicQuantizeLinear", ["x"], ["q", "scale", "point"]),
                make_node("DequantizeLinear", ["q", "scale", "point"], ["y"]),
            ],
            Finding.LEAKS,
        ),
        ([make_node("Dropout", ["x", "half", "training"], ["y"])], Finding.RANDOM),
        ([make_node("Reshape", ["x", "one_row"], ["y"])], Finding.CANNOT_MERGE),
    ],
    ids=["relu", "softmax over rows", "running sum", "quantised", "dropout", "baked batch size"],
)
def test_onnx_models(tmp_path, nodes, finding):
    weights = {"zero": 0, "half": np.float32(0.5), "training": True, "one_row": [1, 16]}
    declared = "outputs.y.shape = [-1, 16]"
    with served(onnx_model(tmp_path, nodes, **weights), declared) as m:
        assert m.signature.verdict.finding is finding
        assert m.signature.mode == ("off" if m.signature.verdict.unsafe else "batch")


def test_a_leaking_model_is_served_unbatched_and_says_why(tmp_path, caplog):
    with served(PythonModel(tmp_path, CENTRED).folder, TWO_AT_ONCE) as m:
        assert [out["y"].tolist() for out in m.run_all(REQUESTS)] == [[[0, 0]], [[0, 0]]]
        assert "output 'y' changes" in m.signature.note
        assert 'mode = "batch"' in m.signature.note
        assert m.signature.note in caplog.text


def test_explicit_batching_is_honoured_with_the_warning(tmp_path, caplog):
    with served(PythonModel(tmp_path, CENTRED).folder, TWO_AT_ONCE + 'mode = "batch"') as m:
        assert [out["y"].tolist() for out in m.run_all(REQUESTS)] == [[[-1, -2]], [[1, 2]]]
        assert "although output 'y' changes" in caplog.text


def test_the_check_can_be_turned_off(tmp_path):
    model = PythonModel(tmp_path, CENTRED)
    with served(model.folder, "batching.safety_check = false\nwarmup.enabled = false") as m:
        assert (m.signature.mode, model.calls()) == ("batch", [])
        assert "unverified: safety_check is off" in m.signature.note


@pytest.mark.parametrize(
    ("trouble", "isolation", "reason"),
    [
        ("raise InvalidInput('not a real row')", "thread", "not a real row"),
        ("raise SystemExit", "thread", "exit"),
        ("os._exit(3)", "process", "exited with code 3"),
        ("time.sleep(3600)", "process", "took more than 0.05 s"),
        ("time.sleep(3600)", "thread", "took more than 0.05 s"),
    ],
)
def test_trouble_with_made_up_inputs_never_fails_the_load(tmp_path, trouble, isolation, reason):
    model = PythonModel(tmp_path, f"if x.max() <= 1: {trouble}\nreturn {{'y': x}}")
    limit = "[warmup]\ntimeout_s = 0.05" if "sleep" in trouble else ""
    with served(model.folder, TWO_AT_ONCE + limit, isolation) as m:
        assert m.signature.verdict.finding is Finding.UNVERIFIED
        assert "unverified" in m.signature.note
        assert reason in m.signature.note
        assert [out.metadata.batch_size for out in m.run_all(REQUESTS)] == [1, 1]
        assert m.version.restarts() == 0


def test_samples_reveal_what_made_up_inputs_cannot(tmp_path):
    model = PythonModel(tmp_path, f"assert x.min() > 1\n{CENTRED}")
    (model.folder / "real.json").write_text('[{"x": [[2, 3]]}, {"x": [[4, 9]]}]')
    with served(model.folder, 'warmup.samples = "real.json"') as m:
        assert m.signature.verdict.finding is Finding.LEAKS
    assert {tuple(row) for call in model.calls() for row in call["x"]} == {(2, 3), (4, 9)}


def test_a_model_without_rows_has_no_verdict(tmp_path):
    model = PythonModel(tmp_path, x=("float32", (1, 2)))
    with served(model.folder) as m:
        assert (m.signature.mode, m.signature.verdict, model.calls()) == ("off", None, [])
        assert "no free leading dimension" in m.signature.note


def test_an_onnx_model_in_a_child_process_is_checked_too(tmp_path):
    with served(half_plus_two(tmp_path / "m.onnx"), isolation="process") as m:
        assert (m.version.isolated, m.signature.verdict.finding) == (True, Finding.SAFE)


def padding(mask):
    pad = {"input_ids": 0, "attention_mask": mask, "token_type_ids": 0}
    return {"pad": pad, "trim": {"last_hidden_state": "input_ids"}}


@pytest.mark.downloads
@pytest.mark.parametrize(
    ("file", "batching", "finding"),
    [
        ("model_quantized.onnx", {}, Finding.LEAKS),
        ("model.onnx", {}, Finding.SAFE),
        ("model.onnx", padding(mask=0), Finding.SAFE),
        ("model.onnx", padding(mask=1), Finding.BAD_PADDING),
    ],
)
def test_minilm(file, batching, finding):
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}")
    with served(path, models={"m": {"batching": batching}}) as m:
        assert m.signature.verdict.finding is finding
        assert m.signature.mode == ("batch" if finding is Finding.SAFE else "off")
