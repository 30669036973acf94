"""Models for Triton's Python backend. Where the benchmarks' Triton is installed, it is held to the
same answers and status codes.
"""

import contextlib
import json
import os
import queue
import subprocess
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from benchmarks.harness import machine
from benchmarks.peers.servers import triton_command
from carpool_client import CarpoolError, Client
from support import models
from support.scripted import eventually
from support.servers import metric, serving

TRITON = machine.ROOT / "build" / "peers" / "triton"
PRELUDE = """
import os, sys
sys.path[:0] = filter(None, [os.environ.get("BENCH_PACKAGES")])  # Triton needs its own numpy.
import asyncio, json, threading, time
from concurrent.futures import ThreadPoolExecutor
import numpy as np
import triton_python_backend_utils as pb

def given(request, name="x"):
    return pb.get_input_tensor_by_name(request, name).as_numpy()

def response(**outputs):
    return pb.InferenceResponse([pb.Tensor(name, array) for name, array in outputs.items()])

class TritonPythonModel:
"""
XY = """
input { name: "x" data_type: TYPE_INT32 dims: 1 }
output { name: "y" data_type: TYPE_INT32 dims: 1 }
"""
CODES = ["UNKNOWN", "INTERNAL", "NOT_FOUND", "INVALID_ARG", "UNAVAILABLE", "UNSUPPORTED"]
CODES += ["ALREADY_EXISTS", "CANCELLED"]
MODELS = {
    "double": (
        XY
        + """max_batch_size: 4 dynamic_batching {}
        output { name: "told" data_type: TYPE_STRING dims: 1 }
        parameters { key: "factor" value { string_value: "2" } }""",
        f"""
        def initialize(self, args):
            self.args, self.config = args, json.loads(args["model_config"])
            pb.Logger.log_info("ready to double")

        def execute(self, requests):
            return [self.one(request) for request in requests]

        def one(self, request):
            x = given(request)
            if x[0, 0] == -100:
                raise ValueError("the whole batch")
            if x[0, 0] < 0:
                code = getattr(pb.TritonError, {CODES}[-x[0, 0] - 1])
                return pb.InferenceResponse(error=pb.TritonError("only this one", code))
            declared = pb.get_output_config_by_name(self.config, "y")
            y = x * int(self.config["parameters"]["factor"]["string_value"])
            told = [
                request.request_id(), json.loads(request.parameters()), declared["dims"],
                self.args["model_name"], self.args["model_version"],
                os.path.basename(self.args["model_repository"]), self.config["max_batch_size"],
            ]
            return response(
                y=y.astype(pb.triton_string_to_numpy(declared["data_type"])),
                told=np.array([[json.dumps(told)]] * len(x), object),
            )
        """,
    ),
    "completed": (
        None,
        """
        @staticmethod
        def auto_complete_config(config):
            config.add_input({"name": "x", "data_type": "TYPE_STRING", "dims": [-1]})
            config.add_output({"name": "y", "data_type": "TYPE_STRING", "dims": [-1]})
            config.set_max_batch_size(0)
            return config

        def execute(self, requests):
            return [response(y=np.array([b[::-1] for b in given(r)], object)) for r in requests]
        """,
    ),
    "calling": (
        XY,
        """
        async def execute(self, requests):
            x = given(requests[0])
            ask = lambda model, x: pb.InferenceRequest(
                model_name=model, inputs=[pb.Tensor("x", x)], requested_output_names=["y"]
            )
            first = ask("double", x[None]).exec()
            if first.has_error():
                return [pb.InferenceResponse(error=first.error())]
            answers = await asyncio.gather(*(ask("double", x[None]).async_exec() for _ in "ab"))
            answers += [first, *ask("counting", x).exec(decoupled=True)]
            ys = [pb.get_output_tensor_by_name(a, "y") for a in answers if a.output_tensors()]
            return [response(y=np.int32([sum(y.as_numpy().sum() for y in ys)]))]
        """,
    ),
    "counting": (
        XY + "model_transaction_policy { decoupled: true }",
        """
        def execute(self, requests):
            for request in requests:
                work = request.get_response_sender(), given(request)[0]
                if work[1] == -8:  # Its error is swallowed, and this thread lets go last.
                    ThreadPoolExecutor().submit(self.count, *work).exception()
                elif work[1] % 2:
                    self.count(*work)
                else:
                    threading.Thread(target=self.count, args=work, daemon=True).start()

        def count(self, sender, n):
            final = pb.TRITONSERVER_RESPONSE_COMPLETE_FINAL
            for i in range(abs(n)):
                if sender.is_cancelled():
                    pb.Logger.log_warn("stopped counting")
                    break
                sender.send(response(y=np.int32([i])), final * (n == 1))
            assert n not in (-6, -8)
            if n == -4:
                os._exit(3)
            if n < 0:
                sender.send(pb.InferenceResponse(error=pb.TritonError("too low")), final)
            elif n != 1:
                sender.send(flags=final)
        """,
    ),
    "slots": (
        XY
        + """max_batch_size: 2 sequence_batching {
          max_sequence_idle_microseconds: 60000000 direct {}
          control_input { name: "START" control { int32_false_true: [0, 1] } }
          control_input {
            name: "READY" control { kind: CONTROL_SEQUENCE_READY fp32_false_true: [0, 1] }
          }
          control_input {
            name: "ID" control { kind: CONTROL_SEQUENCE_CORRID data_type: TYPE_UINT64 }
          }
        }""",
        """
        sums = [0, 0]

        def execute(self, requests):
            for slot, request in enumerate(requests):
                if given(request, "READY").item():
                    assert given(request, "ID").item() == request.correlation_id()
                    assert given(request, "START").tolist() == [[request.flags() & 1]]
                    kept = 0 if request.flags() & 1 else self.sums[slot]
                    self.sums[slot] = kept + given(request).item()
            return [response(y=np.int32([[total]])) for total in self.sums[: len(requests)]]
        """,
    ),
}
ENSEMBLE = """
platform: "ensemble" max_batch_size: 4
ensemble_scheduling {
  step { model_name: "double" model_version: -1
    input_map { key: "x" value: "x" } output_map { key: "y" value: "between" } }
  step { model_name: "double" model_version: -1
    input_map { key: "x" value: "between" } output_map { key: "y" value: "y" } }
}
"""


