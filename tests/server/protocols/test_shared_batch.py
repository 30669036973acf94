"""Requests that come through different protocols ride in one batch."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from support.kserve import Triton, rest
from support.scripted import HOLD, first_output, request, scripted_server
from support.tf_serving import Stub, predict_request


def test_one_batch_holds_requests_of_all_three_protocols(tmp_path, lane):
    with (
        ThreadPoolExecutor() as callers,
        scripted_server(tmp_path, lane=lane, batching={"batch_timeout_ms": 0}) as running,
        Triton(running.server, "grpc") as triton,
    ):
        held = running.hold()
        tensor = {"name": "x", "datatype": "FP32", "shape": [1], "data": [3]}
        native = running.stub.Run.future(request(1))
        kserve = callers.submit(triton.run, "m", {"x": np.float32([2])})
        kserve_rest = callers.submit(
            rest, running.server, "/v2/models/m/infer", {"inputs": [tensor]}
        )
        tf = Stub(running.channel).Predict.future(predict_request("m", x=np.float32([4])))
        tf_rest = callers.submit(rest, running.server, "/v1/models/m:predict", {"instances": [5]})
        running.wait_until_queued(5)
        running.script.release()
        held.result()

        assert first_output(native.result()) == [2]
        assert kserve.result().as_numpy("y").tolist() == [4]
        assert kserve_rest.result().json["outputs"][0]["data"] == [6]
        assert tf.result().outputs["y"].float_val == [8]
        assert tf_rest.result().json == {"predictions": [{"y": 10, "z": -10}]}
    assert [sorted(batch) for batch in running.script.batches] == [[HOLD], [1, 2, 3, 4, 5]]
