"""A large request means the same whether its tensors are parsed or lent."""

from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from carpool_batching import InvalidInput
from carpool_protos.v1 import inference_pb2 as pb
from carpool_server.protocols.common import lending, wire
from carpool_server.protocols.common.limits import LANE_BYTES
from carpool_server.protocols.kserve.grpc_codec import InferRequest, InferResponse
from carpool_server.protocols.tf_serving.messages import PredictRequest, PredictResponse
from support.scripted import request, scripted_server

FEEDS, DATA = pb.RunRequest.FEEDS_FIELD_NUMBER, pb.Tensor.DATA_FIELD_NUMBER


def field(number, *parts):
    return wire.field_start(number, sum(map(len, parts))) + b"".join(parts)


_ODDS = st.sampled_from([b"\x08\x01", b"\x0b\x0c", b"\x80", b"\x0a\x01x", b"\x0a\x01\xff"])
_TENSORS = st.lists(_ODDS | st.binary(max_size=9).map(lambda data: field(DATA, data)), max_size=3)
_REQUESTS = st.lists(_ODDS | _TENSORS.map(lambda parts: field(FEEDS, *parts)), max_size=3)


@settings(derandomize=True, database=None, deadline=None, max_examples=500)
@given(_REQUESTS.map(b"".join))
def test_lending_changes_no_meaning(payload):
    def outcome(least):
        with mock.patch.multiple(lending, LANE_BYTES=least, _LEAST_LENT_BYTES=4):
            try:
                message, redeem = lending.parse(pb.RunRequest, payload, (FEEDS, DATA))
            except InvalidInput as error:
                return error.message
        for tensor in message.feeds:
            tensor.data = bytes(redeem(tensor.data))
        return message

    assert outcome(0) == outcome(LANE_BYTES)


@pytest.mark.parametrize(
    ("payload", "is_lent"),
    [
        pytest.param(lambda big: field(FEEDS, field(DATA, big)), True, id="plain"),
        pytest.param(
            lambda big: field(FEEDS, field(DATA, big), field(DATA, big[:5000])), False, id="twice"
        ),
        pytest.param(
            lambda big: field(FEEDS, field(DATA, big[:5000])) + field(99, big), False, id="ballast"
        ),
    ],
)
def test_a_view_keeps_no_more_than_queues_count(payload, is_lent):
    message, redeem = lending.parse(pb.RunRequest, payload(bytes(LANE_BYTES)), (FEEDS, DATA))
    assert isinstance(redeem(message.feeds[0].data), memoryview) == is_lent


def test_every_protocol_answers_a_large_request(tmp_path, lane):
    x = np.arange(2048, dtype=np.float32)
    load = bytes(LANE_BYTES)
    shapes = {"x": [len(x)], "load": [len(x), len(load) // len(x)]}
    infer = InferRequest(model_name="m", raw_input_contents=[x.tobytes(), load])
    predict = PredictRequest(model_spec={"name": "m"})
    for name, kserve, tf, data in (("x", "FP32", 1, x.tobytes()), ("load", "UINT8", 4, load)):
        infer.inputs.add(name=name, datatype=kserve, shape=shapes[name])
        shape = {"dim": [{"size": size} for size in shapes[name]]}
        predict.inputs[name].MergeFrom(
            type(predict.inputs[name])(dtype=tf, tensor_shape=shape, tensor_content=data)
        )
    with scripted_server(tmp_path, lane=lane) as scripted:

        def call(path, message, reply):
            return reply.FromString(scripted.channel.unary_unary(path)(message.SerializeToString()))

        run = scripted.stub.Run(request(*x, load=shapes["load"][1]))
        assert run.outputs[0].data == (2 * x).tobytes()
        inferred = call("/inference.GRPCInferenceService/ModelInfer", infer, InferResponse)
        assert inferred.raw_output_contents[0] == (2 * x).tobytes()
        predicted = call("/tensorflow.serving.PredictionService/Predict", predict, PredictResponse)
        assert predicted.outputs["y"].float_val == (2 * x).tolist()
