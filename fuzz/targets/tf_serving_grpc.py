"""`Predict` with its template cache, and `MultiInference`, whose input is also `Classify`'s."""

from dataclasses import replace

from carpool_server.protocols.common import wire
from carpool_server.protocols.tf_serving import messages, tensors
from carpool_server.protocols.tf_serving.apis import CLASSIFY_METHOD, REGRESS_METHOD
from carpool_server.protocols.tf_serving.examples import read_examples
from carpool_server.protocols.tf_serving.multi_inference import read_tasks
from carpool_server.protocols.tf_serving.predict import PredictDecoder, PredictQuestion
from carpool_server.protocols.tf_serving.shared import Options, Shared
from fuzz.targets import common

_SHARED = Shared(common.GATEWAY, Options(max_request_bytes=common.LIMIT))
_SPEC = {"name": "m", "version": {"value": 2}, "signature_name": "s"}
_EXAMPLE = {"features": {"feature": {"x": {"float_list": {"value": [1, 2]}}}}}


def _tensor(dtype, shape, **data):
    return {"dtype": dtype, "tensor_shape": {"dim": [{"size": size} for size in shape]}, **data}


def predict_request(**inputs):
    return messages.PredictRequest(model_spec=_SPEC, inputs=inputs, output_filter=["y"])


REQUESTS = [
    predict_request(
        x=_tensor("DT_FLOAT", [1, 2], tensor_content=b"12345678"),
        a=_tensor("DT_UINT8", [3], tensor_content=b"abc"),
    ),
    predict_request(
        b=_tensor("DT_BOOL", [2], tensor_content=b"\0\2"),
        s=_tensor("DT_STRING", [2], tensor_content=b"\1\2abc"),
    ),
    predict_request(
        h=_tensor("DT_HALF", [4], half_val=[15360]),
        c=_tensor("DT_COMPLEX64", [1], scomplex_val=[1, 2]),
        i=_tensor("DT_INT8", [], int_val=[-1, 2]),
        s=_tensor("DT_STRING", [3], string_val=[b"ab"]),
        e=_tensor("DT_INT64", [0, 2]),
    ),
    messages.MultiInferenceRequest(
        tasks=[
            {"model_spec": _SPEC, "method_name": CLASSIFY_METHOD},
            {"model_spec": {"name": "m"}, "method_name": REGRESS_METHOD},
        ],
        input={"example_list_with_context": {"examples": [_EXAMPLE, {}], "context": _EXAMPLE}},
    ),
]
SEEDS = common.with_siblings(*REQUESTS)


def check(data):
    as_examples = common.attempt(_read_multi_inference, data[:-2])
    decoded = common.decode_through_templates(lambda: PredictDecoder(_SHARED), data)
    if not decoded:
        return as_examples is not None
    header, buffers = decoded[0].header, decoded[1]
    for as_content in (False, True):
        shared = Shared(common.GATEWAY, replace(_SHARED.options, as_tensor_content=as_content))
        result = common.echo(header.layout, buffers)
        reply = PredictQuestion(shared, header).reply(result, common.VERSION, b"")
        outputs = messages.PredictResponse.FromString(reply).outputs
        layout, returned = tensors.read_tensors(outputs, common.LIMIT)
        assert (layout, common.contents(returned)) == (header.layout, common.contents(buffers))
    return True


def _read_multi_inference(payload):
    request = wire.parse(messages.MultiInferenceRequest, payload)
    read_tasks(request)
    return common.echo(*read_examples(request.input, common.LIMIT))