def write_model(root, name, config, body):
    (root / name / "1").mkdir(parents=True)
    source = PRELUDE + textwrap.indent(textwrap.dedent(body), "    ")
    (root / name / "1" / "model.py").write_text(source)
    if config:
        cpu = "instance_group { kind: KIND_CPU }"
        (root / name / "config.pbtxt").write_text(f'backend: "python"\n{cpu}\n{config}')


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    for name, (config, body) in MODELS.items():
        write_model(root, name, config, body)
    (root / "twice" / "1").mkdir(parents=True)
    (root / "twice" / "config.pbtxt").write_text(ENSEMBLE + XY)
    return root


@pytest.fixture(scope="module")
def carpool(repository):
    with serving(repository, pools={"default": {"threads": 1}}) as server:
        eventually(lambda: "twice" in {v.name for v in server.registry.served_versions()})
        yield server


@pytest.fixture(scope="module", params=["carpool", "triton"])
def address(request, repository):
    if request.param == "carpool":
        yield request.getfixturevalue("carpool").grpc_address
        return
    if not (TRITON / "installed.txt").exists():
        pytest.skip("Triton is installed by `python -m benchmarks.peers`")
    command, variables, port = triton_command(TRITON, repository)
    environment = os.environ | variables | {"PYTHONDONTWRITEBYTECODE": "1"}
    with subprocess.Popen(command, env=environment, stdout=-1, stderr=-2, text=True) as process:
        try:
            log = ""
            while "Started GRPCInferenceService" not in log:
                log += (line := process.stdout.readline())
                assert line, log
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=10)
            process.kill()


@pytest.fixture
def client(address):
    with triton.InferenceServerClient(address) as client:
        yield client


def fed(x):
    x = x if isinstance(x, np.ndarray) else np.int32(x)
    return [triton.InferInput("x", x.shape, np_to_triton_dtype(x.dtype)).set_data_from_numpy(x)]


def ask(client, model, x, **options):
    """The output, or the name of the status."""
    try:
        return client.infer(model, fed(x), client_timeout=30, **options).as_numpy("y").tolist()
    except InferenceServerException as error:
        return error.status().removeprefix("StatusCode.")


def test_a_model_is_told_of_its_config_and_its_request(client):
    result = client.infer("double", fed([[1], [2]]), request_id="r", parameters={"a": 1, "b": "c"})
    assert result.as_numpy("y").tolist() == [[2], [4]]
    told = json.loads(result.as_numpy("told")[0, 0])
    assert told == ["r", {"a": 1, "b": "c"}, [1], "double", "1", "double", 4]
    only = client.infer("double", fed([[1]]), outputs=[triton.InferRequestedOutput("told")])
    assert only.as_numpy("y") is None


@pytest.mark.parametrize(
    ("model", "x", "expected"),
    [
        *(
            ("double", [[-n]], status)
            for n, status in enumerate(
                [*CODES[:3], "INVALID_ARGUMENT", "UNAVAILABLE", "UNIMPLEMENTED", *CODES[6:]], 1
            )
        ),
        ("double", [[-100]], "INTERNAL"),
        ("double", [[1]] * 5, "INVALID_ARGUMENT"),
        ("double", [[1, 2]], "INVALID_ARGUMENT"),
        ("double", np.float32([[1]]), "INVALID_ARGUMENT"),
        ("completed", np.array([b"ab", b"\0\xff"], object), [b"ba", b"\xff\0"]),
        ("calling", [4], [3 * 8 + 6]),
        ("calling", [-4], "INTERNAL"),
        ("twice", [[3], [4]], [[12], [16]]),
        ("twice", [[-3]], "NOT_FOUND"),
        ("counting", [1], "UNIMPLEMENTED"),
        ("slots", [[1]], "INVALID_ARGUMENT"),
    ],
)
def test_answers_and_statuses(client, model, x, expected):
    assert ask(client, model, x) == expected


