"""Health, metadata, configuration, statistics and the repository, through tritonclient."""

import dataclasses

import numpy as np
import pytest
from tritonclient.utils import InferenceServerException

from carpool_server.protocols.kserve.describe import _instance_groups
from carpool_server.settings import ModelSettings
from support import models as onnx_models
from support.kserve import Triton, rest
from support.servers import http_get, metric, serving

X = np.float32([[1, 2, 3], [4, 5, 6]])


@pytest.fixture
def half(tmp_path):
    return onnx_models.half_plus_two(tmp_path / "half.onnx", width=3)


def index(triton):
    answer = triton.ask("get_model_repository_index")
    return {
        (model["name"], model.get("version", "")): (model["state"], model.get("reason", ""))
        for model in (answer["models"] if triton.is_grpc else answer)
    }


def test_health(triton):
    assert triton.is_server_live()
    assert triton.is_server_ready()
    asked = [("half", ""), ("half", "1"), ("half", "3"), ("broken", ""), ("nope", "")]
    assert [triton.is_model_ready(*model) for model in asked] == [True, True, False, False, False]


def test_metadata(triton):
    assert "statistics" in triton.ask("get_server_metadata")["extensions"]
    shape = ["-1", "3"] if triton.is_grpc else [-1, 3]
    assert triton.ask("get_model_metadata", "half") == {
        "name": "half",
        "versions": ["1", "2"],
        "platform": "onnxruntime_onnx",
        "inputs": [{"name": "x", "datatype": "FP32", "shape": shape}],
        "outputs": [{"name": "y", "datatype": "FP32", "shape": shape}],
    }
    assert triton.ask("get_model_metadata", "half", "1")["versions"] == ["1"]
    with pytest.raises(InferenceServerException, match="unknown model") as caught:
        triton.get_model_metadata("nope")
    assert caught.value.status() == triton.status("NOT_FOUND", 404)


def test_config_leaves_the_rows_out_of_dims(triton):
    config = triton.ask("get_model_config", "bytes")
    config = config.get("config", config)
    assert (config["backend"], config["max_batch_size"]) == ("python", 256)
    assert "dynamic_batching" in config
    assert config["instance_group"][0].items() >= {"kind": "KIND_CPU", "count": 1}.items()
    for tensor in config["input"] + config["output"]:
        assert (tensor["data_type"], [*map(int, tensor["dims"])]) == ("TYPE_STRING", [-1])


def test_config_follows_the_signature_and_the_settings(tmp_path, half):
    fixed = onnx_models.identity(tmp_path / "fixed.onnx", "int8", (2, 3))
    batching = {"allowed_batch_sizes": [4, 8], "batch_timeout_ms": 1.5}
    with (
        serving(half, fixed, models={"half": {"batching": batching}}) as server,
        Triton(server, "grpc") as triton,
    ):
        batched, whole = (triton.get_model_config(name).config for name in ("half", "fixed"))
    assert batched.max_batch_size == 8
    assert batched.dynamic_batching.preferred_batch_size == [4, 8]
    assert batched.dynamic_batching.max_queue_delay_microseconds == 1500
    assert batched.version_policy.latest.num_versions == 1
    assert (whole.max_batch_size, whole.input[0].dims) == (0, [2, 3])
    assert not whole.HasField("dynamic_batching")


def test_an_input_of_rows_alone_keeps_its_one_dimension(tmp_path):
    with serving(onnx_models.lookup(tmp_path / "m.onnx", X)) as server:
        config = rest(server, "/v2/models/m/config").json
    assert config["max_batch_size"] == 0
    assert (config["input"][0]["dims"], config["output"][0]["dims"]) == ([-1], [-1, 3])


def test_a_parameter_chooses_the_signature(tmp_path, half, kind):
    double = onnx_models.half_plus_two(tmp_path / "double.onnx", width=3, scale=2)
    with serving(half, double, poll_interval_s=0) as server, Triton(server, kind) as triton:
        # Only a SavedModel has several, so two ONNX models' sessions stand in for one's.
        versions = {name: server.registry.resolve(name) for name in ("half", "double")}
        signatures = {name: version.signature() for name, version in versions.items()}
        both = dataclasses.replace(versions["half"], name="both", signatures=signatures)
        entry = server.registry.entry("half")
        server.registry.publish(dataclasses.replace(entry, name="both", versions={1: both}))
        for signature, scale in [("half", 0.5), ("double", 2)]:
            y = triton.run("both", {"x": X}, parameters={"signature": signature}).as_numpy("y")
            np.testing.assert_array_equal(y, X * scale + 2)
        with pytest.raises(InferenceServerException, match="choose from 'half', 'double'"):
            triton.run("both", {"x": X})
        assert rest(server, "/v2/models/both?signature=double").json["inputs"][0]["name"] == "x"
        server.registry.remove("both")


