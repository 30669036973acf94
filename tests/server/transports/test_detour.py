"""Requests that take long to decode leave the lane to other callers."""

import threading
from functools import partial
from queue import SimpleQueue

import numpy as np
import pytest
from grpc import StatusCode

from carpool_protos.tensors import to_tensor
from carpool_protos.v1 import inference_pb2 as pb
from carpool_server.protocols.common import streaming
from carpool_server.protocols.common.limits import LANE_OBJECTS
from carpool_server.protocols.kserve.messages import InferRequest
from carpool_server.protocols.tf_serving.messages import PredictRequest
from carpool_server.serving.gateway import Gateway
from carpool_server.transports import detour
from support import models
from support.scripted import OpenStream, first_output, refusal, request, scripted_server
from support.servers import metric
from support.sessions import PATIENCE

RUN = "/carpool.v1.Inference/Run"
INFER = "/inference.GRPCInferenceService/ModelInfer"
PREDICT = "/tensorflow.serving.PredictionService/Predict"
MANY = LANE_OBJECTS + 1
STRINGS = pb.RunRequest(model="s", feeds=[to_tensor("x", np.array([["a" * 20] * MANY], object))])
MESSAGES = {
    "fields": (RUN, STRINGS),
    "raw strings": (
        INFER,
        InferRequest(
            model_name="s",
            inputs=[{"name": "x", "datatype": "BYTES", "shape": [1, MANY]}],
            raw_input_contents=[bytes(4 * MANY)],
        ),
    ),
    "one string for all": (
        PREDICT,
        PredictRequest(
            model_spec={"name": "s"},
            inputs={"x": {"dtype": 7, "tensor_shape": {"dim": [{"size": 1}, {"size": MANY}]}}},
        ),
    ),
    "typed integers": (
        INFER,
        InferRequest(
            model_name="m",
            inputs=[
                {"name": "x", "datatype": "FP32", "shape": [1], "contents": {"fp32_contents": [1]}},
                {
                    "name": "load",
                    "datatype": "UINT8",
                    "shape": [1, 2**17],
                    "contents": {"uint_contents": [1] * 2**17},
                },
            ],
        ),
    ),
}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    folder = tmp_path_factory.mktemp("detour")
    with scripted_server(folder, models.identity(folder / "s.onnx", "string", (None, None))) as it:
        yield it


class Roadblock:
    """Work that takes the detour waits at its start until `open` is set."""

    def __init__(self, monkeypatch):
        self.open, self._arrivals = threading.Event(), SimpleQueue()
        self._begun, self._ended = SimpleQueue(), SimpleQueue()
        run = detour.Detour.run

        def held(owner, work, fail, nbytes):
            def in_time():
                self._begun.put(None)
                if self.open.wait(PATIENCE):
                    work()
                self._ended.put(None)

            run(owner, in_time, fail, nbytes)
            self._arrivals.put(None)

        monkeypatch.setattr(detour.Detour, "run", held)

    def wait_for_one(self):
        self._arrivals.get(timeout=PATIENCE)

    def wait_until_one_has_ended(self):
        self._ended.get(timeout=PATIENCE)

    def occupy_every_thread(self, scripted):
        calls = [scripted.stub.Run.future(STRINGS) for _ in range(detour._THREADS)]
        for _ in calls:
            self.wait_for_one()
            self._begun.get(timeout=PATIENCE)
        return calls


@pytest.fixture
def roadblock(monkeypatch):
    roadblock = Roadblock(monkeypatch)
    yield roadblock
    roadblock.open.set()


@pytest.mark.parametrize("kind", MESSAGES)
def test_small_and_raw_requests_pass_one_that_is_slow_to_decode(scripted, roadblock, kind):
    path, message = MESSAGES[kind]
    slow = scripted.channel.unary_unary(path).future(message.SerializeToString())
    roadblock.wait_for_one()
    for load in (None, 2**20):
        assert first_output(scripted.stub.Run(request(1, load=load), PATIENCE)) == [2]
    assert not slow.done()
    roadblock.open.set()
    assert slow.code() is StatusCode.OK


def test_a_refusal_on_the_detour_is_told_and_counted_once(scripted):
    before = scripted.metric("requests_total", status="RESOURCE_EXHAUSTED")
    code, text = refusal(scripted.stub.Run, pb.RunRequest(feeds=[{}] * 2**16))
    assert (code, "65536 feeds" in text) == (StatusCode.RESOURCE_EXHAUSTED, True)
    assert scripted.metric("requests_total", status="RESOURCE_EXHAUSTED") == before + 1


