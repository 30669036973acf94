"""GetModelMetadata, GetModelStatus and HandleReloadConfigRequest."""

import grpc
import numpy as np
import pytest
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from carpool_batching import InvalidInput, SessionError
from carpool_server.dropin.tf_serving.model_config import Reloader, configured_models
from carpool_server.models.sources import Source
from carpool_server.protocols.tf_serving import messages as pb
from support.models import half_plus_two
from support.scripted import refusal
from support.servers import serving
from support.tf_serving import model_config, predict_request, spec, stub_for

Status = grpc.StatusCode
AVAILABLE, END = 30, 50


def states(stub, model):
    reply = stub.GetModelStatus(pb.GetModelStatusRequest(model_spec=model))
    return [(status.version, status.state) for status in reply.model_version_status]


def reload(stub, **models):
    return stub.HandleReloadConfigRequest(pb.ReloadConfigRequest(config=model_config(**models)))


def y(stub, model):
    return stub.Predict(predict_request(model, x=np.float32([[2]]))).outputs["y"].float_val[0]


def test_metadata_of_a_model_without_a_graph(stub):
    request = pb.GetModelMetadataRequest(model_spec=spec("half"), metadata_field=["signature_def"])
    reply, signatures = stub.GetModelMetadata(request), pb.SignatureDefMap()
    assert reply.metadata["signature_def"].Unpack(signatures)
    assert reply.model_spec == pb.ModelSpec(**spec("half", 2))
    signature = signatures.signature_def["serving_default"]
    x = signature.inputs["x"]
    assert (x.name, x.dtype, [dim.size for dim in x.tensor_shape.dim]) == ("x", 1, [-1, 2])
    assert signature.method_name == "tensorflow/serving/predict"


@pytest.mark.parametrize("fields", [[], ["signature_def", "other"]])
def test_metadata_has_only_signatures(stub, fields):
    request = pb.GetModelMetadataRequest(model_spec=spec("half"), metadata_field=fields)
    assert refusal(stub.GetModelMetadata, request)[0] is Status.INVALID_ARGUMENT


def test_status(stub):
    assert states(stub, spec("half")) == [(2, AVAILABLE), (1, AVAILABLE)]
    assert states(stub, spec("half", 1)) == [(1, AVAILABLE)]
    assert len(states(stub, spec("half", version_label="ignored"))) == 2
    request = pb.GetModelStatusRequest(model_spec=spec("broken"))
    (failed,) = stub.GetModelStatus(request).model_version_status
    assert (failed.state, failed.status.error_code) == (END, 2)
    assert "no weights" in failed.status.error_message
    code, text = refusal(states, stub, spec("half", 7))
    assert (code, text) == (Status.NOT_FOUND, "Could not find version 7 of model half")
    code, text = refusal(states, stub, spec("m"))
    assert code is Status.NOT_FOUND
    assert text.startswith("Could not find any versions of model m")


def test_reflection_describes_both_services(server):
    with grpc.insecure_channel(server.grpc_address) as channel:
        database = ProtoReflectionDescriptorDatabase(channel)
        assert "tensorflow.serving.ModelService" in database.get_services()
        file = database.FindFileContainingSymbol("tensorflow.serving.PredictionService")
    assert "SignatureDefMap" in [message.name for message in file.message_type]


def test_reloading_is_off_by_default(stub):
    assert refusal(reload, stub)[0] is Status.PERMISSION_DENIED
    assert states(stub, spec("half", 2)) == [(2, AVAILABLE)]


@pytest.fixture
def root(tmp_path):
    for path, scale in (("models/a/1", 1), ("models/a/2", 2), ("models/b/1", 3), ("models2/1", 4)):
        half_plus_two(tmp_path / path / "model.onnx", width=1, scale=scale)
    return tmp_path / "models"


@pytest.fixture
def managed(root):
    by_name = {"c": {"batching": {"max_batch_size": 3}}}
    with serving(root, model_management=True, models=by_name) as server, stub_for(server) as stub:
        stub.server = server
        yield stub


def test_a_reload_replaces_the_whole_list(managed, root):
    fields = {"model_version_policy": {"all": {}}, "version_labels": {"old": 1}}
    reply = reload(managed, a={"base_path": str(root / "a"), **fields}, c=root / "b")
    assert reply.HasField("status")
    assert [y(managed, m) for m in ("a", spec("a", version_label="old"), "c")] == [6, 4, 8]
    assert refusal(y, managed, "b")[0] is Status.NOT_FOUND
    assert managed.server.registry.resolve("c").settings.batching.max_batch_size == 3

    only_first = {"model_version_policy": {"specific": {"versions": [1]}}}
    reload(managed, a={"base_path": str(root / "a"), **only_first})
    assert y(managed, "a") == 4


def test_a_model_that_does_not_load_is_an_error_and_the_rest_stays(managed, root):
    code, text = refusal(reload, managed, c=root / "b", d=root / "missing")
    assert code is Status.UNKNOWN
    assert text.startswith("model 'd' did not become available")
    assert y(managed, "c") == 8


def test_a_label_must_name_a_version_that_loads(managed, root):
    code, text = refusal(reload, managed, a={"base_path": f"{root}/a", "version_labels": {"v": 9}})
    assert code is Status.FAILED_PRECONDITION
    assert "not currently available for inference" in text


@pytest.mark.parametrize("outside", ["{root}2", "{root}/../models2", "file://{root}2"])
def test_a_client_cannot_name_a_path_outside_the_roots(managed, root, outside):
    assert refusal(reload, managed, a=outside.format(root=root))[0] is Status.PERMISSION_DENIED
    assert y(managed, "b") == 8


@pytest.mark.parametrize("rest", ["2", "/../x", "/a?b=c", "/a::memory://x", "/%2e%2e", "/./a"])
def test_a_client_cannot_leave_a_root_that_is_a_url(rest):
    reloader = Reloader(None, None, [Source("memory://bucket/models")], {})
    request = pb.ReloadConfigRequest(config=model_config(m=f"memory://bucket/models{rest}"))
    with pytest.raises(SessionError, match="not under a folder"):
        reloader.handle_request(request.SerializeToString())


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"base_path": "relative"}, "expected an absolute path"),
        ({"model_platform": ""}, "use 'tensorflow'"),
        ({"model_platform": "onnx"}, "use 'tensorflow'"),
        ({"model_type": "TENSORFLOW"}, "both model_type and model_platform"),
        ({"logging_config": {}}, "No request-logger-creator provided; remove that block"),
        ({"name": "../m"}, "a name is up to"),
        ({"version_labels": {"v": -1}}, "versions.labels.v"),
        ({"model_version_policy": {"specific": {}}}, "versions.specific"),
    ],
)
def test_a_list_that_cannot_be_served(fields, words):
    with pytest.raises(InvalidInput, match=words):
        configured_models(model_config(m={"base_path": "/models/m", **fields}))


def test_a_list_must_be_there_and_name_each_model_once():
    with pytest.raises(InvalidInput, match="no model_config_list"):
        configured_models(pb.ModelServerConfig(custom_model_config={}))
    with pytest.raises(InvalidInput, match="'m' is listed multiple times"):
        configured_models(model_config(m="/a", other={"name": "m", "base_path": "/b"}))


@pytest.mark.parametrize(("given", "latest"), [(0, 1), (3, 3)])
def test_the_old_model_type_and_the_latest_policy(given, latest):
    fields = {"model_platform": "", "model_type": "TENSORFLOW", "base_path": "/m"}
    policy = {"model_version_policy": {"latest": {"num_versions": given}}}
    assert configured_models(model_config(m=fields | policy))["m"].versions.latest == latest
