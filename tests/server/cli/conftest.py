from pathlib import Path

import pytest

from support.command_line import ROWS, python_model
from support.models import identity
from support.servers import serving

PICKY = """
if (x == 13).any():
    raise InvalidInput("unlucky [bold]\\x1b[31m\\nrow")
return {"y": x * 2}
"""


@pytest.fixture(scope="session")
def digits():
    return Path(__file__).parents[3] / "examples" / "digits"


@pytest.fixture(scope="module")
def server(tmp_path_factory, digits):
    root = tmp_path_factory.mktemp("models")
    python_model(root / "double", PICKY)
    python_model(root / "narrow", 'return {"y": x * 2}', toml="batching.max_queued_rows = 1")
    python_model(
        root / "pair",
        'return {"sum": x + feeds["w"], "low": x[:, 0] < 2}',
        {"x": ROWS, "w": ROWS},
        {"sum": ROWS, "low": ("bool", (None,))},
    )
    python_model(
        root / "found",
        'return {"y": x[x > 0]}',
        outputs={"y": ("float32", (None,))},
        toml='batching.mode = "off"',
    )
    for name, dtype in {"text": "string", "blob": "bytes", "half": "bfloat16"}.items():
        python_model(
            root / name, 'return {"y": x}', {"x": (dtype, (None,))}, {"y": (dtype, (None,))}
        )
    identity(root / "ragged.onnx", "int64", (None, None))
    identity(root / "one.onnx", "float32", (1, 2))
    identity(root / "fixed.onnx", "float32", (2, 2))
    with serving(root, digits / "model.onnx", poll_interval_s=0) as running:
        yield running
