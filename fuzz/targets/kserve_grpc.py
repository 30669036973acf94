"""`ModelInfer`, raw and typed, with its template cache."""

from carpool_server.protocols.kserve.grpc_codec import InferDecoder
from carpool_server.protocols.kserve.messages import InferRequest, InferResponse
from carpool_server.settings import ServerSettings
from fuzz.targets import common

_SETTINGS = ServerSettings(max_request_bytes=common.LIMIT)


def _input(name, datatype, shape, **contents):
    return {"name": name, "datatype": datatype, "shape": shape, "contents": contents or None}


SEEDS = common.with_siblings(
    InferRequest(
        model_name="m",
        id="1",
        inputs=[_input("x", "FP16", [1, 2]), _input("a", "BOOL", [3]), _input("e", "INT8", [0])],
        raw_input_contents=[b"1234", b"\0\1\1", b""],
    ),
    InferRequest(
        model_version="2",
        inputs=[_input("s", "BYTES", [2])],
        raw_input_contents=[b"\1\0\0\0a\0\0\0\0"],
        parameters={"priority": {"uint64_param": 1}, "timeout": {"int64_param": 500}},
    ),
    InferRequest(
        inputs=[
            _input("f", "FP32", [2], fp32_contents=[1, 2]),
            _input("i", "INT8", [1], int_contents=[-7]),
            _input("u", "UINT64", [], uint64_contents=[2**63]),
            _input("b", "BOOL", [1], bool_contents=[True]),
            _input("s", "BYTES", [1], bytes_contents=[b"a"]),
        ],
        outputs=[{"name": "y", "parameters": {"classification": {"int64_param": 2}}}],
        parameters={"signature": {"string_param": "s"}},
    ),
)


def check(data):
    decoded = common.decode_through_templates(_new_decoder, data)
    if not decoded:
        return False
    question, buffers, request_id = decoded
    question.inference = common.for_no_model(question.inference)
    question.header = question.inference.header
    layout = question.header.layout
    result = common.echo(layout, buffers)
    reply = question.reply(result, common.VERSION, request_id)
    response = InferResponse.FromString(reply)
    assert [(o.name, tuple(o.shape)) for o in response.outputs] == [(n, s) for n, _, s in layout]
    request = InferRequest.FromString(data[:-2])
    sent = zip([given.name for given in request.inputs], request.raw_input_contents, strict=False)
    assert list(response.raw_output_contents) == [raw for _, raw in sorted(sent)]
    return True


def _new_decoder():
    return InferDecoder(common.GATEWAY, _SETTINGS, "ModelInfer")
