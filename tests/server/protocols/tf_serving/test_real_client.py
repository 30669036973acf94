"""The unmodified tensorflow-serving-api stubs, against SavedModels."""

import json
import subprocess
import sys

import grpc
import numpy as np
import pytest
from google.protobuf import text_format

from carpool_protos import foreign
from carpool_server.dropin.tf_serving.warmup import WARMUP_FILE
from support.kserve import rest
from support.scripted import refusal
from support.servers import carpool_command, http_get, metric, server_process, serving
from support.tensors import assert_identical, awkward
from support.tf_serving import WIRE_TYPES, model_server, published

pytestmark = pytest.mark.frameworks
tf = pytest.importorskip("tensorflow")
pytest.importorskip("tensorflow_serving")

from tensorflow.core.protobuf import saved_model_pb2  # noqa: E402
from tensorflow_serving.apis import (  # noqa: E402
    classification_pb2,
    get_model_metadata_pb2,
    get_model_status_pb2,
    inference_pb2,
    model_management_pb2,
    model_service_pb2,
    model_service_pb2_grpc,
    predict_pb2,
    prediction_log_pb2,
    prediction_service_pb2,
    prediction_service_pb2_grpc,
    regression_pb2,
)

v1 = tf.compat.v1
CLASSIFY, REGRESS = "tensorflow/serving/classify", "tensorflow/serving/regress"
HALF_PLUS_TWO = ["cpu", "2_versions", "tf2_cpu"]
LOOPBACK = ("--host", "127.0.0.1", "--port=0", "--rest_api_port=0")


class Client(prediction_service_pb2_grpc.PredictionServiceStub):
    def __init__(self, server):
        self.server, self._channel = server, grpc.insecure_channel(server.grpc_address)
        super().__init__(self._channel)
        self.models = model_service_pb2_grpc.ModelServiceStub(self._channel)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._channel.close()

    def predict(self, model, signature="", **inputs):
        return self.Predict(predict_request(model, signature, **inputs), 30)

    def signatures(self, model):
        request = get_model_metadata_pb2.GetModelMetadataRequest(
            model_spec={"name": model}, metadata_field=["signature_def"]
        )
        signatures = get_model_metadata_pb2.SignatureDefMap()
        assert self.GetModelMetadata(request).metadata["signature_def"].Unpack(signatures)
        return signatures.signature_def


def predict_request(model, signature="", **inputs):
    return predict_pb2.PredictRequest(
        model_spec={"name": model, "signature_name": signature},
        inputs={name: tf.make_tensor_proto(value) for name, value in inputs.items()},
    )


def on_example(model, signature, x=2.0):
    example = {"features": {"feature": {"x": {"float_list": {"value": [x]}}}}}
    spec = {"name": model, "signature_name": signature}
    return {"model_spec": spec, "input": {"example_list": {"examples": [example]}}}


def save_half_plus(folder, offset):
    """A SavedModel with the signatures of TF Serving's half_plus_two."""
    with tf.Graph().as_default(), v1.Session() as session:
        serialized = v1.placeholder(tf.string, [None], name="tf_example")
        parsed = tf.io.parse_example(serialized, {"x": tf.io.FixedLenFeature([1], tf.float32)})
        x = tf.identity(parsed["x"], name="x")
        y = tf.add(x * 0.5, offset, name="y")
        signatures = {
            "serving_default": v1.saved_model.predict_signature_def({"x": x}, {"y": y}),
            "regress_x_to_y": v1.saved_model.regression_signature_def(serialized, y),
            "classify_x_to_y": v1.saved_model.classification_signature_def(serialized, None, y),
        }
        builder = v1.saved_model.Builder(str(folder / "00000123"))
        builder.add_meta_graph_and_variables(session, ["serve"], signatures)
        builder.save()
    return folder


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    return {offset: save_half_plus(root / f"plus_{offset}", offset) for offset in (2, 3)}


@pytest.fixture(scope="module", params=["built", *HALF_PLUS_TWO])
def half(request, built):
    """A client of half_plus_two, served as `default`, and its newest version."""
    name = request.param
    path = built[2] if name == "built" else published(f"saved_model_half_plus_two_{name}")
    with model_server(f"--model_base_path={path}") as server, Client(server) as client:
        client.path, client.version = path, 124 if name == "2_versions" else 123
        yield client


