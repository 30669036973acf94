import pytest

from support.scripted import scripted_server

MIRROR = """
import numpy as np
from carpool_batching import InvalidInput
from carpool_server import TensorSpec

class Model:
    inputs = {
        "payload": TensorSpec("uint8", (None, None)),
        "size": TensorSpec("int32", (None,)),
        "complaint": TensorSpec("string", (None,), optional=True),
    }
    outputs = {"payload": TensorSpec("uint8", (None, None))}

    def run(self, payload, size, complaint=None):
        if complaint is not None:
            raise InvalidInput(complaint[0])
        return {"payload": np.stack([np.resize(row, size[0]) for row in payload])}
"""


@pytest.fixture(scope="module", params=[True, False], ids=["compiled", "python"])
def served(request, tmp_path_factory):
    """The scripted model, and `mirror`, which repeats or cuts a payload to the size asked for."""
    folder = tmp_path_factory.mktemp("interop")
    (mirror := folder / "mirror").mkdir()
    (mirror / "model.py").write_text(MIRROR)
    (mirror / "carpool.toml").write_text("warmup.enabled = false\nbatching.safety_check = false")
    with scripted_server(folder, mirror, lane=request.param) as running:
        yield running
