"""`carpool inspect`. What depends on time is tested with a fake clock or with given timings."""

import json
import textwrap

import fsspec
import numpy as np
import pytest

from carpool_server.cli.inspect.findings import will_batching_help
from carpool_server.cli.inspect.rates import Timing, batch_sizes, time_sizes
from carpool_server.cli.inspect.trials import Curve
from carpool_server.dropin.tf_serving.warmup import WARMUP_FILE
from support.command_line import carpool, mistake, python_model
from support.folders import write
from support.models import half_plus_two, identity
from support.tf_serving import model_config

SEQUENCE = {"x": ("float32", (None, None))}
FEW_SIZES = "batching.max_batch_size = 4"


def inspected(*arguments):
    result = carpool("inspect", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)["signatures"]


def sizes(rates):
    return [timing["batch_size"] for timing in rates["timings"]]


def test_the_digits_example(digits):
    result = carpool("inspect", digits / "model.onnx", "--seconds", 0.1)
    assert (result.exit_code, result.stderr) == (0, "")
    for words in ("float32[?, 64]", "check: passed", "rows/s", "Will batching help? "):
        assert words in result.stdout


def test_sizes_and_lengths_follow_the_settings_and_flags(tmp_path):
    path = identity(tmp_path / "m.onnx", "float32", (None, None))
    (tmp_path / "s.toml").write_text("[models.m.batching]\nallowed_batch_sizes = [3, 6]")
    [found] = inspected(path, "--config", tmp_path / "s.toml", "--length", "5,7", "--seconds", 60)
    assert [(r["length"], sizes(r)) for r in found["rates"]] == [(5, [1, 3, 6]), (7, [1, 3, 6])]
    assert found["inputs"] == {"x": {"dtype": "float32", "shape": [None, None], "optional": False}}


def test_a_model_that_leaks(tmp_path):
    model = python_model(
        tmp_path / "m", "return {'y': x - x.mean(0)}", SEQUENCE, {"y": SEQUENCE["x"]}
    )
    [found] = inspected(model, "--seconds", 0)
    assert (found["safety"]["finding"], found["batching_helps"]["answer"]) == ("leaks", "no")
    assert found["padding"] is None


def test_a_model_without_rows_is_never_run(tmp_path):
    body = f"open({str(tmp_path / 'ran')!r}, 'w').close()"
    [found] = inspected(python_model(tmp_path / "m", body, {"x": ("float32", (1, 2))}))
    assert "has no free leading dimension" in found["batching_helps"]["reason"]
    assert not (tmp_path / "ran").exists()


def test_the_suggested_padding_can_be_pasted(tmp_path):
    body = "return {'y': feeds['a.b'] * 2, 'sum': feeds['a.b'].sum(1)}"
    outputs = {"y": SEQUENCE["x"], "sum": ("float32", (None,))}
    model = python_model(tmp_path / "m", body, {"a.b": SEQUENCE["x"]}, outputs)
    text = carpool("inspect", model, "--seconds", 0).stdout
    table = textwrap.dedent(text[text.index("    [batching.pad]") :])
    assert table == '[batching.pad]\n"a.b" = 0\n\n[batching.trim]\ny = "a.b"\n'
    with (model / "carpool.toml").open("a") as settings:
        settings.write(table)
    [found] = inspected(model, "--seconds", 0)
    assert (found["mode"], found["padding"]) == ("batch", None)
    assert "padded" in found["note"]


def test_padding_that_changes_answers_is_not_suggested(tmp_path):
    model = python_model(
        tmp_path / "m", "return {'y': x.mean(1)}", SEQUENCE, {"y": ("float32", (None,))}
    )
    text = carpool("inspect", model, "--seconds", 0).stdout
    assert "Padding is not suggested: output 'y' changes" in text
    assert "[batching.pad]" not in text


@pytest.mark.parametrize("how", ["flag", "settings"])
def test_a_model_that_needs_real_inputs(tmp_path, how):
    body = "if (x < 5).any(): raise InvalidInput('too small')\nreturn {'y': x}"
    model = python_model(tmp_path / "m", body, toml=FEW_SIZES)
    [found] = inspected(model)
    assert found["rates"][0]["error"] == "too small"
    assert "--input" in found["batching_helps"]["reason"]
    np.save(tmp_path / "x.npy", [[5, 6], [7, 8], [9, 9]])
    (tmp_path / "s.toml").write_text('models.m.warmup.samples = "x.npy"')
    flags = ["--input", tmp_path / "x.npy"] if how == "flag" else ["--config", tmp_path / "s.toml"]
    [found] = inspected(model, *flags, "--seconds", 60)
    assert sizes(found["rates"][0]) == [1, 2, 4]


def test_a_pipeline(tmp_path):
    half_plus_two(tmp_path / "half/model.onnx")
    graph = '[graph]\narguments = ["x"]\nnodes.half.inputs.x = "x"\nresults.y = "half.y"'
    write(tmp_path, "chain/carpool.toml", content=f"{FEW_SIZES}\n{graph}")
    chain, _ = inspected(tmp_path, "--seconds", 60)
    assert (chain["backend"], sizes(chain["rates"][0])) == ("graph", [1, 2, 4])
    assert "give the paths of the models" in mistake(carpool("inspect", tmp_path / "chain"))