def test_our_messages_are_theirs():
    checked = set()

    def compare(ours, theirs):
        checked.add(ours.full_name)
        for field in ours.fields:
            twin = theirs.fields_by_name[field.name]
            assert describe(field) == describe(twin), field.full_name
            if field.enum_type:
                assert numbers(field.enum_type).items() <= numbers(twin.enum_type).items()
            if field.message_type and field.message_type.full_name not in checked:
                compare(field.message_type, twin.message_type)

    def describe(field):
        parts = (field.message_type, field.enum_type, field.containing_oneof)
        return field.number, field.type, field.is_repeated, [p and p.full_name for p in parts]

    def numbers(enum):
        return {value.name: value.number for value in enum.values}

    for module in (prediction_service_pb2, model_service_pb2):
        (theirs,) = module.DESCRIPTOR.services_by_name.values()
        ours = foreign.service("tf_serving", theirs.full_name)
        assert set(ours.methods_by_name) == set(theirs.methods_by_name)
        for method in ours.methods:
            twin = theirs.methods_by_name[method.name]
            compare(method.input_type, twin.input_type)
            compare(method.output_type, twin.output_type)
    for message in (prediction_log_pb2.PredictionLog, get_model_metadata_pb2.SignatureDefMap):
        theirs = message.DESCRIPTOR
        compare(foreign.message_class("tf_serving", theirs.full_name).DESCRIPTOR, theirs)
    assert {"tensorflow.TensorProto", "tensorflow.Feature", "tensorflow.TensorInfo"} < checked


@pytest.mark.parametrize("order", [1, -1])
def test_imports_in_either_order(order):
    ours = "carpool_server.server, carpool_client"
    theirs = "tensorflow, tensorflow_serving.apis.prediction_service_pb2_grpc, tritonclient.grpc"
    subprocess.run(
        [sys.executable, "-c", f"import {', '.join([ours, theirs][::order])}"], check=True
    )


@pytest.mark.parametrize("dtype", WIRE_TYPES)
def test_tensorflows_own_tensors(servers, lane, dtype):
    array = awkward(dtype)
    with Client(servers[lane]) as client:
        # One element goes in a typed field, and more as tensor_content.
        for sent in (array[:1], array.reshape(2, 2)):
            assert_identical(tf.make_ndarray(client.predict(dtype, x=sent).outputs["y"]), sent)


def test_predict(half):
    reply = half.predict("default", x=[2.0])
    assert reply.outputs["y"].float_val == [3.0]
    assert reply.model_spec.version.value == half.version
    assert (reply.model_spec.name, reply.model_spec.signature_name) == (
        "default",
        "serving_default",
    )
    assert "Servable" in refusal(half.predict, "intentionally_missing_model")[1]


def test_classify_regress_and_multi_inference(half):
    classify, regress = (on_example("default", f"{m}_x_to_y") for m in ("classify", "regress"))
    classified = half.Classify(classification_pb2.ClassificationRequest(**classify)).result
    regressed = half.Regress(regression_pb2.RegressionRequest(**regress)).result
    assert [c.score for row in classified.classifications for c in row.classes] == [3.0]
    assert [regression.value for regression in regressed.regressions] == [3.0]
    tasks = [
        {"model_spec": regress["model_spec"], "method_name": REGRESS},
        {"model_spec": classify["model_spec"], "method_name": CLASSIFY},
    ]
    request = inference_pb2.MultiInferenceRequest(tasks=tasks, input=regress["input"])
    first, second = half.MultiInference(request).results
    assert (first.regression_result, second.classification_result) == (regressed, classified)


@pytest.mark.parametrize(
    ("verb", "body", "expected"),
    [
        ("predict", {"instances": [1.0, 2.0, 5.0]}, {"predictions": [2.5, 3.0, 4.5]}),
        ("predict", {"instances": [2.0, 3.0, 4.0]}, {"predictions": [3.0, 3.5, 4.0]}),
        ("predict", {"inputs": [2.0, 3.0, 4.0]}, {"outputs": [3.0, 3.5, 4.0]}),
        ("classify", {"examples": [{"x": 2.0}]}, {"results": [[["", 3.0]]]}),
        ("regress", {"examples": [{"x": 2.0}]}, {"results": [3.0]}),
    ],
)
def test_rest(half, verb, body, expected):
    signature = "" if verb == "predict" else f"{verb}_x_to_y"
    reply = rest(half.server, f"/v1/models/default:{verb}", body | {"signature_name": signature})
    assert reply.json == expected


