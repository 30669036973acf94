"""Builds each target of the Dockerfile and uses it as its users would."""

import json
import urllib.request

import numpy as np
import pytest

from carpool_client import Client
from support.containers import find_engine
from support.models import half_plus_two
from support.programs import CommandError
from support.servers import http_get

pytestmark = [pytest.mark.deployment, pytest.mark.timeout(1800)]

PYTHON_MODEL = """
import os
import numpy as np
from carpool_server import TensorSpec

class Model:
    inputs = {"x": TensorSpec("int64", (None,))}
    outputs = {"user": TensorSpec("int64", (None,))}

    def run(self, x):
        return {"user": np.full_like(x, os.getuid())}
"""
SAVE_HALF_PLUS_TWO = """
import os
import tensorflow as tf

os.umask(0)
module = tf.Module()
module.scale = tf.Variable(0.5)
run = tf.function(lambda x: {"y": x * module.scale + 2})
signature = run.get_concrete_function(tf.TensorSpec([None], tf.float32, "x"))
tf.saved_model.save(module, "/models/team a/half/7", signature)
"""


@pytest.fixture(scope="module")
def engine():
    return find_engine() or pytest.fail("needs a Docker engine, or buildah")


@pytest.fixture(scope="class")
def image(request, engine):
    return engine.built(request.cls.target)


@pytest.fixture
def models(tmp_path):
    (folder := tmp_path / "models").mkdir()
    folder.chmod(0o777)
    return folder


def megabytes(engine, image):
    """Unpacked, with the base."""
    usage = engine.run(image, "du", "-sxb", "--exclude=/proc", "--exclude=/sys", "/", as_root=True)
    size = int(usage.split()[0]) / 1e6
    print(f"\n{image}: {size:.0f} MB")
    return size


def wait_until_healthy(engine, image, container):
    container.program.wait_for(lambda: "HTTP on" in container.program.output(), seconds=180)
    assert "The transport is compiled" in container.program.output()
    container.execute(*engine.config(image)["Healthcheck"]["Test"][1:])


class TestDefaultImage:
    target = "carpool"

    def test_it_listens_on_all_interfaces(self, engine, image):
        config = engine.config(image)
        assert "CARPOOL_HOST=0.0.0.0" in config["Env"]
        assert set(config["ExposedPorts"]) == {"8500/tcp", "8501/tcp"}

    def test_it_is_under_500_mb(self, engine, image):
        assert megabytes(engine, image) < 500

    def test_nothing_is_compiled_at_start(self, engine, image):
        imports = "import carpool_server.cli, carpool_server.server, onnxruntime"
        log = engine.run(image, "sh", "-c", f"python -v -c '{imports}' 2>&1").splitlines()
        loaded = [line.strip("'") for line in log if line.startswith("# code object from")]
        assert len(loaded) > 100
        assert [line for line in loaded if not line.endswith(".pyc")] == []

    def test_it_serves_a_repository_and_drains(self, engine, image, models):
        half_plus_two(models / "half" / "1" / "model.onnx", width=2)
        (models / "whoami").mkdir()
        (models / "whoami" / "model.py").write_text(PYTHON_MODEL)
        with engine.serving(image, models) as container:
            wait_until_healthy(engine, image, container)
            with Client(container.grpc_address) as client:
                x = np.float32([[2, 4]])
                assert client.run("half", {"x": x}, timeout=30)["y"].tolist() == [[3, 4]]
                assert client.run("whoami", {"x": [0]}, timeout=30)["user"].tolist() == [10001]
            assert json.loads(http_get(container, "/v2/models/half"))["versions"] == ["1"]
            with pytest.raises(CommandError, match="No usable temporary directory"):
                container.execute("python", "-c", "import tempfile; tempfile.mkstemp()")
            assert container.stop() == 0
            assert "Draining" in container.program.output()


class TestTfServingImage:
    target = "tf-serving"

    def test_it_has_the_originals_defaults(self, engine, image):
        config = engine.config(image)
        assert {"MODEL_NAME=model", "MODEL_BASE_PATH=/models"} <= set(config["Env"])
        assert set(config["ExposedPorts"]) == {"8500/tcp", "8501/tcp"}
        megabytes(engine, image)

    def test_it_follows_the_environment_and_trailing_flags(self, engine, image, models):
        engine.run(image, "python", "-c", SAVE_HALF_PLUS_TWO, volumes=[f"{models}:/models"])
        (models / "monitoring").write_text('prometheus_config { enable: true path: "/stats" }')
        flags = ["--enable_batching", "--monitoring_config_file=/models/monitoring"]
        env = ["MODEL_NAME=half", "MODEL_BASE_PATH=/models/team a"]
        with engine.serving(image, models, *flags, env=env) as container:
            wait_until_healthy(engine, image, container)
            url = f"http://{container.http_address}/v1/models/half/versions/7:predict"
            with urllib.request.urlopen(url, b'{"instances": [1, 2, 5]}', timeout=30) as reply:
                assert json.load(reply) == {"predictions": [2.5, 3, 4.5]}
            assert 'model_name="half"' in http_get(container, "/stats")
            assert container.stop() == 0
