import json

from support.charts import kserve_runtime
from support.models import half_plus_two
from support.servers import http_get, server_process


def test_its_arguments_serve_a_download_under_the_services_name(tmp_path):
    half_plus_two(tmp_path / "models" / "model.onnx")
    [container] = kserve_runtime()["containers"]
    arguments = [argument.replace("/mnt", str(tmp_path)) for argument in container["args"]]
    with server_process(*arguments, "--host=127.0.0.1", "--port=0", "--http-port=0") as server:
        http_get(server, container["readinessProbe"]["httpGet"]["path"])
        assert json.loads(http_get(server, "/v2/models/digits"))["inputs"][0]["name"] == "x"