def test_a_triton_repository(tmp_path):
    iterative = "sequence_batching { iterative_sequence: true }"
    configs = {"fine": "response_cache { enable: true }", "stateful": iterative}
    for name, config in configs.items():
        half_plus_two(tmp_path / name / "1/model.onnx")
        write(tmp_path, f"{name}/config.pbtxt", content=config)
    result = carpool("inspect", tmp_path, "--seconds", 0)
    assert (result.exit_code, result.stderr) == (1, "")
    warning, refusal, total = result.stdout.splitlines()[-3:]
    assert "response_cache" in warning
    assert refusal.startswith("stateful is not served: ")
    assert "sequence_batching" in refusal
    assert total == "1 model would be served, and 1 refused."
    report = json.loads(carpool("inspect", tmp_path, "--seconds", 0, "--json").stdout)
    assert [each["model"] for each in report["refused"]] == ["stateful"]
    assert carpool("inspect", tmp_path / "fine", "--seconds", 0).exit_code == 0


def test_a_tf_serving_repository_whose_newest_warm_up_is_damaged(tmp_path):
    for number in (1, 2):
        half_plus_two(tmp_path / f"m/{number}/model.onnx")
    write(tmp_path, f"m/2/{WARMUP_FILE}", content="not a record file")
    result = carpool("inspect", tmp_path, "--seconds", 0)
    assert result.exit_code == 1
    assert "m version 2 did not load: record 1 of" in result.stdout


def test_tf_servings_list_of_models(tmp_path):
    for number in (1, 2):
        half_plus_two(tmp_path / f"m/{number}/model.onnx")
    base = {"base_path": str(tmp_path / "m")}
    listed = model_config(
        old=base | {"model_version_policy": {"specific": {"versions": [1]}}},
        labelled=base | {"version_labels": {"stable": 9}},
    )
    (file := tmp_path / "models.config").write_text(str(listed))
    flag, quick = f"--model_config_file={file}", "--seconds=0"
    result = carpool("inspect", flag, quick, "--json")
    report = json.loads(result.stdout)
    served = [(each["model"], each["version"]) for each in report["signatures"]]
    assert (result.exit_code, served) == (1, [("labelled", 2), ("old", 1)])
    assert [each["model"] for each in report["refused"]] == ["labelled"]
    assert flag in carpool("inspect", tmp_path, quick).stdout
    assert flag in mistake(carpool("inspect", file))


def test_a_url(tmp_path):
    files, folder = fsspec.filesystem("memory"), f"/{tmp_path.name}"
    files.pipe(f"{folder}/m.onnx", half_plus_two(tmp_path / "m.onnx").read_bytes())
    (tmp_path / "s.toml").write_text('cache_dir = "cache"')
    flags = ["--config", tmp_path / "s.toml", "--seconds", 0]
    assert inspected(f"memory:/{folder}/m.onnx", *flags)[0]["model"] == "m"
    absent = f"memory:/{folder}/absent.onnx"
    assert "absent.onnx" in mistake(carpool("inspect", absent, *flags))
    assert carpool("inspect", absent, tmp_path / "m.onnx", *flags).exit_code == 1
    files.rm(folder, recursive=True)


def test_mistakes(tmp_path, digits):
    assert "nothing to inspect" in mistake(carpool("inspect"))
    assert "no models" in mistake(carpool("inspect", tmp_path))
    assert "broken is not served" in mistake(carpool("inspect", write(tmp_path, "broken.onnx")))
    model = digits / "model.onnx"
    assert "such as 1,8,64" in mistake(carpool("inspect", model, "--length", "long"))
    assert "expected [?, 64]" in mistake(
        carpool("inspect", model, "--input", digits / "labels.npy")
    )


class FakeModel:
    def __init__(self, cost):
        self.now, self._cost = 0.0, cost

    def run(self, size):
        self.now += (seconds := self._cost(size))
        return seconds

    def time(self, budget):
        return time_sizes(self.run, batch_sizes(256, ()), budget, lambda: self.now)


@pytest.mark.parametrize(("row_seconds", "largest"), [(1e-4, 256), (0.1, 8), (4, 1)])
def test_timing_keeps_to_its_budget(row_seconds, largest):
    model = FakeModel(lambda size: size * row_seconds)
    assert model.time(5)[-1] == Timing(largest, largest * row_seconds)
    assert model.now <= 5


def test_a_slow_first_run_does_not_count():
    seen = set()
    model = FakeModel(lambda size: 0.001 if size in seen else seen.add(size) or 0.01)
    assert {timing.seconds for timing in model.time(5)} == {0.001}


@pytest.mark.parametrize(
    ("fixed_costs", "word", "words"),
    [
        ([30], "yes", "atches of 64 give 21.1x"),
        ([0.3], "a little", "atches of 8 give 1.3x"),
        ([0], "no", "atches of up to 64 gain nothing"),
        ([30, 0], "depends", "; at length 2, batches"),
    ],
)
def test_the_answer(server, fixed_costs, word, words):
    curves = [
        Curve(length, [Timing(size, fixed + size) for size in (1, 8, 64)])
        for length, fixed in enumerate(fixed_costs, 1)
    ]
    answer = will_batching_help(server.registry.resolve("digits").signature(), curves, False)
    assert answer.word == word
    assert words in answer.reason


@pytest.mark.downloads
def test_minilm_may_be_padded_and_its_quantised_file_not_even_merged():
    folder = "hf://Xenova/all-MiniLM-L6-v2/onnx"
    full, quantised = inspected(
        f"a={folder}/model.onnx", f"b={folder}/model_quantized.onnx", "--seconds", 0
    )
    assert full["padding"]["suggested"]
    assert full["padding"]["pad"] == {"input_ids": 0, "attention_mask": 0, "token_type_ids": 0}
    assert full["padding"]["trim"] == {"last_hidden_state": "input_ids"}
    assert (quantised["safety"]["finding"], quantised["padding"]) == ("leaks", None)