def test_each_request_of_a_batch_has_its_own_answer_or_error(client):
    values = [n if n % 7 else -4 for n in range(300)]
    wanted = [triton.InferRequestedOutput("y")]
    with ThreadPoolExecutor(16) as threads:
        answers = threads.map(lambda n: ask(client, "double", [[n]], outputs=wanted), values)
        assert list(answers) == [[[2 * n]] if n > 0 else "INVALID_ARGUMENT" for n in values]


def test_decoupled_responses_and_their_flags(client):
    results = queue.Queue()

    def replies(n, count, **options):
        client.async_stream_infer("counting", fed([n]), **options)
        return [results.get(timeout=30) for _ in range(count)]

    def on_result(result, error):
        if error:
            return results.put(error.message())
        is_final = result.get_response().parameters["triton_final_response"].bool_param
        y = result.as_numpy("y")
        return results.put((None if y is None else y.item(), is_final))

    client.start_stream(on_result)
    told = {"enable_empty_final_response": True}
    assert replies(2, 3, **told) == [(0, False), (1, False), (None, True)]
    assert replies(0, 1, **told) == [(None, True)]
    assert replies(3, 3) == [(0, False), (1, False), (2, False)]
    assert replies(1, 1) == [(0, True)]
    assert replies(-1, 2) == [(0, False), "too low"]
    client.stop_stream()
    assert results.empty()


def test_sequences_keep_their_slots_and_a_third_waits_for_one(client):
    def step(sequence_id, x, **flags):
        return ask(client, "slots", [[x]], sequence_id=sequence_id, **flags)

    assert [step(n, n, sequence_start=True) for n in (10, 20)] == [[[10]], [[20]]]
    with ThreadPoolExecutor(1) as thread:
        third = thread.submit(step, 30, 30, sequence_start=True)
        assert [step(20, 1), step(10, 1), step(20, 1)] == [[[21]], [[11]], [[22]]]
        assert not third.done()
        assert step(10, 1, sequence_end=True) == [[12]]
        assert third.result() == [[30]]
    assert step(10, 1) == step(99, 1) == "INVALID_ARGUMENT"
    assert ask(client, "slots", [[1], [1]], sequence_id=20) == "INVALID_ARGUMENT"
    assert [step(n, 1, sequence_end=True) for n in (20, 30)] == [[[23]], [[31]]]
    assert ask(client, "double", [[1]], sequence_id=5) == [[2]]


def test_a_decoupled_model_is_held_back_cancelled_and_may_die(carpool, caplog):
    with Client(carpool.grpc_address) as client:
        assert sum(1 for _ in client.stream("counting", {"x": [5000]})) == 5000
        endless = client.stream("counting", {"x": [2**30]})
        next(endless)
        assert len(list(client.stream("counting", {"x": [3]}))) == 3
        endless.close()
        eventually(lambda: "Model counting: stopped counting" in caplog.text)
        for n, words in ((-6, "dropped its"), (-8, "dropped its"), (-4, "worker process")):
            with pytest.raises(CarpoolError, match=words):
                list(client.stream("counting", {"x": [n]}))
        assert len(list(client.stream("counting", {"x": [2]}))) == 2
    assert metric(carpool, "carpool_live_streams") == 0


def test_calls_join_batches_a_cycle_is_refused_and_what_is_missing_is_named(tmp_path):
    body = """
        async def execute(self, requests):
            x = given(requests[0])
            if x[0] == 2:
                pb.MetricFamily
            model, feed = ("half", np.float32([x])) if x[0] else ("m", x)
            calls = [pb.InferenceRequest(model_name=model, inputs=[pb.Tensor("x", feed)])] * 4
            answers = await asyncio.gather(*(call.async_exec() for call in calls))
            return [answers[0] if answers[0].has_error() else response(y=x)]

        def finalize(self):
            open(os.path.join(pb.get_model_dir(), ".finalized"), "w").close()
    """
    write_model(tmp_path, "m", XY, body)
    (tmp_path / "half").mkdir()
    models.half_plus_two(tmp_path / "half" / "model.onnx", width=1)
    settings = "[batching]\nmax_batch_size = 4\nbatch_timeout_ms = 60000"
    (tmp_path / "half" / "carpool.toml").write_text(settings)
    with serving(tmp_path) as server, Client(server.grpc_address, retries=0) as client:
        assert client.run("m", {"x": [1]}, timeout=30)["y"] == 1
        assert metric(server, "carpool_batches_total", model="half") == 1
        for x, words in (
            (0, "is waiting for this call's own"),
            (2, "MetricFamily .* not supported"),
        ):
            with pytest.raises(CarpoolError, match=words):
                client.run("m", {"x": [x]}, timeout=30)
    assert (tmp_path / "m" / "1" / ".finalized").exists()
