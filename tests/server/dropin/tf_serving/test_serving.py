"""`carpool tf-serving` at work, on loopback."""

import http.client
import os
import re
import signal
import subprocess
import tempfile
import threading
from contextlib import closing
from dataclasses import replace

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from carpool_server.backends import LoadError
from carpool_server.cli.serve.banner import banner
from carpool_server.dropin.tf_serving.flags import parse_flags
from carpool_server.dropin.tf_serving.setup import work_out
from carpool_server.dropin.tf_serving.stand_in import StandIn
from carpool_server.protocols.tf_serving import messages as pb
from carpool_server.server import Server
from carpool_server.transports.errors import ListenError
from support import kserve
from support.certificates import Authority
from support.kserve import gated_model, python_model, rest
from support.models import half_plus_two
from support.scripted import eventually, refusal
from support.servers import carpool_command, http_get, metric, server_process
from support.tf_serving import (
    Stub,
    example_model,
    examples,
    model_config,
    model_server,
    predict_request,
    set_up,
    spec,
    stub_for,
)

X = np.float32([[2]])
TF = ":tensorflow:serving:"


def y(stub, model="default"):
    return stub.Predict(predict_request(model, x=X), timeout=30).outputs["y"].float_val[0]


def file_flag(folder, name, text):
    # Renamed into place, since a server may be polling it.
    (new := folder / "new").write_text(str(text))
    return f"--{name}={new.replace(folder / name)}"


def polling_server(*arguments):
    """Its flags take whole seconds, and this one looks at its files more often."""
    flags = replace(
        parse_flags(["--port=0", "--rest_api_port=0", *arguments])[0],
        file_system_poll_wait_seconds=0.02,
        model_config_file_poll_wait_seconds=0.02,
    )
    return Server.standing_in(StandIn(work_out(flags, host="127.0.0.1")))


@pytest.fixture
def half(tmp_path):
    """The flag that serves y = x / 2 + 2 as version 123."""
    half_plus_two(tmp_path / "half/00000123/model.onnx", width=1)
    return f"--model_base_path={tmp_path / 'half'}"


def test_the_command_serves_then_drains(half):
    arguments = ["--host", "127.0.0.1", "--port=0", "--rest_api_port=0", "--model_name=m", half]
    with server_process(
        "tf-serving", *arguments, "--grpc_max_threads=4", stderr=subprocess.PIPE
    ) as server:
        reply = rest(server, "/v1/models/m:predict", {"instances": [1.0, 2.0, 5.0]})
        server.process.send_signal(signal.SIGTERM)
        _, log = server.process.communicate(timeout=60)
    assert reply.json == {"predictions": [[2.5], [3], [4.5]]}
    assert (server.process.returncode, log.count("--grpc_max_threads")) == (0, 1)


