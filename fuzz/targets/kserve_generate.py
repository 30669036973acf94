"""The body of `generate`, for a model that gives back its inputs."""

import json

from carpool_batching import SessionSpec, TensorSpec
from carpool_server.protocols.kserve import generate
from carpool_server.protocols.kserve.inference import Target
from fuzz.targets import common

_INPUTS = {
    "text": TensorSpec("bytes", (None, None)),
    "n": TensorSpec("int8", (1,)),
    "pairs": TensorSpec("float32", (None, 2)),
    "flag": TensorSpec("bool", ()),
    "any": TensorSpec("uint64", None),
    "none": TensorSpec("float16", (0, None)),
}
_VERSION = common.version_with(SessionSpec(_INPUTS, _INPUTS))

SEEDS = [
    json.dumps(body).encode()
    for body in (
        {"id": "é", "text": "a", "parameters": {"n": -7, "heat": 0.5, "signature": "s"}},
        {"text": ["a", "\U0001f697"], "pairs": [1, 2.5, -3e10, 4], "flag": True, "note": None},
        {"pairs": [[1, 2]], "any": [2**64 - 1, 0], "none": [], "priority": 1, "timeout": 1000},
        {"n": [1], "sequence_id": "a", "sequence_start": True, "sequence_end": False},
    )
]


def check(data):
    decoded = common.attempt(generate.decode, "api", Target("m"), data, _VERSION)
    if not decoded:
        return False
    inference, buffers, request_id = decoded
    header = inference.header
    names = {tensor.name for tensor in header.layout}
    assert names <= _INPUTS.keys()
    assert not json.loads(header.caller_parameters or "{}").keys() & names
    result = common.echo(header.layout, buffers)
    if reply := common.attempt(generate.encode, result, _VERSION, request_id):
        assert json.loads(reply).keys() - {"id", "model_name", "model_version"} == names
    return True