@pytest.mark.parametrize("limit", ["MAX_WAITING_CALLS", "MAX_WAITING_BYTES"])
def test_only_so_much_may_wait_for_it(scripted, roadblock, monkeypatch, limit):
    calls = roadblock.occupy_every_thread(scripted)
    monkeypatch.setattr(detour, limit, 1)
    counted = partial(metric, scripted.server, "carpool_turned_away_total", reason="decoding")
    before = counted()
    with OpenStream(scripted.channel) as waiting, OpenStream(scripted.channel) as refused:
        waiting.send(STRINGS)
        waiting.half_close()
        roadblock.wait_for_one()
        assert refusal(scripted.stub.Run, STRINGS)[0] is StatusCode.UNAVAILABLE
        refused.send(STRINGS)
        assert refused.rest() == ([], StatusCode.UNAVAILABLE)
        assert counted() == before + 2
        roadblock.open.set()
        assert waiting.rest() == ([(0, [["a" * 20] * MANY])], StatusCode.OK)
    assert [call.result().outputs for call in calls] == [scripted.stub.Run(STRINGS).outputs] * 2


def test_a_stream_that_is_cancelled_as_it_waits_is_not_decoded(scripted, roadblock, monkeypatch):
    closed, on_closed = threading.Event(), streaming.RequestStream.on_closed
    monkeypatch.setattr(
        streaming.RequestStream, "on_closed", lambda stream: (on_closed(stream), closed.set())
    )
    submitted = []
    monkeypatch.setattr(Gateway, "submit", lambda *arguments: submitted.append(arguments))
    with OpenStream(scripted.channel) as stream:
        stream.send(STRINGS)
        roadblock.wait_for_one()
        closed.clear()
    assert closed.wait(PATIENCE)
    roadblock.open.set()
    roadblock.wait_until_one_has_ended()
    assert submitted == []


def test_work_for_which_no_thread_can_start_fails_and_never_runs(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    side, heard = detour.Detour(lambda: None, lambda: None), SimpleQueue()
    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        side.run(lambda: heard.put("the first ran"), heard.put, 1)
    assert "can't start new thread" in heard.get_nowait().message
    side.run(lambda: heard.put("the second ran"), heard.put, 1)
    assert heard.get(timeout=PATIENCE) == "the second ran"
    side.close()
    assert heard.empty()


def test_cancelling_reaches_a_request_that_came_by_the_detour(scripted):
    scripted.script.close_gate()
    held = scripted.hold()
    path, message = MESSAGES["typed integers"]
    call = scripted.channel.unary_unary(path).future(message.SerializeToString())
    scripted.wait_until_queued(1)
    call.cancel()
    scripted.wait_until_queued(0)
    scripted.script.release()
    assert held.code() is StatusCode.OK


@pytest.mark.parametrize("before", [b"", b"\x20\0"], ids=["requests first", "requests last"])
def test_a_stream_keeps_its_order_around_such_a_request(scripted, roadblock, before):
    message = pb.RunStreamRequest(requests=[request(1), STRINGS, request(3)])
    with OpenStream(scripted.channel) as stream:
        stream.send_bytes(before + message.SerializeToString())
        stream.send(request(4))
        stream.half_close()
        roadblock.wait_for_one()
        assert first_output(scripted.stub.Run(request(5), PATIENCE)) == [10]
        roadblock.open.set()
        outcomes = list(enumerate([[2], [["a" * 20] * MANY], [6], [8]]))
        assert stream.rest() == (outcomes, StatusCode.OK)


def test_a_stream_of_many_requests_takes_turns(scripted, roadblock, monkeypatch):
    monkeypatch.setattr(streaming, "_SLICE_SECONDS", -1)
    roadblock.open.set()
    with OpenStream(scripted.channel) as stream:
        stream.send(*map(request, range(20)), num_parallel_calls=3)
        stream.half_close()
        assert stream.rest() == ([(n, [2 * n]) for n in range(20)], StatusCode.OK)
    for _ in range(5):
        roadblock.wait_for_one()


def test_a_streamed_request_that_fails_is_read_again_off_the_lane(scripted, roadblock):
    """For its id, which goes with the error."""
    roadblock.open.set()
    message = InferRequest(
        model_name="absent", id="mine", inputs=MESSAGES["typed integers"][1].inputs
    )
    stream = scripted.channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
    [reply] = stream(iter([message.SerializeToString()]), timeout=PATIENCE)
    assert (b"absent" in reply, b"mine" in reply) == (True, True)
