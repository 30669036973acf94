"""The bodies that name no dtypes: CSV, MLflow's JSON, and a form's files."""

from carpool_batching import SessionSpec, TensorSpec
from carpool_batching.core.layout import flatten
from carpool_server.protocols.mlflow.codec import read_feeds
from fuzz.targets import common

_COLUMNS = {"n": "float64", "k": "int32", "t": "string"}
_SPECS = [
    SessionSpec({n: TensorSpec(dtype, [None]) for n, dtype in _COLUMNS.items()}, {}, is_table=True),
    SessionSpec({"features": TensorSpec("float32", [None, 3])}, {}),
    SessionSpec({"file": TensorSpec("bytes", [None])}, {}),
]
_VERSIONS = list(map(common.version_with, _SPECS))
_TYPES = ("text/csv", "application/json", "multipart/form-data; boundary=b")
# The first byte picks the type and the model.
SEEDS = [
    b'\0id,n,k,t\n1,2.5,3,"a\nb"\n2,,4,007\n',
    b"\0Title;;\r\n\r\nN;K;T\r\n1.234,5;3;NA\r\n;;\r\n0,5;1;\r\n",
    b"\3a, b, c\n1, 2, 3e0\n",
    b'\3features\n"[1, 2, null]"\n',
    b'\1{"dataframe_records": [{"n": null, "k": 1, "t": "a"}, {"k": 2, "t": null}]}',
    b'\1{"dataframe_split": {"columns": ["t", "k", "n"], "data": [["a", 1, true]]}}',
    b'\4{"dataframe_records": [{"a": 1, "b": 2, "c": 3}]}',
    b'\4{"inputs": [[1, 2, 3]]}',
    b'\x08--b\r\nContent-Disposition: form-data; name="f"; filename="a"\r\n\r\n\xff\r\n--b--\r\n',
]


def check(data):
    if not data:
        return False
    model, kind = divmod(data[0] % 9, 3)
    feeds = common.attempt(read_feeds, _TYPES[kind], data[1:], _VERSIONS[model])
    if feeds is None:
        return False
    dtypes = {name: tensor.dtype for name, tensor in _SPECS[model].inputs.items()}
    if (flat := common.attempt(flatten, feeds)) is None:
        return False
    assert {tensor.name for tensor in flat[0]} <= dtypes.keys()
    assert all(_SPECS[model].inputs[t.name].accepts_dtype(t.dtype) for t in flat[0])
    return True