def test_status_and_metadata(half):
    request = get_model_status_pb2.GetModelStatusRequest(model_spec={"name": "default"})
    (status,) = half.models.GetModelStatus(request).model_version_status
    assert (status.version, status.state) == (half.version, status.AVAILABLE)
    assert status.HasField("status")
    saved = saved_model_pb2.SavedModel.FromString(
        (max(half.path.iterdir()) / "saved_model.pb").read_bytes()
    )
    own = dict(saved.meta_graphs[0].signature_def)
    own.pop("__saved_model_init_op", None)
    assert dict(half.signatures("default")) == own


def test_rest_metadata_is_tf_servings_own():
    expected = json.loads(published("half_plus_two_model_metadata.json").read_text())
    with serving(f"default={published('saved_model_half_plus_two_cpu')}") as server:
        assert rest(server, "/v1/models/default/metadata").json == expected


def test_a_default_stands_in_for_an_input():
    path = published("saved_model_half_plus_two_tf2_cpu")
    with serving(f"m={path}") as server, Client(server) as client:
        assert client.predict("m").outputs["y"].float_val == [2.0]


def test_a_stateful_model():
    with serving(f"m={published('saved_model_counter')}") as server, Client(server) as client:
        replies = [
            client.predict("m", "get_counter"),
            client.predict("m", "incr_counter"),
            client.predict("m", "incr_counter_by", delta=3.0),
            client.predict("m", "reset_counter"),
        ]
    assert [tf.make_ndarray(reply.outputs["output"]).tolist() for reply in replies] == [0, 1, 4, 0]


def test_method_names_are_checked_on_request(built):
    request = regression_pb2.RegressionRequest(**on_example("default", "classify_x_to_y"))
    flags = (f"--model_base_path={built[2]}", "--enable_signature_method_name_check")
    with model_server(*flags) as server, Client(server) as client:
        assert f"to be {REGRESS}. Was: {CLASSIFY}" in refusal(client.Regress, request)[1]
        assert client.predict("default", x=[2.0]).outputs["y"].float_val == [3.0]


def test_warm_up_records_and_a_reload(tmp_path):
    model = save_half_plus(tmp_path / "m", 3)
    (file := model / "00000123" / WARMUP_FILE).parent.mkdir()
    log = prediction_log_pb2.PredictionLog
    with tf.io.TFRecordWriter(str(file)) as writer:
        for record in (
            log(predict_log={"request": predict_request("x", x=np.ones((5, 1), np.float32))}),
            log(classify_log={"request": on_example("x", "classify_x_to_y")}),
        ):
            writer.write(record.SerializeToString())
    request = model_management_pb2.ReloadConfigRequest()
    request.config.model_config_list.SetInParent()
    (tmp_path / "config").write_text(text_format.MessageToString(request.config))
    request.config.model_config_list.config.add(
        name="m", base_path=str(model), model_platform="tensorflow"
    )
    with (
        model_server(f"--model_config_file={tmp_path}/config", reload_roots=str(model)) as server,
        Client(server) as client,
    ):
        assert client.models.HandleReloadConfigRequest(request).status.error_code == 0
        assert metric(server, "carpool_batch_size_sum") == 6
        assert client.predict("m", x=[2.0]).outputs["y"].float_val == [4.0]


def test_the_command_with_tf_servings_own_files(tmp_path, built):
    config = published("good_model_config.txt").read_text()
    config = config.replace(
        "${TEST_HALF_PLUS_TWO_DIR}", str(published("saved_model_half_plus_two_cpu"))
    )
    (tmp_path / "config").write_text(config.replace("${TEST_HALF_PLUS_THREE_DIR}", str(built[3])))
    flags = [
        f"--model_config_file={tmp_path / 'config'}",
        "--enable_batching",
        f"--batching_parameters_file={published('batching_config.txt')}",
        f"--monitoring_config_file={published('monitoring_config.txt')}",
    ]
    with server_process("tf-serving", *LOOPBACK, *flags) as server, Client(server) as client:
        assert client.predict("half_plus_two", x=[2.0]).outputs["y"].float_val == [3.0]
        assert client.predict("half_plus_three", x=[2.0]).outputs["y"].float_val == [4.0]
        page = http_get(server, "/monitoring/prometheus/metrics")
    assert "# TYPE :tensorflow:serving:request_count " in page
    assert ":tensorflow:serving:batching_session:wrapped_run_count 2.0" in page


def test_tf_servings_bad_config():
    flag = f"--model_config_file={published('bad_model_config.txt')}"
    command = carpool_command("tf-serving", *LOOPBACK, flag)
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)
    assert result.returncode == 255
    assert "Error parsing text-format tensorflow.serving.ModelServerConfig" in result.stderr