def test_a_signal_ends_the_wait_for_a_model_that_hangs(tmp_path):
    python_model(tmp_path / "m", "import time\nprint('loading', flush=True)\ntime.sleep(600)")
    command = carpool_command(
        "tf-serving", "--host=127.0.0.1", "--port=0", f"--model_base_path={tmp_path / 'm'}"
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            assert process.stdout.readline() == "loading\n"
            process.send_signal(signal.SIGTERM)
            assert process.wait(60) == 130
        finally:
            process.kill()


def test_ports_open_only_once_a_version_is_there(tmp_path, caplog):
    (tmp_path / "m").mkdir()
    server, addresses = polling_server(f"--model_base_path={tmp_path / 'm'}"), []

    def copy_in_a_version():
        eventually(lambda: "Waiting for files to change" in caplog.text)
        addresses.append(server.http_address)
        half_plus_two(tmp_path / "1/model.onnx", width=1).parent.rename(tmp_path / "m/1")

    threading.Thread(target=copy_in_a_version).start()
    with server, stub_for(server) as stub:
        assert (addresses, y(stub)) == ([None], 3)


def test_a_model_that_does_not_load_ends_the_start(tmp_path):
    model = python_model(tmp_path / "m", "raise RuntimeError('no weights')")
    with pytest.raises(LoadError, match=r"did not become available.*no weights"):
        model_server(f"--model_base_path={model}", "--max_num_load_retries=0").start()


def test_a_label_for_a_missing_version_needs_its_flag(tmp_path, half):
    config = model_config(m={"base_path": str(tmp_path / "half"), "version_labels": {"v": 9}})
    flag = file_flag(tmp_path, "model_config_file", config)
    with pytest.raises(LoadError, match="not currently available for inference"):
        model_server(flag).start()
    with model_server(flag, "--allow_version_labels_for_unavailable_models") as server:
        assert list(server.registry.entries["m"].versions) == [123]


def test_the_config_file_is_followed_and_a_bad_one_changes_nothing(tmp_path, half, caplog):
    base = tmp_path / "half"
    flag = file_flag(tmp_path, "model_config_file", model_config(a=base))
    with polling_server(flag) as server, stub_for(server) as stub:
        file_flag(tmp_path, "model_config_file", "model_config_list {")
        eventually(lambda: "Error parsing text-format" in caplog.text)
        assert y(stub, "a") == 3
        file_flag(tmp_path, "model_config_file", model_config(b=base))
        eventually(lambda: [v.name for v in server.registry.served_versions()] == ["b"])
        assert y(stub, "b") == 3


def test_clients_reload_under_the_roots(tmp_path, half):
    empty = file_flag(tmp_path, "model_config_file", "model_config_list {}")
    request = pb.ReloadConfigRequest(config=model_config(m=tmp_path / "half"))
    with model_server(empty) as server, stub_for(server) as stub:
        assert refusal(stub.HandleReloadConfigRequest, request)[0].name == "PERMISSION_DENIED"
    with model_server(empty, reload_roots=str(tmp_path)) as server, stub_for(server) as stub:
        stub.HandleReloadConfigRequest(request)
        assert y(stub, "m") == 3


def test_batching_only_when_asked_and_by_version(tmp_path, half):
    def batching(*flags):
        with model_server(half, *flags) as server:
            version = server.registry.resolve("default")
            return version.signature().mode, version.settings.batching.max_batch_size

    global_file = file_flag(tmp_path, "batching_parameters_file", "max_batch_size {value: 8}")
    by_version = ["--enable_batching", global_file, "--enable_per_model_batching_parameters"]
    assert batching()[0] == batching(*by_version)[0] == "off"
    (tmp_path / "half/00000123/batching_params.pbtxt").write_text("max_batch_size {value: 4}")
    assert batching("--enable_batching", global_file) == ("batch", 8)
    assert batching(*by_version) == ("batch", 4)


def test_metrics_have_tf_servings_names(tmp_path, half):
    config = model_config(m=tmp_path / "half", r=example_model(tmp_path, "regressor"))
    flags = [
        file_flag(tmp_path, "model_config_file", config),
        file_flag(tmp_path, "monitoring_config_file", "prometheus_config {enable: true}"),
        file_flag(
            tmp_path, "batching_parameters_file", "max_batch_size {value: 4} allowed_batch_sizes: 4"
        ),
    ]
    task = {"model_spec": spec("r"), "method_name": "tensorflow/serving/regress"}
    path = "/monitoring/prometheus/metrics"
    with model_server(*flags, "--enable_batching") as server, stub_for(server) as stub:

        def value(name, **labels):
            return metric(server, TF + name, path, **labels)

        y(stub, "m")
        rest(server, "/v1/models/m:predict", {"instances": [1, 2]})
        rest(server, "/v1/models/m")
        refusal(y, stub, spec("m", signature_name="s"))
        refusal(y, stub, "a caller's text")
        stub.MultiInference(pb.MultiInferenceRequest(tasks=[task], input=examples(1, 2, 3)))

        page = http_get(server, path)
        assert f'{TF}request_count{{model_name="m",status="OK"}} 3.0' in page
        assert "caller's text" not in page
        assert value("request_count", model_name="m", status="FAILED_PRECONDITION") == 1
        assert value("request_count", model_name="", status="NOT_FOUND") == 1
        assert value("request_count") == 5
        assert value("request_latency_count", API="Predict", entrypoint="GRPC") == 1
        assert value("request_latency_count", API="predict", entrypoint="REST") == 1
        assert value("request_latency_sum") > value("runtime_latency_sum") > 10
        assert value("runtime_latency_count", model_name="m", API="Predict", runtime="TF1") == 2
        bounds = re.findall(rf'{TF}request_latency_bucket.*GRPC.*le="([^"]+)"', page)
        assert (bounds[:3], len(bounds)) == (["10", "18", "32.4"], 34)
        assert value("request_example_count_total", model="r") == 3
        assert value("request_example_counts_sum", model="r") == 3
        assert value("batching_session:wrapped_run_count") == 3
        assert value("batching_session:input_batch_size_sum") == 6
        assert value("batching_session:processed_batch_size_sum") == 12
        assert value("batching_session:padding_size_sum", execution_batch_size="4") == 6
        assert value("batching_session:queuing_latency_count") == 2

        server.manager.reconfigure([], {})
        eventually(lambda: not server.registry.entries)
        assert 'model_name="m"' not in http_get(server, path)


def test_replies_as_tensor_content_cors_and_health(half):
    flags = (
        "--enable_serialization_as_tensor_content",
        "--rest_api_enable_cors_support",
        "--enable_grpc_healthcheck_service",
    )
    with (
        model_server(half, *flags) as server,
        grpc.insecure_channel(server.grpc_address) as channel,
        closing(http.client.HTTPConnection(server.http_address, timeout=30)) as link,
    ):
        output = Stub(channel).Predict(predict_request("default", x=X)).outputs["y"]
        assert (output.tensor_content, output.float_val) == (np.float32(3).tobytes(), [])
        reply = rest(server, "/v1/models/default:predict", {"inputs": [2]})
        assert reply.json == {"outputs": [[3]]}
        assert reply.headers["Access-Control-Allow-Origin"] == "*"
        link.request("OPTIONS", "/v1/models/default:predict")
        assert link.getresponse().status == 200
        check = health_pb2.HealthCheckRequest(service="PredictionService")
        assert health_pb2_grpc.HealthStub(channel).Check(check).status == 1


def test_the_rest_timeout(tmp_path):
    flags = [f"--model_base_path={gated_model(tmp_path / 'm')}", "--rest_api_timeout_in_ms=50"]
    with model_server(*flags) as server:
        reply = rest(server, "/v1/models/default:predict", {"instances": [1]})
        kserve.GATE.open.set()
    assert reply.status == 504


def test_a_unix_socket_and_no_other_port(half):
    # A socket's path may have about 100 bytes, which pytest's folders can pass.
    with tempfile.TemporaryDirectory() as folder:
        path = os.path.join(folder, "socket")  # noqa: PTH118
        with model_server(half, f"--grpc_socket_path={path}") as server, stub_for(server) as stub:
            assert (server.grpc_address, server.http_address) == (f"unix:{path}", None)
            assert banner(server).endswith(f"gRPC on unix:{path}")
            assert y(stub) == 3
        with pytest.raises(ListenError, match="cannot listen on unix:"):
            model_server(half, f"--grpc_socket_path={folder}/missing/socket").start()


def ssl_flag(folder, cert, key, **more):
    config = pb.SSLConfig(server_cert=cert.read_text(), server_key=key.read_text(), **more)
    return file_flag(folder, "ssl_config_file", config)


@pytest.mark.parametrize("verify", [False, True])
def test_tls(tmp_path, half, verify):
    authority = Authority(tmp_path)
    clients = authority.issue("client"), Authority(tmp_path, "other").issue("stranger"), ()
    trusted = authority.cert.read_bytes()
    flag = ssl_flag(tmp_path, *authority.issue("server"), custom_ca=trusted, client_verify=verify)

    def is_served(channel):
        with channel:
            call = Stub(channel).Predict.future(predict_request("default", x=X), timeout=30)
            return call.code() is grpc.StatusCode.OK

    def connect(files):
        identity = [file.read_bytes() for file in reversed(files)]
        credentials = grpc.ssl_channel_credentials(trusted, *identity)
        return grpc.secure_channel(server.grpc_address, credentials)

    with model_server(half, flag) as server:
        assert [is_served(connect(files)) for files in clients] == [True, not verify, not verify]
        assert not is_served(grpc.insecure_channel(server.grpc_address))


def test_a_key_that_is_not_the_certificates(tmp_path, half):
    authority = Authority(tmp_path)
    flag = ssl_flag(tmp_path, authority.issue("a")[0], authority.issue("b")[1])
    with pytest.raises(ListenError, match="belong together"):
        model_server(half, flag).start()


def test_carpools_settings_hold_also_after_a_reload(tmp_path, half):
    (tmp_path / "tokens").write_text("secret-0123456789")
    (config := tmp_path / "server.toml").write_text(
        'auth.management_tokens_file = "tokens"\nauth.tokens_file = "tokens"\n'
        'models.default.batching.mode = "auto"\nmodels.later.batching.mode = "auto"'
    )
    token, request = (
        [("authorization", "Bearer secret-0123456789")],
        predict_request("default", x=X),
    )
    reload = pb.ReloadConfigRequest(config=model_config(later=tmp_path / "half"))
    with model_server(half, config=config, reload_roots=str(tmp_path)) as s, stub_for(s) as stub:
        assert refusal(stub.Predict, request)[0].name == "UNAUTHENTICATED"
        assert stub.Predict(request, metadata=token).outputs["y"].float_val == [3]
        assert s.registry.resolve("default").signature().mode == "batch"
        stub.HandleReloadConfigRequest(reload, metadata=token)
        assert s.registry.resolve("later").signature().mode == "batch"


def test_a_port_in_use_names_its_own_flag(half):
    with model_server(half) as first:
        taken = first.http_address.rpartition(":")[2]
        with pytest.raises(ListenError, match="pick another with --rest_api_port"):
            Server.standing_in(
                StandIn(set_up(half, "--port=0", f"--rest_api_port={taken}"))
            ).start()
