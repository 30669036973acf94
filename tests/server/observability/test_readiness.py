"""What cannot answer is not ready, on every protocol, and says why."""

import json
import shutil
import urllib.error
from dataclasses import replace

import grpc
import pytest

from carpool_client import Client, DeadlineExceeded, Unavailable
from carpool_server.protocols.kserve.messages import SERVICE, message
from support.black_box import watch_health
from support.models import half_plus_two, identity
from support.servers import http_get, metric, serving


def pipeline(folder, model):
    folder.mkdir()
    (folder / "carpool.toml").write_text(
        f'[graph]\narguments = ["x"]\nnodes.{model}.inputs.x = "x"\nresults.y = "{model}.y"'
    )


def refusal(server, path):
    """The body of an HTTP error, or None."""
    try:
        http_get(server, path)
    except urllib.error.HTTPError as error:
        return error.read().decode()
    return None


def kserve(server, method, **fields):
    with grpc.insecure_channel(server.grpc_address) as channel:
        call = channel.unary_unary(f"/{SERVICE.full_name}/{method}")
        reply = call(message(f"{method}Request")(**fields).SerializeToString())
    return message(f"{method}Response").FromString(reply)


def why_unready(server, model):
    """The reason that every protocol gives, or None if they all say that version 1 is ready."""
    with Client(server.grpc_address, retries=0) as client:
        native = client.list_models()[model].versions[1]
        ready, reason = native.state == "ready", native.error
        if ready:
            client.wait_until_ready(model)
        else:
            with pytest.raises(Unavailable) as described:
                client.describe(model)
            assert reason in described.value.message
    assert kserve(server, "ModelReady", name=model).ready == ready
    rest = refusal(server, f"/v2/models/{model}/ready")
    assert rest is None if ready else reason in json.loads(rest)["error"]
    index = {m.name: (m.state, m.reason) for m in kserve(server, "RepositoryIndex").models}
    assert index[model] == ("READY" if ready else "UNAVAILABLE", reason)
    (tf,) = json.loads(http_get(server, f"/v1/models/{model}"))["model_version_status"]
    assert (tf["state"], tf["status"]["error_message"]) == ("AVAILABLE" if ready else "END", reason)
    models = {m["name"]: m for m in json.loads(http_get(server, "/status.json"))["models"]}
    (shown,) = models[model]["versions"]
    assert (shown["state"], shown["error"]) == (native.state, reason)
    assert metric(server, "carpool_model_state", model=model, state="ready") == ready
    assert metric(server, "carpool_model_state", model=model, state="failed") == (not ready)
    return None if ready else reason


def why_server_unready(server):
    reason = refusal(server, "/v2/health/ready")
    reason = reason and reason.strip()
    assert kserve(server, "ServerReady").ready == (reason is None)
    assert json.loads(http_get(server, "/status.json"))["server"]["not_ready"] == reason
    assert refusal(server, "/v2/health/live") is None
    return reason


@pytest.fixture
def nested(tmp_path):
    half_plus_two(tmp_path / "half/1/model.onnx", width=1)
    pipeline(tmp_path / "inner", "half")
    pipeline(tmp_path / "outer", "inner")
    with serving(tmp_path, poll_interval_s=0) as server:
        yield server


def test_trouble_shows_everywhere_for_as_long_as_it_lasts(nested):
    trouble, entry = [""], nested.registry.entries["half"]
    version = replace(entry.versions[1], trouble=lambda: trouble[0])
    nested.registry.publish(replace(entry, versions={1: version}))
    with grpc.insecure_channel(nested.grpc_address) as channel:
        health = watch_health(channel)
        assert next(health) == "SERVING"
        trouble[0] = "no worker"
        assert next(health) == "NOT_SERVING"
        assert why_unready(nested, "half") == "no worker"
        assert why_unready(nested, "outer") == (
            "node 'inner': model 'inner' cannot answer: "
            "node 'half': model 'half' cannot answer: no worker"
        )
        assert why_server_unready(nested) == "no model can answer; model 'half': no worker"
        trouble[0] = ""
        assert next(health) == "SERVING"
    assert [why_unready(nested, name) for name in ("half", "inner", "outer")] == [None] * 3


def test_pipelines_are_unready_while_their_model_is_gone(nested):
    nested.manager.unload("half")
    for name in ("inner", "outer"):
        assert "node 'half': model 'half' is not served" in why_unready(nested, name)
    assert "model 'half' is not served" in why_server_unready(nested)
    with Client(nested.grpc_address, retries=0) as client:
        with pytest.raises(Unavailable, match="'half' is not served"):
            client.run("outer", {"x": [[1.0]]})
        with pytest.raises(DeadlineExceeded):
            client.wait_until_ready("outer", timeout=0.1)
    nested.manager.load("half")
    assert why_unready(nested, "outer") is None
    assert why_server_unready(nested) is None


def test_a_pipeline_is_unready_while_its_model_does_not_fit(nested, tmp_path):
    identity(tmp_path / "half/2/model.onnx", "int64", (None, 1))
    nested.manager.load("half")
    assert "no longer fits: node 'half': input 'x' takes int64" in why_unready(nested, "outer")
    assert why_server_unready(nested) is None


def test_a_server_whose_every_model_failed_is_unready_until_one_loads(tmp_path):
    (tmp_path / "bad").mkdir()
    (tmp_path / "bad/model.onnx").write_text("not a model")
    with serving(tmp_path, poll_interval_s=0) as server:
        assert why_server_unready(server).startswith("no model can answer; model 'bad': ")
        half_plus_two(tmp_path / "good/model.onnx")
        server.manager.load("good")
        assert why_server_unready(server) is None


@pytest.mark.parametrize("name", ["model.onnx", "models/"])
def test_a_server_whose_only_url_cannot_be_fetched_is_unready(tmp_path, name):
    with serving(tmp_path) as other:
        url = f"http://{other.http_address}/missing/{name}"
        with serving(url, cache_dir=tmp_path / ".cache") as server:
            assert f"/missing/{name.rstrip('/')}" in why_server_unready(server)


@pytest.mark.parametrize("managed", [False, True])
def test_a_server_that_is_asked_to_serve_nothing_is_ready(tmp_path, managed):
    with serving(tmp_path, poll_interval_s=0, model_management=managed) as server:
        assert why_server_unready(server) is None
        half_plus_two(tmp_path / "half/model.onnx")
        server.manager.load("half")
        server.manager.unload("half")
        assert why_server_unready(server) is None
        server.manager.load("half")
        shutil.rmtree(tmp_path / "half")
        server.manager.poll()
        server.manager.poll()
        gone = f"no model can answer; there are no models in {str(tmp_path)!r}"
        assert why_server_unready(server) == (None if managed else gone)
