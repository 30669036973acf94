"""Arrays of every dtype, with the values that a careless codec would change."""

import ml_dtypes
import numpy as np

from carpool_batching.core.dtypes import NUMPY_DTYPES

DTYPES = list(NUMPY_DTYPES)
SHAPES = [(), (0,), (2, 0, 3), (4,), (2, 2)]


def awkward(dtype, shape=(4,)):
    kind = NUMPY_DTYPES[dtype]
    if dtype == "string":
        values = ["a\0b\0", "", "héllo 🚗", "\0"]
    elif dtype == "bytes":
        values = [b"\xff\xfe\0", b"", b"\0\0", b"plain"]
    elif dtype == "bool":
        values = [True, False, False, True]
    elif kind.kind in "iu":
        values = [np.iinfo(kind).max, np.iinfo(kind).min, 0, 1]
    elif kind.kind == "c":
        values = [1 + 2j, complex("nan"), -0.0, complex(0, np.inf)]
    else:
        values = [ml_dtypes.finfo(kind).max, np.nan, -0.0, -np.inf]
    return np.array(values, kind)[: int(np.prod(shape))].reshape(shape)


def assert_identical(got, expected):
    """Bit for bit, so NaN and the sign of zero count."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype == object:
        assert got.tolist() == expected.tolist()
    else:
        assert got.tobytes() == expected.tobytes()


def echo_models(folder):
    """A repository with a model named after each dtype, which returns any `x` as `y`."""
    for dtype in DTYPES:
        (folder / dtype).mkdir(parents=True)
        (folder / dtype / "carpool.toml").write_text('execution.isolation = "thread"')
        (folder / dtype / "model.py").write_text(
            "from carpool_server import TensorSpec\n"
            "class Model:\n"
            f"    inputs = {{'x': TensorSpec({dtype!r}, None)}}\n"
            f"    outputs = {{'y': TensorSpec({dtype!r}, None)}}\n"
            "    def run(self, x):\n"
            "        return {'y': x}\n"
        )
    return [folder / dtype for dtype in DTYPES]
