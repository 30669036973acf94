"""A REST inference body. The binary extension's data starts after the first line feed."""

import json

from carpool_server.protocols.kserve import json_codec
from carpool_server.protocols.kserve.inference import Target
from fuzz.targets import common


def _input(name, datatype, shape, data=None, **parameters):
    given = {"parameters": parameters} if parameters else {"data": data}
    return {"name": name, "datatype": datatype, "shape": shape, **given}


def _body(*inputs, binary=b"", **members):
    return json.dumps({"inputs": inputs, **members}).encode() + b"\n" + binary


SEEDS = [
    _body(_input("x", "FP32", [2, 2], [[1, 2.5], [-3e10, float("nan")]]), id="é"),
    _body(_input("u", "UINT64", [2], [2**64 - 1, 1.0]), _input("b", "BOOL", [], True)),
    _body(_input("h", "BF16", [1], [0.5]), _input("e", "INT8", [0, 3], [])),
    _body(
        _input("s", "BYTES", [2], ["a", "\U0001f697"]),
        outputs=[{"name": "s", "parameters": {"binary_data": True, "classification": 1}}],
        parameters={"priority": 1, "timeout": 1000, "signature": "s"},
    ),
    _body(
        _input("s", "BYTES", [1], binary_data_size=5),
        _input("x", "FP16", [1, 2], binary_data_size=4),
        binary=b"\1\0\0\0a1234",
        parameters={"binary_data_output": True},
    ),
]


def check(data):
    length = len(data.partition(b"\n")[0]) + (b"\n" in data)
    request = common.attempt(json_codec.decode, Target("m"), data, length, common.LIMIT)
    if not request:
        return False
    layout = request.inference.header.layout
    request = request._replace(inference=common.for_no_model(request.inference))
    result = common.echo(layout, request.buffers)
    if pieces := common.attempt(json_codec.encode, request, result, common.VERSION):
        outputs = json.loads(pieces[0])["outputs"]
        assert [(o["name"], tuple(o["shape"])) for o in outputs] == [(n, s) for n, _, s in layout]
    return True
