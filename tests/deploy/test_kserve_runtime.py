import json

import pytest

from support.charts import kserve_runtime
from support.kserve import rest
from support.models import half_plus_two
from support.servers import http_get, server_process


@pytest.mark.parametrize(
    ("files", "names"),
    [
        (["model.onnx"], ["digits"]),
        (["1/model.onnx"], ["digits"]),
        (["digits/1/model.onnx"], ["digits"]),
        (["first/1/model.onnx", "second/1/model.onnx"], ["first", "second"]),
    ],
)
def test_its_arguments_serve_a_model_or_a_repository(tmp_path, files, names):
    for file in files:
        half_plus_two(tmp_path / "models" / file)
    [container] = kserve_runtime()["containers"]
    arguments = [argument.replace("/mnt", str(tmp_path)) for argument in container["args"]]
    with server_process(*arguments, "--host=127.0.0.1", "--port=0", "--http-port=0") as server:
        http_get(server, container["readinessProbe"]["httpGet"]["path"])
        for name in names:
            assert json.loads(http_get(server, f"/v2/models/{name}"))["inputs"][0]["name"] == "x"
        server.process.terminate()
        for _ in range(1000):
            if (probe := rest(server, "/v2/health/ready")).status != 200:
                break
        assert probe.status == 503
        assert rest(server, "/v2/health/live").status == 200
