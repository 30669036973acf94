"""A REST body, read as `:predict` for several models and as `:classify`."""

import json

from carpool_batching import SessionSpec, TensorSpec
from carpool_batching.core.layout import flatten
from carpool_server.protocols.common.json_body import dumps
from carpool_server.protocols.tf_serving import json_tensors
from carpool_server.protocols.tf_serving.examples import read_examples
from fuzz.targets import common

_SPECS = [
    SessionSpec(inputs=inputs, outputs=inputs)
    for inputs in (
        {"x": TensorSpec("float32", (None, 2, None))},
        {"x": TensorSpec("uint64", None)},
        {"s": TensorSpec("string", (None,))},
        {
            "b": TensorSpec("bool", (None,)),
            "h": TensorSpec("bfloat16", (None, 2)),
            "i_bytes": TensorSpec("bytes", (None,), optional=True),
        },
    )
]
SEEDS = [
    json.dumps(body).encode()
    for body in (
        {"instances": [[1, 2.5], [-3e10, float("inf")]], "signature_name": "s"},
        {"inputs": {"x": [[2**64 - 1], [1.0]]}},
        {"inputs": ["a", "\U0001f697", {"b64": "YQ"}]},
        {"instances": [{"b": True, "h": [1, 2], "i_bytes": {"b64": "/w=="}}] * 2},
        {"examples": [{"a": 1, "b": [0.5, 2]}, {"c": {"b64": "YQ=="}}], "context": {"d": ["e"]}},
    )
]


def check(data):
    parsed = common.attempt(json_tensors.parse_body, data)
    if not parsed:
        return False
    results = [common.attempt(_predict, parsed[0], spec) for spec in _SPECS]
    return any([*results, common.attempt(_classify, parsed[0])])


def _predict(request, spec):
    result = common.echo(*flatten(json_tensors.read_feeds(request, common.version_with(spec), "")))
    reply = json_tensors.predictions if "instances" in request else json_tensors.named_outputs
    return json.loads(dumps(reply(result)))


def _classify(request):
    return common.echo(*read_examples(json_tensors.read_input(request), common.LIMIT))
