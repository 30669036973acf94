"""A REST body that a template is learned from, as KServe's and as TF Serving's.

The transport never decodes a body that fits a template. So with other numbers and another id in
the holes, the route's decoder must find just those, and nothing else changed.
"""

import json
import random
import re
from functools import partial

import numpy as np

from carpool_batching import SessionSpec, TensorSpec
from carpool_batching.core.layout import flatten
from carpool_server.protocols.common.json_templates import Meaning, has_plain_numbers, pieces_of
from carpool_server.protocols.kserve.inference import Target
from carpool_server.protocols.kserve.json_bundles import meaning_of
from carpool_server.protocols.tf_serving import json_tensors
from fuzz.targets import common

_INPUTS = {"x": TensorSpec("float32", None), "id": TensorSpec("int8", None, optional=True)}
_VERSION = common.version_with(SessionSpec(inputs=_INPUTS, outputs=_INPUTS))
_HOLES = {tuple: rb"[-+\d.eE\[\],\s]+", type(None): rb'[^"\\]*'}


def _input(name, datatype, shape, data):
    return {"name": name, "datatype": datatype, "shape": shape, "data": data}


SEEDS = [
    json.dumps(body).encode()
    for body in (
        {"id": "a-1", "inputs": [_input("x", "FP32", [2, 2], [[1, 2.5], [-3e10, 0]])]},
        {
            "inputs": [_input("data", "INT8", [1], [1]), _input("id", "UINT64", [1, 1], [0])],
            "parameters": {"priority": 1},
        },
        {"instances": [[1, 2.5], [3, 4]], "signature_name": "s"},
        {"instances": [{"x": [0.5, 1], "id": 0}]},
        {"inputs": {"id": [1], "x": 0}},
    )
]


def tf_serving_meaning(body):
    given, signature = json_tensors.parse_body(body)
    layout, buffers = flatten(json_tensors.read_feeds(given, _VERSION, ""))
    return Meaning(layout, buffers, "", (signature, "instances" in given))


kserve_meaning = partial(meaning_of, Target("m"), common.LIMIT)


def check(data):
    return any([is_learned(data, kserve_meaning, b"data"), is_learned(data, tf_serving_meaning)])


def is_learned(body, decode, data_key=None):
    meaning = common.attempt(decode, body)
    if not (meaning and all(map(has_plain_numbers, meaning.layout))):
        return False
    if not (pieces := pieces_of(body, decode, data_key)):
        return False
    assert re.fullmatch(b"".join(_HOLES.get(type(p)) or re.escape(p) for p in pieces), body)

    chance, other, tensors = random.Random(body), b"", {}
    for piece in pieces:
        if isinstance(piece, tuple):
            index, dtype, shape = piece
            assert index not in tensors
            values = [chance.randrange(128) for _ in range(meaning.layout[index].size)]
            tensors[index] = np.array(values, dtype).tobytes()
            other += str(np.reshape(values, shape).tolist()).encode()
        else:
            other += "é 2".encode() if piece is None else piece
    layout, buffers, request_id, rest = decode(other)
    assert (layout, rest) == (meaning.layout, meaning.rest)
    assert request_id == ("é 2" if None in pieces else "")
    assert dict(enumerate(map(bytes, buffers))) == tensors
    return True