def test_statistics_and_tritons_metrics_count_the_same(half, kind):
    with serving(half, triton={"metrics": True}) as server, Triton(server, kind) as triton:
        for _ in range(3):
            triton.run("half", {"x": X})
        for options in ({"sequence_id": "x" * 200}, {"outputs": triton.outputs("z")}):
            with pytest.raises(InferenceServerException):
                triton.run("half", {"x": X}, **options)
        [stats] = triton.ask("get_inference_statistics", "half")["model_stats"]
        assert triton.ask("get_inference_statistics")["model_stats"] == [stats]
        page = http_get(server, "/metrics")
        nanoseconds = {
            key: int(value.get("ns", 0)) for key, value in stats["inference_stats"].items()
        }
        for name, key in [("request", "success"), ("queue", "queue"), ("compute_infer",) * 2]:
            microseconds = metric(server, f"nv_inference_{name}_duration_us")
            assert 0 < microseconds == pytest.approx(nanoseconds[key] / 1000, abs=1)
    counts = {key: int(value.get("count", 0)) for key, value in stats["inference_stats"].items()}
    assert (stats["version"], int(stats["inference_count"]), int(stats["execution_count"])) == (
        "1",
        6,
        3,
    )
    assert (counts["success"], counts["queue"], counts["fail"]) == (3, 3, 2)
    assert nanoseconds["queue"] + nanoseconds["compute_infer"] == pytest.approx(
        nanoseconds["success"], abs=2
    )
    for line in (
        'nv_inference_request_success{model="half",version="1"} 3.0',
        'nv_inference_count{model="half",version="1"} 6.0',
        'nv_inference_exec_count{model="half",version="1"} 3.0',
        'nv_inference_request_failure{model="half",reason="OTHER",version="1"} 2.0',
        'nv_inference_pending_request_count{model="half",version="1"} 0.0',
    ):
        assert line in page.splitlines()


def test_tritons_metrics_are_off_by_default(server):
    assert "nv_" not in http_get(server, "/metrics")


def test_statistics_cover_every_version_unless_one_is_named(triton):
    for asked, versions in [((), ["1", "2"]), (("2",), ["2"])]:
        stats = triton.ask("get_inference_statistics", "half", *asked)["model_stats"]
        assert [entry["version"] for entry in stats] == versions


def test_the_index_says_why_a_model_is_not_ready(triton):
    models = index(triton)
    assert models["half", "1"] == models["half", "2"] == ("READY", "")
    assert models["broken", "1"][0] == "UNAVAILABLE"
    assert "no weights" in models["broken", "1"][1]


def test_the_index_can_be_of_ready_models_only(server):
    names = {model["name"] for model in rest(server, "/v2/repository/index", {"ready": True}).json}
    assert "half" in names
    assert "broken" not in names


def test_loading_and_unloading_are_off_by_default(triton):
    for method in (triton.load_model, triton.unload_model):
        with pytest.raises(InferenceServerException, match="model_management") as caught:
            method("half")
        assert caught.value.status() == triton.status("PERMISSION_DENIED", 403)
    assert triton.is_model_ready("half")


def test_unload_and_load(half, kind):
    with serving(half, model_management=True) as server, Triton(server, kind) as triton:
        triton.unload_model("half")
        assert not triton.is_model_ready("half")
        assert index(triton) == {("half", "1"): ("UNAVAILABLE", "unloaded")}
        triton.load_model("half")
        np.testing.assert_array_equal(triton.run("half", {"x": X}).as_numpy("y"), X / 2 + 2)


def test_load_takes_neither_settings_nor_files_nor_paths(tmp_path, half, kind):
    beside = onnx_models.half_plus_two(tmp_path / "beside.onnx")
    with serving(half, model_management=True) as server, Triton(server, kind) as triton:
        for overrides in ({"config": "{}"}, {"files": {"file:1/model.onnx": b"1"}}):
            with pytest.raises(InferenceServerException, match="is not supported") as caught:
                triton.load_model("half", **overrides)
            assert caught.value.status() == triton.status("UNIMPLEMENTED", 501)
        for name in ("beside", str(beside)):
            with pytest.raises(InferenceServerException) as caught:
                triton.load_model(name)
            assert caught.value.status() == triton.status("NOT_FOUND", 404)
        assert index(triton) == {("half", "1"): ("READY", "")}


def test_a_stateful_model_is_on_the_first_of_its_devices(half):
    with serving(half) as server:
        version = server.registry.resolve("half")
    signature = version.signature()
    stateful = dataclasses.replace(signature.spec, stateful=True)
    on_gpus = ModelSettings.model_validate({"execution": {"device": ["cuda:1", "cuda:0"]}})

    def groups(spec, instances):
        signatures = {"": dataclasses.replace(signature, spec=spec)}
        changes = {"signatures": signatures, "settings": on_gpus, "instances": instances}
        found = _instance_groups(dataclasses.replace(version, **changes))
        return [(group["gpus"], group["count"]) for group in found]

    assert groups(stateful, instances=1) == [([1], 1)]
    assert groups(signature.spec, instances=4) == [([1], 2), ([0], 2)]
