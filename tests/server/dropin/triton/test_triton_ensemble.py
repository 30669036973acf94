"""A Triton repository with ensembles, called with Triton's own clients."""

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from carpool_server.dropin.triton.config import translate_config
from carpool_server.settings import ModelSettings, SettingsError
from support.kserve import Triton, python_model
from support.models import half_plus_two
from support.servers import metric, serving

SCALER = """
backend: "onnxruntime"
max_batch_size: 8
input [ { name: "x" data_type: TYPE_FP32 dims: [ 3 ] } ]
output [ { name: "y" data_type: TYPE_FP32 dims: [ 3 ] } ]
dynamic_batching { }
version_policy: { all { } }
"""
PARSER = """
from carpool_server import TensorSpec

class Model:
    inputs = {"text": TensorSpec("string", (None, 1))}
    outputs = {"numbers": TensorSpec("float32", (None, 3))}

    def run(self, text):
        return {"numbers": [[float(word) for word in line.split()] for line in text[:, 0]]}
"""
ENSEMBLE = """
name: "ensemble_model"
platform: "ensemble"
max_batch_size: 8
input [
  { name: "TEXT" data_type: TYPE_STRING dims: [ 1 ] }
]
output [
  { name: "OLD" data_type: TYPE_FP32 dims: [ 3 ] },
  { name: "BOTH" data_type: TYPE_FP32 dims: [ 3 ] label_filename: "labels.txt" }
]
ensemble_scheduling {
  step [
    {
      model_name: "scale.v1"
      model_version: -1
      input_map { key: "x" value: "OLD" }
      output_map { key: "y" value: "BOTH" }
    },
    {
      model_name: "parse"
      model_version: -1
      input_map { key: "text" value: "TEXT" }
      output_map { key: "numbers" value: "parsed.0:0" }
    },
    {
      model_name: "scale.v1"
      model_version: 1
      input_map { key: "x" value: "parsed.0:0" }
      output_map { key: "y" value: "OLD" }
    }
  ]
}
"""
NESTED = """
platform: "ensemble"
input { name: "ensemble_model.BOTH" data_type: TYPE_STRING dims: [ -1, 1 ] }
output { name: "OUT" data_type: TYPE_FP32 dims: [ -1, 3 ] }
ensemble_scheduling {
  step {
    model_name: "ensemble_model"
    input_map { key: "TEXT" value: "ensemble_model.BOTH" }
    output_map { key: "BOTH" value: "OUT" }
  }
}
"""
TEXT = np.array([[b"0 4 2"], [b"8 6 4"]], object)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    half_plus_two(root / "scale.v1/1/model.onnx", width=3, scale=0.5)
    half_plus_two(root / "scale.v1/2/model.onnx", width=3, scale=10)
    python_model(root / "parse", PARSER)
    configs = {
        "scale.v1": SCALER,
        "ensemble_model": ENSEMBLE,
        "nested": NESTED,
        "misfit": ENSEMBLE.replace("TYPE_STRING", "TYPE_INT32"),
    }
    for name, config in configs.items():
        (root / name / "1").mkdir(parents=True, exist_ok=True)
        (root / name / "config.pbtxt").write_text(config)
        (root / name / "labels.txt").write_text("cat\ndog\nowl\n")
    with serving(root) as server:
        yield server


@pytest.fixture(params=["grpc", "http"])
def triton(request, server):
    with Triton(server, request.param) as client:
        yield client


def test_an_ensemble_gives_what_its_steps_do(triton):
    result = triton.run("ensemble_model", {"TEXT": TEXT})
    assert result.as_numpy("OLD").tolist() == [[2, 4, 3], [6, 5, 4]]
    assert result.as_numpy("BOTH").tolist() == [[22, 42, 32], [62, 52, 42]]


def test_ensembles_nest(triton):
    result = triton.run("nested", {"ensemble_model.BOTH": TEXT})
    assert result.as_numpy("OUT").tolist() == [[22, 42, 32], [62, 52, 42]]


def test_a_step_that_no_requested_output_needs_is_skipped(server, triton):
    def calls():
        labels = {"model": "scale.v1", "api": "Graph"}
        return np.array(
            [metric(server, "carpool_requests_total", version=v, **labels) for v in "12"]
        )

    before = calls()
    triton.run("ensemble_model", {"TEXT": TEXT}, outputs=triton.outputs("OLD"))
    assert (calls() - before).tolist() == [1, 0]


def test_an_ensembles_labels_name_its_classes(triton):
    outputs = triton.outputs("BOTH", class_count=1)
    classes = triton.run("ensemble_model", {"TEXT": TEXT}, outputs=outputs).as_numpy("BOTH")
    assert [top.split(b":")[1:] for top in classes[:, 0]] == [[b"1", b"dog"], [b"0", b"cat"]]


def test_an_ensemble_is_described_as_it_was_declared(triton):
    (text,) = triton.ask("get_model_metadata", "ensemble_model")["inputs"]
    assert (text["name"], text["datatype"], [*map(int, text["shape"])]) == (
        "TEXT",
        "BYTES",
        [-1, 1],
    )
    config = triton.ask("get_model_config", "ensemble_model")
    assert config.get("config", config)["max_batch_size"] == 8


def test_an_ensemble_whose_types_do_not_fit_names_the_step(triton):
    assert not triton.is_model_ready("misfit")
    with pytest.raises(InferenceServerException, match="node 'parse': input 'text' takes string"):
        triton.run("misfit", {"TEXT": TEXT})


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"x" value: "OLD"', '"x" value: "NEW"', "step 'scale_v1' reads 'NEW', which is neither"),
        ('"y" value: "BOTH"', '"y" value: "NEW"', "the ensemble's output is 'BOTH', which is"),
        (
            '"y" value: "BOTH"',
            '"y" value: "OLD"',
            "'OLD' comes from both scale_v1_3.y and scale_v1",
        ),
        ('"y" value: "BOTH"', '"y" value: "TEXT"', "both scale_v1.y and the ensemble's input"),
        ('model_name: "parse"', "", "step 2 has no model_name"),
        ("model_version: 1", 'model_namespace: "a"', "has a model_namespace"),
        ("dims: [ 1 ]", "dims: [ 1 ] reshape { shape: [] }", "an ensemble cannot reshape 'TEXT'"),
        ("max_batch_size: 8", "instance_group { count: 2 }", "an ensemble has no instance_group"),
    ],
)
def test_a_faulty_ensemble_is_refused_with_the_cause(tmp_path, old, new, message):
    (tmp_path / "labels.txt").touch()
    (path := tmp_path / "config.pbtxt").write_text(ENSEMBLE.replace(old, new))
    with pytest.raises(SettingsError) as raised:
        translate_config(path, "ensemble_model").check(ModelSettings)
    assert message in str(raised.value)
